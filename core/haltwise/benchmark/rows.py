"""Adaptive depth against full depth, the best fixed depth and the other baselines, in one run."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from haltwise.analysis.evaluation import run_depth
from haltwise.analysis.scoring import FEW_EXAMPLES, interval, paired_interval, score
from haltwise.analysis.sweep import Sweep
from haltwise.analysis.timing import Runner, Times, peak_bytes, time_runs
from haltwise.benchmark.flops import core_flops, encoder_and_head_flops, rule_flops, written_head_flops
from haltwise.benchmark.source import load_source, source_quality
from haltwise.benchmark.trained import trained_baselines
from haltwise.benchmark.verdict import verdict
from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore, windows_of
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.depths import Depth, Outcome, mean_steps, shuffle_depths
from haltwise.deploy.predictor import BATCH_SIZE, Model, by_stream, open_model, split_store
from haltwise.errors import HaltwiseError, notice
from haltwise.extension.registry import Plugins
from haltwise.extension.writing import WritingTask
from haltwise.outputs import check_output

_FEWEST_REPEATS, _MOST_REPEATS = 3, 15
_CURVE_SECONDS = 10
_TIMED_BATCHES, _TIMED_EXAMPLES = 150, 3000  # Small data is repeated until either many have been timed.


@dataclass(frozen=True, eq=False)
class _Run:
    bundle: Bundle
    depth: Depth
    outcomes: list[Outcome]


def bench(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    stream: str | None = None,
    batch_size: int | Sequence[int] = BATCH_SIZE,
    plot: str | os.PathLike[str] | None = None,
    trained: str | os.PathLike[str] | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """What `haltwise bench --json` prints. `seconds` and `flops` are totals over the examples.

    `plot` names a PNG file to write. In the folder `trained`, models of a fixed depth are trained, or found.
    """
    sizes = list(dict.fromkeys(batch_size)) if isinstance(batch_size, Sequence) else [batch_size]
    if not sizes or not all(isinstance(size, int) and size >= 1 for size in sizes):
        raise HaltwiseError(f"the batch size is {batch_size!r}; it must be a whole number of at least 1.")
    picture = None if plot is None else check_output(plot, ".png", unlike=data)
    folder = None if trained is None else Path(trained).expanduser()
    work = partial(_bench, split=split, sizes=sizes, trained=folder)
    report = by_stream(open_model(model, stream, device, plugins), data, work)
    if picture is not None:
        from haltwise.benchmark.plot import save_plot

        save_plot(report.get("streams", {"": report}), picture)
    return report


def _bench(
    model: Model, data: DataSource, *, split: str | None, sizes: Sequence[int], trained: Path | None
) -> dict[str, Any]:
    bundle, cap, store = model._bundle, model.max_steps, split_store(model, data, split)
    if len(store) < max(sizes):
        notice(f"{len(store):,} examples cannot fill a batch of {max(sizes):,}, so its times are for fewer.")
    if len(store) < FEW_EXAMPLES:
        notice(f"with only {len(store)} examples, one answer is over a point of quality. Read the intervals.")
    sweep = Sweep(bundle, store, BATCH_SIZE)
    by_steps = [_Run(bundle, Depth(steps), sweep.fixed(steps)) for steps in range(1, cap + 1)]
    runs, full, source = _named_runs(sweep, by_steps), by_steps[-1], load_source(bundle)
    if trained is not None:
        steps = max(1, round(mean_steps(runs.get("adaptive", runs["fixed"]).outcomes)))
        for name, rival in trained_baselines(model, data, steps, trained).items():
            outcomes = run_depth(rival._bundle, split_store(rival, data, split), Depth(steps), BATCH_SIZE, "Scoring")
            runs[name] = _Run(rival._bundle, Depth(steps), outcomes)
    shared, axes = encoder_and_head_flops(bundle, (each for n in range(len(store)) for each in windows_of(store[n])))
    figures = {
        run: {
            **score(bundle.task, run.outcomes, store.targets),
            "interval": interval(bundle.task, run.outcomes, store.targets),
            "difference": paired_interval(bundle.task, run.outcomes, full.outcomes, store.targets),
            "flops": shared + _depth_flops(run, axes),
        }
        for run in dict.fromkeys([*runs.values(), *by_steps])
    }
    of_source = source and source_quality(source, bundle, store, full.outcomes)
    rows, curve = [], []
    for size in sizes:
        repeats = min(max(min(_TIMED_BATCHES * size, _TIMED_EXAMPLES) // len(store), _FEWEST_REPEATS), _MOST_REPEATS)
        timed: dict[object, Runner] = {run: (run.bundle, run.depth) for run in runs.values()}
        times, read_seconds = time_runs(
            timed | ({"source": source} if source else {}), store, range(len(store)), size, repeats
        )
        curve.append(_fixed_seconds(by_steps, times, store, size, repeats))
        for name, run in runs.items():
            speed = _speed(times[run], times[full], figures[full]["flops"] / figures[run]["flops"], len(store))
            memory = None if run.bundle.driver else peak_bytes(run.bundle, run.depth, store, size)
            rows.append({"name": name, "batch_size": size, **figures[run], **speed, "peak_bytes": memory})
        if of_source:
            speed = _speed(times["source"], times[full], 1, len(store))
            unknown = dict.fromkeys(("mean_steps", "flops", "efficiency", "peak_bytes"))
            rows.append({"name": "source", "batch_size": size, **of_source, **speed, **unknown})
    return {
        "examples": len(store),
        "metric": bundle.task.metric,
        "max_steps": cap,
        "threshold": bundle.threshold,
        "fixed_steps": runs["fixed"].depth.steps,
        "max_drop": bundle.validation["max_drop"],
        "device": str(bundle.device),
        "runtime": "onnxruntime" if bundle.driver else "torch",
        "threads": torch.get_num_threads(),
        "read_seconds": read_seconds,
        "rows": rows,
        "by_steps": [
            {
                "steps": steps,
                **{key: figures[run][key] for key in ("metrics", "interval", "flops")},
                "seconds": {str(size): each[steps] for size, each in zip(sizes, curve, strict=True)},
            }
            for steps, run in enumerate(by_steps, start=1)
        ],
        "verdict": verdict(bundle.task, rows),
    }


def _named_runs(sweep: Sweep, by_steps: Sequence[_Run]) -> dict[str, _Run]:
    bundle, cap = sweep.bundle, sweep.cap
    runs = {"full": by_steps[-1], "fixed": by_steps[bundle.validation["fixed_steps"] - 1]}
    if bundle.threshold is not None:
        adaptive = _Run(bundle, Depth(cap, bundle.threshold), sweep.at(bundle.threshold))
        dealt = shuffle_depths([each.depths for each in adaptive.outcomes])
        runs = {"adaptive": adaptive, **runs, "shuffled": _Run(bundle, Depth(cap, forced=dealt), sweep.forced(dealt))}
    rule, threshold = sweep.rival, bundle.validation.get("confidence_threshold")
    if rule is not None and threshold is not None:
        runs["confidence"] = _Run(bundle, Depth(cap, threshold, rule=rule), sweep.at(threshold, rule))
    return runs


def _fixed_seconds(
    by_steps: Sequence[_Run], times: Mapping[object, Times], store: SampleStore, size: int, repeats: int
) -> dict[int, float]:
    """The depths that are no row are only plotted, so they are timed against full depth on a part of the data."""
    full, others = by_steps[-1], [run for run in by_steps if run not in times]
    seconds = {run.depth.steps: times[run].seconds for run in by_steps if run in times}
    if others:
        stride = math.ceil(repeats * times[full].seconds * len(by_steps) / _CURVE_SECONDS)
        timed = {run: (run.bundle, run.depth) for run in (*others, full)}
        part, _ = time_runs(timed, store, range(0, len(store), stride), size, min(repeats, _FEWEST_REPEATS))
        seconds |= {run.depth.steps: times[full].seconds * part[run].seconds / part[full].seconds for run in others}
    return seconds


def _speed(times: Times, full: Times, saving: float, examples: int) -> dict[str, float]:
    speedup = full.seconds / times.seconds
    return {
        "seconds": times.seconds,
        "speedup": speedup,
        "efficiency": speedup / saving,
        "throughput": examples / times.seconds,
        "p50_ms": times.latency_ms(50),
        "p95_ms": times.latency_ms(95),
    }


def _depth_flops(run: _Run, axes: int) -> int:
    network, parts = run.bundle.network, [part for outcome in run.outcomes for part in outcome.parts or [outcome]]
    flops = core_flops(network.core, [each.depths for each in parts], [each.sizes for each in parts], axes)
    flops += written_head_flops(network, parts) if isinstance(run.bundle.task, WritingTask) else 0
    return flops + rule_flops(network, run.depth.rule or network.stop_rule, parts) if run.depth.is_gated else flops
