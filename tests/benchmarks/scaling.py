"""An epoch's time and the whole command's peak memory, with some examples and with ten times as many.

python tests/benchmarks/scaling.py
"""

import os
import random
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import numpy as np

import toys
from processes import HALTWISE


def write_texts(folder, count):
    """From one list of words, so that more texts are not also longer ones, with a larger vocabulary."""
    generator, words = random.Random(0), ["".join(each) for each in product("bdgkmp", "aeiou", "lnst")]
    rows = [(" ".join(chosen := generator.choices(words, k=6)), chosen[0][0]) for _ in range(count)]
    return toys.write_csv(folder / "texts.csv", [("text", "label"), *rows])


def write_pictures(folder, count):
    generator = np.random.default_rng(0)
    for label in ("red", "green"):
        (folder / label).mkdir(parents=True)
        for index in range(count // 2):
            toys.picture(label, generator, 64).save(folder / label / f"{index}.jpg")
    return folder


def measure(write, count):
    with tempfile.TemporaryDirectory() as scratch:
        data, out = write(Path(scratch, "data"), count), Path(scratch, "model")
        command = [*HALTWISE, "train", "classify", "--data", data, "--out", out, "trainer.max_epochs=1", "core.dim=32"]
        process = subprocess.Popen(command, env={**os.environ, "HALTWISE_HOME": scratch}, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        position = torch.load(out / "checkpoint.pt", weights_only=True)["position"]
    return position["seconds"], usage.ru_maxrss / 1024


for name, write, count in (("text", write_texts, 5000), ("JPEG files", write_pictures, 2000)):
    (seconds, memory), (more_seconds, more_memory) = (measure(write, each) for each in (count, 10 * count))
    print(
        f"{name}, {count:,} to {10 * count:,}: "
        f"an epoch {seconds:.1f} to {more_seconds:.1f} s ({more_seconds / seconds:.1f}x), "
        f"peak memory {memory:,.0f} to {more_memory:,.0f} MB ({more_memory / memory - 1:+.0%})",
        flush=True,
    )
