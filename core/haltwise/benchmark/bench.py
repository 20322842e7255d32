"""Adaptive depth against full depth, the best fixed depth and the other baselines, in one run."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from haltwise.benchmark.baselines import load_source, source_quality, trained_baselines
from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.scoring import FEW_EXAMPLES, drop, interval, paired_interval, run_depth, score
from haltwise.evaluation.sweep import Sweep, sweep_of
from haltwise.evaluation.timing import Timed, Times, peak_bytes, time_runs
from haltwise.inference.assembly import build_policy
from haltwise.inference.datasets import by_stream, split_store
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, open_model
from haltwise.interfaces.task import Task
from haltwise.outputs import check_output
from haltwise.registry.registry import Plugins
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.policy import HaltingPolicy, Outcome, mean_steps
from haltwise_runtime.predicting import BATCH_SIZE

_FEWEST_REPEATS, _MOST_REPEATS = 3, 15
_CURVE_SECONDS = 10
_TIMED_BATCHES, _TIMED_EXAMPLES = 150, 3000  # Small data is repeated until either many have been timed.
_CLEAR_SPEEDUP = 1.05  # Below this, timing noise could have made the difference.
_TOLERATED_DROP = 0.02  # Wider than on validation, because test sets are small.
_OTHERS = {
    "static": "the static setting",
    "whole inputs": "halting whole inputs",
    "confidence": "the confidence rule (calibrate --stop-rule confidence)",
    "trained fixed": "the model that was trained at a fixed depth",
    "unshared": "the model with unshared blocks",
}


@dataclass(frozen=True, eq=False)
class _Run:
    loaded: LoadedModel
    policy: HaltingPolicy
    outcomes: list[Outcome]


def bench(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    stream: str | None = None,
    batch_size: int | Sequence[int] = BATCH_SIZE,
    repeats: int | None = None,
    plot: str | os.PathLike[str] | None = None,
    trained: str | os.PathLike[str] | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """What `haltwise bench --json` prints. `seconds` and `flops` are totals over the examples.

    `repeats` is how often the data is timed: by default 3 to 15 times, by its size.
    `plot` names a PNG file to write. In the folder `trained`, models of a fixed depth are trained, or found.
    """
    sizes = list(dict.fromkeys(batch_size)) if isinstance(batch_size, Sequence) else [batch_size]
    if not sizes or not all(isinstance(size, int) and size >= 1 for size in sizes):
        raise HaltwiseError(f"the batch size is {batch_size!r}; it must be a whole number of at least 1.")
    if repeats is not None and not (isinstance(repeats, int) and repeats >= _FEWEST_REPEATS):
        raise HaltwiseError(f"repeats is {repeats!r}; it must be a whole number of at least {_FEWEST_REPEATS}.")
    picture = None if plot is None else check_output(plot, ".png", unlike=data)
    folder = None if trained is None else Path(trained).expanduser()
    work = partial(_bench, split=split, sizes=sizes, rounds=repeats, trained=folder)
    report = by_stream(open_model(model, stream, device, plugins), data, work)
    if picture is not None:
        from haltwise.report.plots import save_plot

        save_plot(report.get("streams", {"": report}), picture)
    return report


def _bench(
    model: Model, data: DataSource, *, split: str | None, sizes: Sequence[int], rounds: int | None, trained: Path | None
) -> dict[str, Any]:
    loaded, cap, sweep = model._loaded, model.max_steps, sweep_of(model, data, split)
    store, goal = sweep.store, loaded.calibration.validation.get("goal", {})
    if len(store) < max(sizes):
        notice(f"{len(store):,} examples cannot fill a batch of {max(sizes):,}, so its times are for fewer.")
    if len(store) < FEW_EXAMPLES:
        notice(f"with only {len(store)} examples, one answer is over a point of quality. Read the intervals.")
    by_steps = [_Run(loaded, loaded.halting.fixed(steps), sweep.fixed(steps)) for steps in sweep.depths]
    runs, full, source = _named_runs(sweep, by_steps), by_steps[-1], load_source(loaded)
    if trained is not None:
        steps = max(1, round(mean_steps(runs.get("adaptive", runs["fixed"]).outcomes)))
        for name, rival in trained_baselines(model, data, steps, trained).items():
            policy, its_store = rival._loaded.halting.fixed(steps), split_store(rival, data, split)
            runs[name] = _Run(rival._loaded, policy, run_depth(rival._loaded, its_store, policy, BATCH_SIZE, "Scoring"))
    flops = Flops(loaded, store)
    figures = {
        run: {
            **score(loaded.task, run.outcomes, store.targets),
            "interval": interval(loaded.task, run.outcomes, store.targets),
            "difference": paired_interval(loaded.task, run.outcomes, full.outcomes, store.targets),
            "agreement": sweep.agreement(run.outcomes),
            "flops": (flops if run.loaded is loaded else Flops(run.loaded, store)).under(run.policy, run.outcomes),
        }
        for run in dict.fromkeys([*runs.values(), *by_steps])
    }
    of_source = source and source_quality(source, loaded, store, full.outcomes)
    rows, curve = [], []
    for size in sizes:
        wanted = min(_TIMED_BATCHES * size, _TIMED_EXAMPLES) // len(store)
        repeats = rounds or min(max(wanted, _FEWEST_REPEATS), _MOST_REPEATS)
        timed: dict[object, Timed] = {run: (run.loaded, run.policy) for run in runs.values()}
        times, read_seconds = time_runs(
            timed | ({"source": source} if source else {}), store, range(len(store)), size, repeats
        )
        curve.append(_fixed_seconds(by_steps, times, store, size, repeats))
        for name, run in runs.items():
            speed = _speed(times[run], times[full], figures[full]["flops"] / figures[run]["flops"], len(store))
            memory = None if run.loaded.graphs else peak_bytes(run.loaded, run.policy, store, size)
            rows.append({"name": name, "batch_size": size, **figures[run], **speed, "peak_bytes": memory})
        if of_source:
            speed = _speed(times["source"], times[full], 1, len(store))
            unknown = dict.fromkeys(("agreement", "mean_steps", "flops", "efficiency", "peak_bytes"))
            rows.append({"name": "source", "batch_size": size, **of_source, **speed, **unknown})
    return {
        "examples": len(store),
        "metric": loaded.task.metric,
        "max_steps": cap,
        "threshold": loaded.calibration.threshold,
        "fixed_steps": runs["fixed"].policy.max_steps,
        "max_drop": loaded.calibration.validation["max_drop"],
        "device": str(loaded.device),
        "runtime": "onnxruntime" if loaded.graphs else "torch",
        "threads": torch.get_num_threads(),
        "read_seconds": read_seconds,
        "rows": rows,
        "by_steps": [
            {
                "steps": steps,
                **{key: figures[run][key] for key in ("metrics", "interval", "flops")},
                "seconds": {str(size): each[steps] for size, each in zip(sizes, curve, strict=True)},
            }
            for steps, run in zip(sweep.depths, by_steps, strict=True)
        ],
        "verdict": verdict(loaded.task, rows, goal.get("agreement")),
    }


def _named_runs(sweep: Sweep, by_steps: Sequence[_Run]) -> dict[str, _Run]:
    loaded, validation = sweep.loaded, sweep.loaded.calibration.validation
    runs = {"full": by_steps[-1], "fixed": by_steps[sweep.depths.index(validation["fixed_steps"])]}
    if (halting := loaded.halting).threshold is not None or halting.retry:
        runs = {"adaptive": _Run(loaded, halting, sweep.under(halting)), **runs}
    for name, config in () if loaded.graphs else validation.get("rivals", {}).items():
        policy = build_policy(loaded, PolicyConfig.model_validate(config))
        runs[name] = _Run(loaded, policy, sweep.under(policy))
    if halting.threshold is not None and not halting.merged:
        runs["shuffled"] = _Run(loaded, *sweep.shuffled(runs["adaptive"].outcomes))
    rule, threshold = sweep.rival, validation.get("confidence_threshold")
    if rule is not None and threshold is not None:
        runs["confidence"] = _Run(loaded, halting.at(threshold, rule), sweep.at(threshold, rule))
    return runs


def _fixed_seconds(
    by_steps: Sequence[_Run], times: Mapping[object, Times], store: SampleStore, size: int, repeats: int
) -> dict[int, float]:
    """The depths that are no row are only plotted, so they are timed against full depth on a part of the data."""
    full, others = by_steps[-1], [run for run in by_steps if run not in times]
    seconds = {run.policy.max_steps: times[run].seconds for run in by_steps if run in times}
    if others:
        stride = math.ceil(repeats * times[full].seconds * len(by_steps) / _CURVE_SECONDS)
        timed = {run: (run.loaded, run.policy) for run in (*others, full)}
        part, _ = time_runs(timed, store, range(0, len(store), stride), size, min(repeats, _FEWEST_REPEATS))
        seconds |= {
            run.policy.max_steps: times[full].seconds * part[run].seconds / part[full].seconds for run in others
        }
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


def verdict(task: Task, rows: Sequence[Mapping[str, Any]], agreement: float | None = None) -> str:
    """What to ship at each batch size. Quality is the task's metric, unless an `agreement` was promised."""
    sizes = dict.fromkeys(row["batch_size"] for row in rows)
    named = {size: {row["name"]: row for row in rows if row["batch_size"] == size} for size in sizes}
    sentences = [f"At batch {size}, {_advice(task, each, agreement)}." for size, each in named.items()]
    gain = next(iter(named.values()))["fixed"].get("difference")
    if gain and (gain["low"] > 0 if task.higher_is_better else gain["high"] < 0):
        sentences.append("Full depth is clearly worse than fewer steps, so it is a weak reference. Train for longer.")
    return " ".join(sentences)


