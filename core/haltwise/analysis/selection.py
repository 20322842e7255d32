"""Chooses, on validation data, the threshold that ships and the fixed depth that it must beat."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from haltwise.analysis.evaluation import run_depths
from haltwise.analysis.scoring import drop, paired_interval, score
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Depth
from haltwise.extension.task import Task

_THRESHOLDS = (
    1.0, 0.9995, 0.998, 0.995, 0.99, 0.98, 0.97, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4, 0.25,
)  # fmt: skip
_NEGLIGIBLE_STEPS = 0.05
_TOLERATED_DOUBT = 0.005

_Scores = dict[str, Any]


def choose_depths(bundle: Bundle, validation: SampleStore, *, halts: bool) -> dict[str, Any]:
    """Scores at every fixed depth and every threshold, and the choice from each, under one tolerance."""
    task, halting, cap = bundle.task, bundle.config.halting, bundle.config.core.max_steps
    thresholds = () if not halts else _THRESHOLDS if halting.threshold is None else (halting.threshold,)
    depths = [*map(Depth, range(1, cap + 1)), *(Depth(cap, threshold) for threshold in thresholds)]
    outcomes = run_depths(bundle, validation, depths, bundle.config.data.batch_size, "Choosing the threshold")
    scores = [score(task, each, validation.targets) for each in outcomes]
    by_steps = [{"steps": steps, **each} for steps, each in enumerate(scores[:cap], start=1)]
    by_threshold = [{"threshold": value, **each} for value, each in zip(thresholds, scores[cap:], strict=True)]

    def worst_drop(index: int) -> float:
        interval = paired_interval(task, outcomes[cap + index], outcomes[cap - 1], validation.targets)
        return -interval["low"] if task.higher_is_better else interval["high"]

    full = by_steps[-1]
    return {
        "examples": len(validation),
        "max_drop": halting.max_drop,
        "chosen": pick_threshold(task, by_threshold, full, halting.max_drop, worst_drop) if halts else full,
        "fixed_steps": pick_steps(task, by_steps, halting.max_drop),
        "by_steps": by_steps,
        "by_threshold": by_threshold,
    }


def pick_steps(task: Task, by_steps: Sequence[_Scores], max_drop: float) -> int:
    full = by_steps[-1]["metrics"]
    return next(int(each["steps"]) for each in by_steps if drop(task, each["metrics"], full) <= max_drop)


def pick_threshold(
    task: Task, cautious_first: Sequence[_Scores], full: _Scores, max_drop: float, worst_drop: Callable[[int], float]
) -> _Scores:
    """Go down until quality first fails: a threshold that passes below a failure is luck.

    On few examples, answers spoilt and answers mended can also cancel by luck, so go back up while the
    `worst_drop` that the data allows is too large. Of what is left, take the most cautious that is nearly the
    cheapest, because the last few per cent of the steps go to the hardest inputs and buy the most quality.
    """
    passed = list(takewhile(lambda each: drop(task, each["metrics"], full["metrics"]) <= max_drop, cautious_first))
    while passed and worst_drop(len(passed) - 1) > max_drop + _TOLERATED_DOUBT:
        passed.pop()
    passed = passed or [cautious_first[0]]
    cheapest = min(each["mean_steps"] for each in passed)
    return next(each for each in passed if each["mean_steps"] <= cheapest * (1 + _NEGLIGIBLE_STEPS))
