"""Every objective on a task of known difficulty: python tests/benchmarks/objectives.py [OBJECTIVE ...] [key=value ...]

An input holds two games of 20 squares, and each game is a segment. A square holds a colour, or a jump of one to five
squares to the right, and is to be tagged with the colour on which its jumps end. A segment's difficulty is its longest
chain of jumps. With `segment=1`, each square halts on its own. The settings were chosen with `seeds=9`.
"""

import random
import sys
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


def measure(objective, seed, segment, overrides):
    generator = random.Random(seed)
    games = {
        name: np.array([make_game(generator) for _ in range(count * GAMES)]).reshape(count, -1, 3)
        for name, count in SPLITS.items()
    }
    data = {
        name: (np.eye(COLOURS + JUMPS, dtype="float32")[each[..., 0]], each[..., 1]) for name, each in games.items()
    }
    chosen = {**SETTINGS, "halting.objective": objective, "modality.segment": segment}
    settings = [*(f"{key}={value}" for key, value in chosen.items()), *overrides]
    with tempfile.TemporaryDirectory() as folder:
        model = haltwise.train("tag", data, folder, overrides=[*settings, f"seed={seed}"])
        loaded, store = model._loaded, split_store(model, data, "test")

    def run(**how):
        outcomes = infer(
            loaded, [store[index] for index in range(len(store))], replace(loaded.halting.at(None), **how), 256
        )
        scores = score(loaded.task, outcomes, store.targets)
        return [each.depths for each in outcomes], scores["metrics"]["accuracy"], scores["mean_steps"]

    line = f"{objective}, seed {seed}: full depth {run()[1]:.4f}"
    if model.threshold is None:
        return line
    depths, accuracy, steps = run(threshold=model.threshold)
    rank = spearmanr(np.ravel(depths), games["test"][..., 2].reshape(-1, segment).max(axis=1)).statistic
    line += f", adaptive {accuracy:.4f} at {steps:.2f} steps ({steps / model.max_steps:.0%})"
    line += f", shuffled {run(forced=shuffle_depths(depths))[1]:.4f}, Spearman {rank:.2f}"
    usual = loaded.registry.find("objective", objective).load().usual_threshold
    return f"{line}; threshold {model.threshold:.4g}; at {usual}, {run(threshold=usual)[2]:.2f} steps"


if __name__ == "__main__":
    given = dict(each.split("=", 1) for each in sys.argv[1:] if "=" in each)
    seeds = map(int, given.pop("seeds", "0,1,2").split(","))
    segment = int(given.pop("segment", SQUARES))
    objectives = [each for each in sys.argv[1:] if "=" not in each]
    for seed in seeds:
        for objective in objectives or ["fixed", "supervised", "act", "ponder", "reinforce"]:
            print(measure(objective, seed, segment, [f"{key}={value}" for key, value in given.items()]), flush=True)
