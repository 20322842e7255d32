"""Chooses the threshold that ships, by quality, budget or guarantee, and the fixed depth that it must beat."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, takewhile
from typing import Any, TypeVar

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import bdtr, rel_entr

from haltwise.evaluation.scoring import drop, paired_interval
from haltwise.evaluation.sweep import Sweep
from haltwise.interfaces.network import StopRule
from haltwise.interfaces.task import Task
from haltwise_runtime.errors import notice

_THRESHOLDS = (
    1.0, 0.9999, 0.9995, 0.998, 0.995, 0.99, 0.98, 0.97, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84, 0.8, 0.75, 0.7, 0.6, 0.5,
    0.4, 0.3, 0.2, 0.1, 0.05, 0.02,
)  # fmt: skip
_TREND_THRESHOLDS = (1.0, 0.98, 0.96, 0.93, 0.9, 0.85, 0.8, 0.7, 0.5, 0.3, 0.1)
_CLEAR_FAILURE = 0.05
_LOSS_RISE = 3  # As a share of the loss, for each unit of the metric that may be lost.
_CURVE_STRIDE = 3
_NEGLIGIBLE_STEPS = 0.05
_TOLERATED_DOUBT = 0.005
_TOLERATED_MISS = 0.1  # Of a target depth.

_Scores = dict[str, Any]
_Setting = TypeVar("_Setting")


def choose_depths(sweep: Sweep, max_drop: float, *, halts: bool, threshold: float | None = None) -> dict[str, Any]:
    """Scores at every fixed depth and at the thresholds, and the choice from each, under one tolerance.

    With a given `threshold`, the baselines may lose as much as that does, if it is more than `max_drop`.
    """
    task, objective = sweep.loaded.task, sweep.loaded.objective_class
    learns_halted = objective and objective._learns_halted  # Then no other rule is a fair rival to its own.
    by_steps = [{"steps": steps, **sweep.scores(sweep.fixed(steps))} for steps in sweep.depths]
    chosen, by_threshold, rival = by_steps[-1], [], None if learns_halted else sweep.rival
    if threshold is not None:
        by_threshold = [chosen := {"threshold": threshold, **sweep.scores(sweep.at(threshold))}]
        max_drop = max(max_drop, drop(task, chosen["metrics"], by_steps[-1]["metrics"]))
    elif halts and learns_halted:
        chosen, by_threshold = _by_trend(sweep, max_drop, by_steps[-1])
    elif halts:
        chosen, by_threshold = _by_quality(sweep, None, max_drop, by_steps[-1])
    rivals = None if rival is None else _by_quality(sweep, rival, max_drop, by_steps[-1])[0]["threshold"]
    return {
        "examples": len(sweep.store),
        "max_drop": max_drop,
        "chosen": chosen,
        "fixed_steps": pick_steps(task, by_steps, max_drop),
        "confidence_threshold": rivals,
        "by_steps": by_steps,
        "by_threshold": by_threshold,
    }


def _by_trend(sweep: Sweep, max_drop: float, full: _Scores) -> tuple[_Scores, list[_Scores]]:
    """The choice, and all that were tried. Only a failure that no trend could make up for ends the search."""
    task, tried = sweep.loaded.task, list[_Scores]()
    for threshold in _TREND_THRESHOLDS:
        tried.append({"threshold": threshold, **sweep.scores(sweep.at(threshold))})
        is_hopeless = drop(task, tried[-1]["metrics"], full["metrics"]) > max_drop + _CLEAR_FAILURE
        if is_hopeless or tried[-1]["mean_steps"] <= sweep.loaded.config.core._least_steps:
            break
    return pick_by_trend(task, tried, max_drop), tried


def _by_quality(sweep: Sweep, rule: StopRule | None, max_drop: float, full: _Scores) -> tuple[_Scores, list[_Scores]]:
    """The choice, and all that were tried. Past the first failure, only the model's own rule goes on, for a curve."""
    task, tried, index, has_failed = sweep.loaded.task, list[_Scores](), 0, False
    scores, scored = full, sweep.at(1.0)
    while index < len(_THRESHOLDS) and not (rule and has_failed):
        outcomes = sweep.at(_THRESHOLDS[index], rule)
        if not all(map(operator.is_, outcomes, scored)):
            scores, scored = sweep.scores(outcomes), outcomes
        tried.append({"threshold": _THRESHOLDS[index], **{key: scores[key] for key in scores if key != "steps"}})
        has_failed |= drop(task, scores["metrics"], full["metrics"]) > max_drop
        if scores["mean_steps"] <= sweep.loaded.config.core._least_steps:
            break
        index += _CURVE_STRIDE if has_failed else 1

    def worst_drop(index: int) -> float:
        outcomes = sweep.at(_THRESHOLDS[index], rule)
        interval = paired_interval(task, outcomes, sweep.at(1.0), sweep.store.targets)
        return -interval["low"] if task.higher_is_better else interval["high"]

    return pick_threshold(task, tried, full, max_drop, worst_drop), tried