def _advice(task: Task, rows: Mapping[str, Mapping[str, Any]], agreement: float | None) -> str:
    full, fixed, adaptive = rows["full"], rows["fixed"], rows.get("adaptive")
    flag = f"--steps {fixed['mean_steps']:.0f}"

    def holds(row: Mapping[str, Any]) -> bool:
        if agreement is not None:
            return bool(row["agreement"] >= agreement - _TOLERATED_DROP)
        return drop(task, row["metrics"], full["metrics"]) <= _TOLERATED_DROP

    def compared(row: Mapping[str, Any], other: Mapping[str, Any], name: str) -> str:
        ours, theirs = row["metrics"][task.metric], other["metrics"][task.metric]
        speed = other["seconds"] / row["seconds"]
        return f"runs at {speed:.2f}x the speed of {name}, with {task.metric} {ours:.4f} against {theirs:.4f}"

    def outruns(row: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        """What executes no less can only have seemed faster."""
        is_faster = other["seconds"] >= _CLEAR_SPEEDUP * row["seconds"] and row["flops"] < other["flops"]
        return holds(row) and bool(is_faster)

    best, name = (fixed, f"the best fixed depth ({flag})") if holds(fixed) else (full, "full depth")
    choice = f"the fixed depth ({flag})" if holds(fixed) else f"full depth (--steps {full['mean_steps']:.0f})"
    if adaptive is None:
        advice = f"ship {choice}: this model does not halt, and {flag} {compared(fixed, full, 'full depth')}"
    elif outruns(adaptive, best):
        advice, best = f"ship the adaptive model: it {compared(adaptive, best, name)}", adaptive
    else:
        advice = f"ship {choice}: halting {compared(adaptive, best, 'that depth')}"
    if others := [rows[name] for name in _OTHERS if name in rows and outruns(rows[name], best)]:
        fastest = min(others, key=lambda row: row["seconds"])
        advice += f". Better still, {_OTHERS[fastest['name']]} {compared(fastest, best, 'that choice')}"
    if "source" in rows:
        advice += f". That choice runs at {rows['source']['seconds'] / best['seconds']:.2f}x the speed of its source"
    return advice
