"""A model's quality and depth on labelled data, with bootstrap intervals."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore
from haltwise.inference.datasets import by_stream, split_store
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, open_model
from haltwise.interfaces.task import Task
from haltwise.outputs import check_output, write_outputs
from haltwise.progress import tracked
from haltwise.registry.registry import Plugins
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.predicting import BATCH_SIZE
from haltwise_runtime.running import chunks, infer

FEW_EXAMPLES = 100  # With fewer, one answer is more than a point.
_RESAMPLES = 400


def evaluate(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    stream: str | None = None,
    threshold: float | None = None,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    report: str | os.PathLike[str] | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """What `haltwise eval --json` prints: on the test split, or on all of data that is new and has no splits.

    `report` names an HTML file to write, which shows where the model goes wrong.
    """
    path, sections = None if report is None else check_output(report, ".html", unlike=data), []
    if path:
        from haltwise.report import errors

    def measure(model: Model, data: DataSource) -> dict[str, Any]:
        loaded = model._loaded
        policy = loaded.policy_for(threshold, steps)
        store = split_store(model, data, split)
        outcomes = run_depth(loaded, store, policy, batch_size, "Evaluating")
        if path:
            sections.append(errors.section(loaded, store, outcomes, policy.most_steps))
        given = {"examples": len(store), "max_steps": policy.max_steps, "threshold": policy.threshold}
        return {**given, **score(loaded.task, outcomes, store.targets), **savings(outcomes, policy.max_steps)}

    found = by_stream(open_model(model, stream, device, plugins), data, measure)
    if path:
        write_outputs({path: errors.page(found.get("streams", {"": found}), sections)})
    return found


def run_depth(
    loaded: LoadedModel, store: SampleStore, policy: HaltingPolicy, batch_size: int, description: str
) -> list[Outcome]:
    """Every example's outcome, with only a chunk of them decoded at a time."""
    outcomes: list[Outcome] = []
    for indices in tracked(chunks(range(len(store)), batch_size), description):
        samples, targets = [store[index] for index in indices], [store.targets[index] for index in indices]
        run = partial(loaded.run, targets=targets if store.is_labelled else None)
        outcomes += infer(loaded, samples, policy.of(indices), batch_size, run)
    return outcomes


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
