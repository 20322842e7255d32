"""Does halting save time? Adaptive depth against full, the best fixed and shuffled depths, in one run."""

import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from haltwise.analysis.evaluation import run_depths
from haltwise.analysis.flops import core_flops, encoder_and_head_flops, rule_flops
from haltwise.analysis.scoring import paired_interval, score
from haltwise.analysis.verdict import verdict
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore, read_input, windows_of
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Depth, Outcome, chunks, infer, shuffle_depths
from haltwise.deploy.predictor import BATCH_SIZE, Model, by_stream, open_model, split_store
from haltwise.errors import HaltwiseError, diverted_notices
from haltwise.extension.registry import Plugins
from haltwise.progress import tracked

_FEWEST_REPEATS, _MOST_REPEATS = 3, 15
_TIMED_EXAMPLES = 5_000  # Small data is repeated until about this many inputs have been timed.


@dataclass(frozen=True)
class _Row:
    depth: Depth
    outcomes: list[Outcome]


def bench(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    stream: str | None = None,
    batch_size: int | Sequence[int] = BATCH_SIZE,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """What `haltwise bench --json` prints. `seconds` and `flops` are totals over the examples."""
    batch_sizes = list(dict.fromkeys(batch_size)) if isinstance(batch_size, Sequence) else [batch_size]
    if not batch_sizes or not all(isinstance(size, int) and size >= 1 for size in batch_sizes):
        raise HaltwiseError(f"the batch size is {batch_size!r}; it must be a whole number of at least 1.")
    return by_stream(
        open_model(model, stream, device, plugins), data, partial(_bench, split=split, batch_sizes=batch_sizes)
    )


def _bench(model: Model, data: DataSource, *, split: str | None, batch_sizes: Sequence[int]) -> dict[str, Any]:
    bundle, cap, store = model._bundle, model.max_steps, split_store(model, data, split)
    by_steps = run_depths(bundle, store, [Depth(steps) for steps in range(1, cap + 1)], BATCH_SIZE, "Fixed depths")
    rows = _make_rows(bundle, store, by_steps)
    samples = (sample for index in range(len(store)) for sample in windows_of(store[index]))
    shared_flops, axes = encoder_and_head_flops(bundle, samples)
    figures = {
        name: {
            **score(bundle.task, row.outcomes, store.targets),
            "difference": paired_interval(bundle.task, row.outcomes, by_steps[-1], store.targets),
            "flops": shared_flops + _depth_flops(bundle, row, axes),
        }
        for name, row in rows.items()
    }
    report_rows = []
    for size in batch_sizes:
        with diverted_notices():  # They were given as the data was checked.
            seconds, read_seconds = _time_rows(bundle, store, rows, size)
        for name, figure in figures.items():
            speedup, saving = seconds["full"] / seconds[name], figures["full"]["flops"] / figure["flops"]
            timing = {"seconds": seconds[name], "speedup": speedup, "efficiency": speedup / saving}
            report_rows.append({"name": name, "batch_size": size, **figure, **timing})
    return {
        "examples": len(store),
        "metric": bundle.task.metric,
        "max_steps": cap,
        "threshold": bundle.threshold,
        "fixed_steps": rows["fixed"].depth.steps,
        "max_drop": bundle.validation["max_drop"],
        "device": str(bundle.device),
        "threads": torch.get_num_threads(),
        "read_seconds": read_seconds,
        "rows": report_rows,
        "by_steps": [
            {"steps": steps, "metrics": score(bundle.task, outcomes, store.targets)["metrics"]}
            for steps, outcomes in enumerate(by_steps, start=1)
        ],
        "verdict": verdict(bundle.task, report_rows),
    }


def _make_rows(bundle: Bundle, store: SampleStore, by_steps: Sequence[list[Outcome]]) -> dict[str, _Row]:
    def run(depth: Depth, description: str) -> _Row:
        return _Row(depth, *run_depths(bundle, store, [depth], BATCH_SIZE, description))

    cap, fixed = len(by_steps), bundle.validation["fixed_steps"]
    ungated = {"full": _Row(Depth(cap), by_steps[-1]), "fixed": _Row(Depth(fixed), by_steps[fixed - 1])}
    if bundle.threshold is None:
        return ungated
    adaptive = run(Depth(cap, bundle.threshold), "Adaptive depth")
    shuffled = run(Depth(cap, forced=shuffle_depths([each.depths for each in adaptive.outcomes])), "Shuffled depths")
    return {"adaptive": adaptive, **ungated, "shuffled": shuffled}


def _time_rows(
    bundle: Bundle, store: SampleStore, rows: dict[str, _Row], batch_size: int
) -> tuple[dict[str, float], float]:
    """Seconds from decoded inputs to answers for each row, and the seconds spent decoding files.

    Each chunk is run by every row in turn, in a new order each time, so that a slow spell falls on all alike.
    A row's time is the sum of its median on each chunk.
    """
    modality, generator = bundle.modality, random.Random(0)
    repeats = min(max(_TIMED_EXAMPLES // len(store), _FEWEST_REPEATS), _MOST_REPEATS)
    seconds: dict[str, float] = defaultdict(float)
    read_seconds = 0.0
    stretches = chunks(range(len(store)), batch_size)
    for indices in tracked(stretches, f"Timing at batch {batch_size}", is_timed=True):
        started = time.perf_counter()
        decoded = [modality.decode(source_of(store.examples[index])) for index in indices]
        read_seconds += time.perf_counter() - started
        times = defaultdict(list)
        warm_ups = 1 if indices[0] == 0 else 0
        for _ in range(warm_ups + repeats):
            for name in generator.sample(list(rows), len(rows)):
                depth = rows[name].depth.of(indices)
                started = time.perf_counter()
                # Answers are Python objects, so an accelerator has finished by the time that they exist.
                infer(bundle, [read_input(modality, bundle.task, source) for source in decoded], depth, batch_size)
                times[name].append(time.perf_counter() - started)
        for name, taken in times.items():
            seconds[name] += statistics.median(taken[warm_ups:])
    return seconds, read_seconds


def _depth_flops(bundle: Bundle, row: _Row, axes: int) -> int:
    network, runs = bundle.network, [run for outcome in row.outcomes for run in outcome.parts or [outcome]]
    flops = core_flops(network.core, [each.depths for each in runs], [each.sizes for each in runs], axes)
    return flops if row.depth.threshold is None else flops + rule_flops(network, runs)
