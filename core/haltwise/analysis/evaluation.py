"""A model's quality and depth on labelled data."""

import os
from collections.abc import Sequence
from typing import Any

from haltwise.analysis.scoring import score
from haltwise.data.discovery import DataSource
from haltwise.data.loading import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Depth, Outcome, choose_depth, chunks, infer
from haltwise.deploy.predictor import BATCH_SIZE, Model, open_model, split_examples
from haltwise.extension.registry import PluginFiles
from haltwise.progress import tracked


def evaluate(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    threshold: float | None = None,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    device: str | None = None,
    plugins: PluginFiles = (),
) -> dict[str, Any]:
    """What `haltwise eval --json` prints: on the test split, or on all of data that is new and has no splits."""
    model = open_model(model, device, plugins)
    bundle = model._bundle
    depth = choose_depth(bundle, threshold, steps)
    examples = split_examples(model, data, split)
    store = SampleStore(examples, bundle.modality, bundle.task, bundle.config.data.cache_mb << 20)
    (scored,) = score_depths(bundle, store, [depth], batch_size, "Evaluating")
    return {"examples": len(examples), "max_steps": depth.steps, "threshold": depth.threshold, **scored}


def score_depths(
    bundle: Bundle, store: SampleStore, depths: Sequence[Depth], batch_size: int, description: str
) -> list[dict[str, Any]]:
    """The scores at each of several depths, reading the data once."""
    targets = [example.target for example in store.examples]
    outcomes: list[list[Outcome]] = [[] for _ in depths]
    for indices in tracked(chunks(range(len(targets)), batch_size), description):
        samples, its_targets = [store[index] for index in indices], [targets[index] for index in indices]
        for depth, found in zip(depths, outcomes, strict=True):
            found += infer(bundle, samples, depth, batch_size, its_targets)
    return [score(bundle.task, found, targets) for found in outcomes]
