"""From outcomes to the figures that are reported."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from haltwise.deploy.depths import Outcome
from haltwise.extension.task import Task

FEW_EXAMPLES = 100  # With fewer, one answer is more than a point.
_RESAMPLES = 400


def score(task: Task, outcomes: Sequence[Outcome], targets: Sequence[Any]) -> dict[str, Any]:
    """Quality and executed depth. `mean_steps` and `depth_shares` count tokens; `mean_segment_steps`, segments."""
    tokens: Counter[int] = Counter()
    for outcome in outcomes:
        for depth, size in zip(outcome.depths, outcome.sizes, strict=True):
            tokens[depth] += size
    segment_depths = [depth for outcome in outcomes for depth in outcome.depths if depth]
    metrics = task.metrics([outcome.answer for outcome in outcomes], targets)
    # CTC has no loss for a transcript too long for its clip. Its errors still count.
    if losses := [outcome.loss for outcome in outcomes if outcome.loss is not None and outcome.loss != math.inf]:
        metrics.setdefault("loss", sum(losses) / len(losses))
    return {
        "metrics": metrics,
        "mean_steps": sum(depth * count for depth, count in tokens.items()) / tokens.total(),
        "mean_segment_steps": sum(segment_depths) / len(segment_depths),
        "depth_shares": [tokens[depth] / tokens.total() for depth in range(1, max(tokens) + 1)],
    }


def savings(outcomes: Sequence[Outcome], cap: int) -> dict[str, float]:
    """The shares of full depth's steps that were saved by inputs that ended early, and by segments before their end."""
    runs = [run for outcome in outcomes for run in outcome.parts or [outcome]]
    full = cap * sum(sum(run.sizes) for run in runs)
    to_end = sum(max(run.depths) * sum(run.sizes) for run in runs)
    executed = sum(depth * size for run in runs for depth, size in zip(run.depths, run.sizes, strict=True))
    return {"saved_by_inputs": 1 - to_end / full, "saved_by_segments": (to_end - executed) / full}


def drop(task: Task, metrics: dict[str, float], reference: dict[str, float]) -> float:
    """The quality lost against a reference, rounded so that a loss of exactly the tolerance is within it."""
    difference = reference[task.metric] - metrics[task.metric]
    return round(difference if task.higher_is_better else -difference, 9)


def paired_interval(
    task: Task, outcomes: Sequence[Outcome], reference: Sequence[Outcome], targets: Sequence[Any]
) -> dict[str, float]:
    """The task's metric less the reference's, with a 95% bootstrap interval over the same examples."""
    if outcomes is reference:
        return {"value": 0.0, "low": 0.0, "high": 0.0}
    ours, theirs = (task.resampler([each.answer for each in side], targets) for side in (outcomes, reference))
    return _bootstrap(lambda drawn: ours(drawn) - theirs(drawn), len(targets))


def interval(task: Task, outcomes: Sequence[Outcome], targets: Sequence[Any]) -> dict[str, float]:
    """The task's metric, with a 95% bootstrap interval."""
    return _bootstrap(task.resampler([each.answer for each in outcomes], targets), len(targets))


def _bootstrap(figure: Callable[[Sequence[int]], float], count: int) -> dict[str, float]:
    generator = np.random.default_rng(0)
    draws = (generator.integers(count, size=count).tolist() for _ in range(_RESAMPLES))
    low, high = np.quantile([figure(drawn) for drawn in draws], [0.025, 0.975])
    return {"value": figure(range(count)), "low": float(low), "high": float(high)}
