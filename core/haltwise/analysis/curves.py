"""Quality and depth as the number of steps, the threshold and the noise change."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from haltwise.analysis.details import Point
from haltwise.analysis.sweep import Sweep
from haltwise.data.samples import Sample
from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.depths import Depth, Outcome, shuffle_depths
from haltwise.deploy.inference import infer
from haltwise.progress import tracked

NOISE_LEVELS = (0.0, 0.25, 0.5, 1.0)
_MOST_EXAMPLES, _MOST_PLACES = 2000, 10_000_000
_THRESHOLDS = 4


def curves(bundle: Bundle, store: SampleStore, depth: Depth, batch_size: int) -> dict[str, Any]:
    """The fields of `StreamDetails` that hold curves, measured on a sample of the examples."""
    count = min(len(store), _MOST_EXAMPLES, max(1, _MOST_PLACES * len(store) // sum(store.lengths)))
    sweep = Sweep(bundle, store.part(sorted(random.Random(0).sample(range(len(store)), count))), batch_size)

    def point(setting: float, outcomes: Sequence[Outcome]) -> Point:
        scores = sweep.scores(outcomes)
        return Point(setting=setting, mean_steps=scores["mean_steps"], quality=scores["metrics"][bundle.task.metric])

    found: dict[str, Any] = {"curve_examples": count, "adaptive": [], "shuffled": [], "noise": []}
    found["fixed"] = [point(steps, sweep.fixed(steps)) for steps in range(1, depth.steps + 1)]
    if depth.threshold is None:
        return found
    for threshold in tracked(_spread_thresholds(bundle, depth.threshold), "Thresholds"):
        found["adaptive"].append(point(threshold, outcomes := sweep.at(threshold)))
        found["shuffled"].append(point(threshold, sweep.forced(shuffle_depths([each.depths for each in outcomes]))))
    samples = [each for index in range(count) if isinstance(each := sweep.store[index], Sample)]
    if len(samples) == count:
        found["noise"].append(point(0, sweep.at(depth.threshold)))
        for level in tracked(NOISE_LEVELS[1:], "Noise"):
            with borrowed_generators():
                reseed("noise")
                noisy = [bundle.modality.perturb(each, level) for each in samples]
            targets = sweep.store.targets if bundle.task.metric == "loss" else None
            found["noise"].append(point(level, infer(bundle, noisy, depth, batch_size, targets)))
    return found


def _spread_thresholds(bundle: Bundle, own: float) -> list[float]:
    """The one in use, and a few whose depths on validation were evenly spread."""
    tried = [each for each in bundle.validation.get("by_threshold", ()) if each["threshold"] < 1]
    steps = np.array([each["mean_steps"] for each in tried])
    wanted = np.linspace(steps.min(), steps.max(), _THRESHOLDS) if tried else ()
    return sorted({own, *(tried[np.abs(steps - each).argmin()]["threshold"] for each in wanted)})
