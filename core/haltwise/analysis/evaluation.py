"""A model's quality and depth on labelled data."""

import os
from functools import partial
from typing import Any

from haltwise.analysis.scoring import savings, score
from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.depths import Depth, Outcome, choose_depth
from haltwise.deploy.inference import chunks, infer
from haltwise.deploy.predictor import BATCH_SIZE, Model, by_stream, open_model, split_store
from haltwise.extension.registry import Plugins
from haltwise.progress import tracked


def evaluate(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    stream: str | None = None,
    threshold: float | None = None,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """What `haltwise eval --json` prints: on the test split, or on all of data that is new and has no splits."""
    work = partial(_evaluate, split=split, threshold=threshold, steps=steps, batch_size=batch_size)
    return by_stream(open_model(model, stream, device, plugins), data, work)


def _evaluate(
    model: Model, data: DataSource, *, split: str | None, threshold: float | None, steps: int | None, batch_size: int
) -> dict[str, Any]:
    bundle = model._bundle
    depth = choose_depth(bundle, threshold, steps)
    store = split_store(model, data, split)
    outcomes = run_depth(bundle, store, depth, batch_size, "Evaluating")
    scored = score(bundle.task, outcomes, store.targets)
    given = {"examples": len(store), "max_steps": depth.steps, "threshold": depth.threshold}
    return {**given, **scored, **savings(outcomes, depth.steps)}


def run_depth(bundle: Bundle, store: SampleStore, depth: Depth, batch_size: int, description: str) -> list[Outcome]:
    """Every example's outcome, with only a chunk of them decoded at a time."""
    outcomes: list[Outcome] = []
    for indices in tracked(chunks(range(len(store)), batch_size), description):
        samples, targets = [store[index] for index in indices], [store.targets[index] for index in indices]
        outcomes += infer(bundle, samples, depth.of(indices), batch_size, targets if store.is_labelled else None)
    return outcomes
