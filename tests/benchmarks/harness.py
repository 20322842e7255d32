"""What every benchmark is given: the data, a folder for its models, and a device."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import haltwise
from processes import HALTWISE

SEEDS = (1, 2, 3)
_RESAMPLES = 2000
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Harness:
    """A model that the folder holds is not made again, and a training that was stopped goes on."""

    data: Path
    folder: Path
    device: str = "cpu"

    @property
    def precision(self):
        return "32" if self.device == "cpu" else "bf16-mixed"

    def load(self, name):
        return haltwise.load(self.folder / name, device=self.device, precision=self.precision)

    def made(self, name, make, *arguments, **options):
        """The folder that `make` writes as its `out`."""
        if not (self.folder / name / "model.json").exists():
            make(*arguments, out=self.folder / name, **options)
        return self.folder / name

    def accelerated(self, name, source, data, **options):
        return self.load(self.made(name, haltwise.accelerate, source, self.data / data, device=self.device, **options))

    def trained(self, name, preset, data, *settings):
        return self.load(self.made(name, self._train, preset, data, *settings))

    def trained_apart(self, runs):
        """Each on one thread, side by side. `runs` gives each name its preset, its data and its settings."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            started = [pool.submit(self.made, name, self._train, *run, threads=1) for name, run in runs.items()]
        return [self.load(each.result()) for each in started]

    def _train(self, preset, data, *settings, out, threads=None):
        command = [*HALTWISE, "train", preset, "--data", self.data / data, "--out", out, "--device", self.device]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads or torch.get_num_threads())}
        subprocess.run([*command, "--resume", *settings], env=environment, check=True)


def by_seed(name, *run):
    return {f"{name}/seed-{seed}": (*run, f"seed={seed}") for seed in SEEDS}


def ratio(theirs, ours):
    """Of two totals, such as the seconds of turns on the same inputs, with a 95% bootstrap interval over the pairs."""
    theirs, ours = np.ravel(theirs), np.ravel(ours)
    drawn = np.random.default_rng(0).integers(len(ours), size=(_RESAMPLES, len(ours)))
    low, high = np.quantile(theirs[drawn].sum(axis=1) / ours[drawn].sum(axis=1), [0.025, 0.975])
    return {"value": theirs.sum() / ours.sum(), "low": low, "high": high}


def cost(*command):
    """A command's time and peak memory. It starts from a small process, since a peak begins at its parent's size."""
    started = time.perf_counter()
    kilobytes = int(subprocess.check_output([sys.executable, "-S", "-c", _WATCHER, *map(str, command)]))
    return {"seconds": time.perf_counter() - started, "megabytes": kilobytes / 1024}
