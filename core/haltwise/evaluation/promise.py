"""How much a faster policy may lose against full depth, and whether some outcomes keep to that."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, final

import numpy as np

from haltwise.evaluation.sweep import Sweep
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.policy import Outcome

_BLOCKS = 10
_CAUTION = 0.5  # In standard errors.
_FEWEST_UNUSUAL = 10
_FEWEST, _ENOUGH = 40, 100


@final
@dataclass(frozen=True)
class Promise:
    """A bound on the drop in the task's metric, on 1 less its agreement, or on its mean risk."""

    measure: Literal["drop", "agreement", "risk"]
    tolerance: float

    @property
    def examples_needed(self) -> int:
        """So that one changed answer does not break it."""
        return min(max(math.ceil(round(1 / max(self.tolerance, 1e-9), 6)), _FEWEST), _ENOUGH)

    def as_json(self) -> dict[str, Any]:
        is_agreement = self.measure == "agreement"
        return {"agreement": round(1 - self.tolerance, 9)} if is_agreement else {"max_drop": self.tolerance}

    def is_kept(self, sweep: Sweep, outcomes: Sequence[Outcome], *, is_one_of_many: bool) -> bool:
        """The best of many tries is likely to have been lucky, so it must pass by half its jackknife error."""
        if _has_collapsed(sweep, outcomes):
            return False
        loss, count = self._loss(sweep, outcomes), len(outcomes)
        if (found := round(loss(range(count)), 9)) > self.tolerance or not is_one_of_many:
            return found <= self.tolerance
        blocks = np.arange(count) * _BLOCKS // count
        others = [loss((blocks != block).nonzero()[0].tolist()) for block in range(_BLOCKS)]
        return bool(round(found + _CAUTION * math.sqrt(_BLOCKS - 1) * np.std(others), 9) <= self.tolerance)

    def loosened_to(self, sweep: Sweep, outcomes: Sequence[Outcome]) -> "Promise":
        """The strictest of its kind that these outcomes keep."""
        return Promise(self.measure, math.ceil(1000 * self._loss(sweep, outcomes)(range(len(outcomes)))) / 1000)

    @property
    def flag(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {each:g}" for name, each in self.as_json().items())

    def _loss(self, sweep: Sweep, outcomes: Sequence[Outcome]) -> Callable[[Sequence[int]], float]:
        """On any draw of the examples."""
        task, (ours, full) = sweep.loaded.task, ([each.answer for each in side] for side in (outcomes, sweep.at(1.0)))
        if self.measure == "agreement":
            return lambda drawn: 1 - task.agreement([ours[i] for i in drawn], [full[i] for i in drawn])
        if self.measure == "risk":
            risks = sweep.risks(outcomes)
            return lambda drawn: fmean(risks[i] for i in drawn)
        metric, reference = (task.resampler(side, sweep.store.targets) for side in (ours, full))
        return lambda drawn: (reference(drawn) - metric(drawn)) * (1 if task.higher_is_better else -1)


def check_tolerance(max_drop: float | None, agreement: float | None) -> None:
    if max_drop is not None and agreement is not None:
        raise HaltwiseError("give either --max-drop, for labelled data, or --agreement, not both.")
    if max_drop is not None and not 0 <= max_drop < 1:
        raise HaltwiseError(f"--max-drop is {max_drop:g}; it must be a fraction, such as 0.01 for a point.")
    if agreement is not None and not 0 < agreement <= 1:
        raise HaltwiseError(f"--agreement is {agreement:g}; it must be a fraction, such as 0.98.")


def check_variety(sweep: Sweep) -> None:
    counts = sweep.full_classes or Counter(sweep.loaded.task.caption(each.answer) for each in sweep.at(1.0))
    for usual, count in counts.most_common(1):
        if counts.total() - count < _FEWEST_UNUSUAL:
            notice(
                f"{count:,} of the {counts.total():,} answers here are {usual!r}, so the promise says little of "
                "other answers, which may be lost. Add inputs that get those."
            )


def _has_collapsed(sweep: Sweep, outcomes: Sequence[Outcome]) -> bool:
    """On skewed inputs, always giving the commonest answer would keep a promise. Half of the others must remain."""
    ours, full = sweep.classes(outcomes), sweep.full_classes
    return any(2 * (ours.total() - ours[usual]) < full.total() - count for usual, count in full.most_common(1))
