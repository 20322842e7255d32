"""From outcomes to the figures that are reported."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from haltwise.deploy.inference import Outcome
from haltwise.extension.task import Task

_RESAMPLES = 400


def score(task: Task, outcomes: Sequence[Outcome], targets: Sequence[Any]) -> dict[str, Any]:
    """Quality and executed depth. `mean_steps` and `depth_shares` count tokens; `mean_segment_steps`, segments."""
    tokens: Counter[int] = Counter()
    for outcome in outcomes:
        for depth, size in zip(outcome.depths, outcome.sizes, strict=True):
            tokens[depth] += size
    segment_depths = [depth for outcome in outcomes for depth in outcome.depths if depth]
    metrics = task.metrics([outcome.answer for outcome in outcomes], targets)
    if losses := [outcome.loss for outcome in outcomes if outcome.loss is not None]:
        metrics["loss"] = sum(losses) / len(losses)
    return {
        "metrics": metrics,
        "mean_steps": sum(depth * count for depth, count in tokens.items()) / tokens.total(),
        "mean_segment_steps": sum(segment_depths) / len(segment_depths),
        "depth_shares": [tokens[depth] / tokens.total() for depth in range(1, max(tokens) + 1)],
    }


def drop(task: Task, metrics: dict[str, float], reference: dict[str, float]) -> float:
    """The quality lost against a reference, rounded so that a loss of exactly the tolerance is within it."""
    difference = reference[task.metric] - metrics[task.metric]
    return round(difference if task.higher_is_better else -difference, 9)


def paired_interval(
    task: Task, outcomes: Sequence[Outcome], reference: Sequence[Outcome], targets: Sequence[Any]
) -> dict[str, float]:
    """The task's metric less the reference's, with a 95% bootstrap interval over the same examples."""
    ours, theirs, truth = (np.empty(len(targets), dtype=object) for _ in range(3))
    for index, target in enumerate(targets):
        ours[index], theirs[index], truth[index] = outcomes[index].answer, reference[index].answer, target

    def difference(indices: Any) -> float:
        drawn = truth[indices].tolist()
        first, second = (task.metrics(answers[indices].tolist(), drawn)[task.metric] for answers in (ours, theirs))
        return first - second

    if outcomes is reference:
        return {"value": 0.0, "low": 0.0, "high": 0.0}
    generator = np.random.default_rng(0)
    draws = [difference(generator.integers(len(targets), size=len(targets))) for _ in range(_RESAMPLES)]
    low, high = np.quantile(draws, [0.025, 0.975])
    return {"value": difference(slice(None)), "low": float(low), "high": float(high)}
