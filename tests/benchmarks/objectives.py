"""Every objective on a task of known difficulty.

An input holds two games of 20 squares, and each game is a segment. A square holds a colour, or a jump of one to five
squares to the right, and is to be tagged with the colour on which its jumps end. A segment's difficulty is its longest
chain of jumps. The settings were chosen on another seed.
"""

import random
import tempfile
from dataclasses import replace

import numpy as np
from scipy.stats import spearmanr

import haltwise
from haltwise.evaluation.scoring import score
from haltwise.inference.datasets import split_store
from haltwise_runtime.policy import shuffle_depths
from haltwise_runtime.running import infer

GAMES, SQUARES, COLOURS, JUMPS = 2, 20, 6, 5
SPLITS = {"train": 9000, "validation": 500, "test": 1000}
SETTINGS = {
    "encoder.stride": 1,
    "core.dim": 48,
    "core.dropout": 0,
    "data.batch_size": 32,
    "optimizer.matrix_lr": 0.01,
    "trainer.max_epochs": 2,
    "trace.curves": False,
    "trace.examples": 0,
}


def make_game(generator):
    """Each square's symbol, its tag, and the jumps to that."""
    squares, share = [], generator.choice([0.1, 0.4, 0.8, 1.0])
    for place in range(SQUARES):  # From the right, where there are always some colours.
        if place >= 3 and generator.random() < share:
            jump = generator.randint(1, min(place, JUMPS))
            squares.append((COLOURS + jump - 1, squares[-jump][1], squares[-jump][2] + 1))
        else:
            squares.append((colour := generator.randrange(COLOURS), colour, 0))
    return squares[::-1]


def measure(objective, seed=0):
    generator = random.Random(seed)
    games = {
        name: np.array([make_game(generator) for _ in range(count * GAMES)]).reshape(count, -1, 3)
        for name, count in SPLITS.items()
    }
    data = {
        name: (np.eye(COLOURS + JUMPS, dtype="float32")[each[..., 0]], each[..., 1]) for name, each in games.items()
    }
    chosen = {**SETTINGS, "halting.objective": objective, "modality.segment": SQUARES, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        model = haltwise.train("tag", data, folder, overrides=chosen)
        loaded, store = model._loaded, split_store(model, data, "test")

    def run(**how):
        outcomes = infer(
            loaded, [store[index] for index in range(len(store))], replace(loaded.halting.at(None), **how), 256
        )
        scores = score(loaded.task, outcomes, store.targets)
        return [each.depths for each in outcomes], scores["metrics"]["accuracy"], scores["mean_steps"]

    found = {"accuracy_at_full_depth": run()[1], "max_steps": model.max_steps}
    if model.threshold is None:
        return found
    depths, accuracy, steps = run(threshold=model.threshold)
    rank = spearmanr(np.ravel(depths), games["test"][..., 2].reshape(-1, SQUARES).max(axis=1)).statistic
    shuffled = run(forced=shuffle_depths(depths))[1]
    return found | {"accuracy": accuracy, "steps": steps, "shuffled": shuffled, "spearman": float(rank)}


def objectives(harness):
    return {name: measure(name) for name in ("fixed", "supervised", "act", "ponder", "reinforce")}