def threshold_for_steps(sweep: Sweep, target: float) -> float:
    """The one whose executed depth is nearest to a target."""
    sides = highest_within(target, sweep.steps_at, halvings=11) or (0.0,)
    threshold = min(sides, key=lambda each: abs(sweep.steps_at(each) - target))
    if abs((reached := sweep.steps_at(threshold)) - target) > _TOLERATED_MISS * target:
        notice(f"no threshold gives {target:g} steps under this stop rule; the nearest gives {reached:.2f}.")
    return threshold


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
    return _nearly_cheapest(passed or cautious_first[:1])


def pick_by_trend(task: Task, full_first: Sequence[_Scores], max_drop: float) -> _Scores:
    """Where halting mends about as many answers as it spoils, one failure is as much luck as one pass.

    So the drops are first fitted with a curve that only rises as the threshold falls. The choice passes on both,
    and its loss, which is far less noisy than a few objects of a rare class, has hardly risen.
    """
    full, *others = full_first
    drops = [drop(task, each["metrics"], full["metrics"]) for each in others]
    worst = np.maximum(isotonic_regression(drops).x, drops) if others else np.zeros(0)
    losses = np.array([each["metrics"].get("loss", 0) for each in full_first])
    is_sound = losses[1:] <= losses[0] * (1 + _LOSS_RISE * max_drop)
    return _nearly_cheapest([full, *compress(others, (worst <= max_drop) & is_sound)])


def _nearly_cheapest(passed: Sequence[_Scores]) -> _Scores:
    cheapest = min(each["mean_steps"] for each in passed)
    return next(each for each in passed if each["mean_steps"] <= cheapest * (1 + _NEGLIGIBLE_STEPS))


def _threshold(logit: float) -> float:
    return float(f"{1 / (1 + math.exp(-logit)):.7f}")


FINE_THRESHOLDS = tuple(_threshold(quarter / 4) for quarter in range(40, -21, -1))
"""From 0.99995 down to 0.007, evenly in their logits."""

_LOWEST_LOGIT, _HIGHEST_LOGIT = -12.0, 14.0


def highest_within(budget: float, cost_at: Callable[[float], float], *, halvings: int) -> tuple[float, float] | None:
    """The thresholds on either side of where a rising cost passes `budget`; `None` if even 0 costs more."""
    if cost_at(1.0) <= budget:
        return 1.0, 1.0
    if cost_at(0.0) > budget:
        return None
    low, high, within, beyond = _LOWEST_LOGIT, _HIGHEST_LOGIT, 0.0, 1.0
    for _ in range(halvings):
        middle = (low + high) / 2
        if cost_at(threshold := _threshold(middle)) <= budget:
            low, within = middle, threshold
        else:
            high, beyond = middle, threshold
    return within, beyond


def examples_needed(tolerance: float, confidence: float) -> int:
    """The fewest that can certify `tolerance`, and then only if none of them has any risk."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-tolerance))


def p_value(risks: Sequence[float], tolerance: float) -> float:
    """Hoeffding and Bentkus's bound on the chance of risks this low, were their true mean above `tolerance`."""
    count, total = len(risks), math.fsum(risks)
    mean = min(total / count, tolerance)
    hoeffding = math.exp(-count * (rel_entr(mean, tolerance) + rel_entr(1 - mean, 1 - tolerance)))
    return min(hoeffding, math.e * float(bdtr(math.ceil(total), count, tolerance)))


def learn_then_test(
    cautious_first: Iterable[_Setting],
    risks_at: Callable[[_Setting], Sequence[float]],
    tolerance: float,
    confidence: float,
    full: _Setting,
) -> _Setting:
    """The last setting that passes before one fails, or that of `full` depth.

    The settings must be chosen without the examples. Stopping at the first failure is what makes many tests one.
    """
    passed = full
    for setting in cautious_first:
        if p_value(risks_at(setting), tolerance) > 1 - confidence:
            break
        passed = setting
    return passed


def statement(task: Task, tolerance: float, confidence: float) -> str:
    """What `learn_then_test` guarantees."""
    return (
        f"With confidence {confidence:g}, on new inputs that are drawn independently and as these were, the mean "
        f"disagreement with this model's own full depth is at most {tolerance:g}. An input's disagreement is "
        f"{task.risk_meaning}. This bounds neither {task.metric} itself nor any one input."
    )
