"""Chooses, on validation data, the threshold that ships and the fixed depth that it must beat."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from haltwise.analysis.evaluation import score_depths
from haltwise.analysis.scoring import drop
from haltwise.data.loading import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Depth
from haltwise.extension.task import Task

_THRESHOLDS = (1.0, 0.995, 0.99, 0.98, 0.97, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4, 0.25)
_NEGLIGIBLE_STEPS = 0.05
_BATCH_SIZE = 64

_Scores = dict[str, Any]


def choose_depths(bundle: Bundle, validation: SampleStore, *, has_gate: bool) -> dict[str, Any]:
    """Scores at every fixed depth and every threshold, and the choice from each, under one tolerance."""
    halting, cap = bundle.config.halting, bundle.config.core.max_steps
    thresholds = () if not has_gate else _THRESHOLDS if halting.threshold is None else (halting.threshold,)
    depths = [*map(Depth, range(1, cap + 1)), *(Depth(cap, threshold) for threshold in thresholds)]
    scores = score_depths(bundle, validation, depths, _BATCH_SIZE, "Choosing the threshold")
    by_steps = [{"steps": steps, **each} for steps, each in enumerate(scores[:cap], start=1)]
    by_threshold = [{"threshold": value, **each} for value, each in zip(thresholds, scores[cap:], strict=True)]
    full = by_steps[-1]
    chosen = pick_threshold(bundle.task, by_threshold, full, halting.max_drop) if by_threshold else full
    return {
        "examples": len(validation.examples),
        "max_drop": halting.max_drop,
        "chosen": chosen,
        "fixed_steps": pick_steps(bundle.task, by_steps, halting.max_drop),
        "by_steps": by_steps,
        "by_threshold": by_threshold,
    }


def pick_steps(task: Task, by_steps: Sequence[_Scores], max_drop: float) -> int:
    full = by_steps[-1]["metrics"]
    return next(int(each["steps"]) for each in by_steps if drop(task, each["metrics"], full) <= max_drop)


def pick_threshold(task: Task, cautious_first: Sequence[_Scores], full: _Scores, max_drop: float) -> _Scores:
    """Go down until quality first fails: a threshold that passes below a failure is luck.

    Of those passed, take the most cautious that is nearly the cheapest, because the last few per cent of
    the steps go to the hardest inputs and buy the most quality.
    """
    passed = list(takewhile(lambda each: drop(task, each["metrics"], full["metrics"]) <= max_drop, cautious_first))
    passed = passed or [cautious_first[0]]
    cheapest = min(each["mean_steps"] for each in passed)
    return next(each for each in passed if each["mean_steps"] <= cheapest * (1 + _NEGLIGIBLE_STEPS))
