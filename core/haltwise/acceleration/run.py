"""One run: convert a model, fit its exits, search its policies, and save the fastest that keeps the promise."""

import math
import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from haltwise.acceleration.fitting import cache_states, fit_drift, fit_exits, fit_gate
from haltwise.acceleration.inputs import evenly
from haltwise.acceleration.matching import fit_matchers
from haltwise.acceleration.reading import read_inputs, with_promise
from haltwise.acceleration.salience import fit_salience
from haltwise.benchmark.baselines import load_source
from haltwise.config.layers import ALONE
from haltwise.config.schema import Trainer
from haltwise.data.discovery import DataSource, existing
from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.data.splits import Record
from haltwise.data.store import SampleStore
from haltwise.evaluation.fastest import choose_fastest
from haltwise.evaluation.promise import check_tolerance
from haltwise.evaluation.scoring import FEW_EXAMPLES
from haltwise.evaluation.search import Search
from haltwise.evaluation.sweep import Sweep
from haltwise.evaluation.tracing import Run, stored_trace
from haltwise.inference.assembly import adjust, assemble
from haltwise.inference.folder import TRACE, check_destination, read_record, write_folder
from haltwise.inference.loaded import LoadedModel, choose_device
from haltwise.inference.predictor import Model, open_model
from haltwise.interfaces.samples import Batch, Sample
from haltwise.outputs import claiming, write_outputs
from haltwise.pretrained.conversion import check_not_original, converted
from haltwise.progress import say
from haltwise.registry.registry import Plugins, Registry
from haltwise_runtime.description import DESCRIPTION
from haltwise_runtime.errors import HaltwiseError, diverted_notices, notice, optional
from haltwise_runtime.options import Component, parse_options
from haltwise_runtime.pipeline import read_input, windows_of
from haltwise_runtime.policy import Outcome
from haltwise_runtime.predicting import BATCH_SIZE

_EXIT_RATIO, _NARROWEST_EXIT = 0.125, 32
_TOKENS_A_BATCH = 800  # Few enough to differentiate in a few hundred MB.
_SALIENCE_TOKENS = 20_000
_AMPLE_SECONDS = 600  # Beyond this, more time buys more tries as well as more inputs.
# The shares of the time limit that a pass over all inputs, and each later part, may take.
_OPENING, _PASS, _TIMING, _CERTIFYING, _SPARE = 0.1, 0.15, 0.15, 0.15, 0.06
_EXITS, _DRIFT, _GATE, _SALIENCE, _MATCHING = 0.1, 0.05, 0.02, 0.06, 0.08


def accelerate(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    max_drop: float | None = None,
    agreement: float | None = None,
    confidence: float | None = None,
    max_time: str | float | timedelta = "10m",
    batch_size: int = BATCH_SIZE,
    top_k: int | None = None,
    overwrite: bool = False,
    stream: str | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Save the fastest way to run a model on inputs like `data`, and return what `accelerate --json` prints.

    `model` is a name on the Hub, a folder of transformers or timm, or one of ours. With labels it keeps the task's
    metric within `max_drop`, and without them it keeps an `agreement` with the model's own answers.
    A reranker keeps those for its `top_k` passages.
    """
    started, limit, folder = time.monotonic(), _seconds(max_time), Path(out).expanduser()
    _check_goal(max_drop, agreement, confidence, batch_size)
    check_destination(folder, overwrite=overwrite)
    if isinstance(data, str | os.PathLike):
        existing(data)  # Before a download.
    with borrowed_generators():
        reseed("accelerate")
        loaded, record = _opened(model, folder, stream, device, plugins)
        loaded = loaded if top_k is None else _with_top_k(loaded, top_k)
        deadline = limit + max(started, time.monotonic() - _OPENING * limit)  # A download is not held against it.
        fits = _needs_fitting(loaded)
        loaded = _with_fresh_exits(loaded) if fits else loaded
        a_pass = _PASS * min(limit, math.sqrt(_AMPLE_SECONDS * limit))
        read = partial(read_inputs, loaded, data, record, confidence, a_pass, fits=fits)
        promise, keys, stores = with_promise(loaded, read, max_drop, agreement, confidence)
        if fits:
            say(f"Fitting exits on up to {len(stores.fitted):,} inputs")
            loaded = _fitted(loaded, stores.fitted, limit)
        say(f"Trying policies on {len(stores.held):,} held-out inputs")
        reserved = _TIMING + _SPARE + _CERTIFYING * (confidence is not None)
        search = Search(loaded, stores.held, promise, deadline - reserved * limit)
        search.run()
        guarantee = None if confidence is None else (stores.certifying, confidence)
        loaded, outcomes = choose_fastest(search, batch_size, _TIMING * limit, load_source(loaded), guarantee)
    if len(stores.held) < FEW_EXAMPLES:
        notice(f"the choice rests on only {len(stores.held)} inputs, so its promise may not hold on others.")
    report = loaded.calibration.report
    loaded = replace(loaded, calibration=replace(loaded.calibration, report={**report, "is_traced": True}))
    added = {"train": keys.fitted, "validation": [*keys.held, *keys.certifying]}
    record = {**record, **{name: [*record[name], *added[name]] for name in added}}
    with claiming(folder):
        write_folder(folder, {ALONE: loaded}, {ALONE: record})
        _write_trace(folder, loaded, search.sweep, outcomes)
    if time.monotonic() > deadline + _SPARE * limit:
        notice("this ran past --max-time, which is too short for the fewest inputs that a choice needs.")
    return {"out": os.fspath(out), **report, "seconds": time.monotonic() - started}


def _seconds(max_time: object) -> float:
    with suppress(HaltwiseError):
        if seconds := parse_options(Trainer, {"max_time": max_time}).max_time:
            return seconds
    raise HaltwiseError(f"--max-time is {max_time!r}; write a time above 0, as 90s, 10m or 2h.")


def _check_goal(max_drop: float | None, agreement: float | None, confidence: float | None, batch_size: int) -> None:
    check_tolerance(max_drop, agreement)
    if confidence is not None and not 0 < confidence < 1:
        raise HaltwiseError(f"--confidence is {confidence:g}; it must lie between 0 and 1, such as 0.95.")
    if confidence is not None and (max_drop == 0 or agreement == 1):
        raise HaltwiseError("--confidence goes with a --max-drop above 0, or an --agreement below 1.")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise HaltwiseError(f"the batch size is {batch_size!r}; it must be a whole number of at least 1.")


def _opened(
    model: Model | str | os.PathLike[str], folder: Path, stream: str | None, device: str | None, plugins: Plugins
) -> tuple[LoadedModel, Record]:
    if isinstance(model, Model) or (Path(model).expanduser() / DESCRIPTION).is_file():
        opened = open_model(model, stream, device, plugins)
        if opened._loaded.graphs is not None:
            raise HaltwiseError(
                f"{opened._folder} is an export. Accelerate the model that it came from, and export that."
            )
        return opened._loaded, read_record(opened._folder, opened._stream)
    check_not_original(model, folder)
    place = choose_device(device)
    say(f"Converting {model}")
    loaded = converted(os.fspath(model), Registry(plugins))
    loaded.network.to(place)
    return loaded, {"train": [], "validation": []}


def _with_top_k(loaded: LoadedModel, top_k: int) -> LoadedModel:
    if not loaded.task._ranks:
        raise HaltwiseError(f"--top-k is for a reranker, and this model's task is {loaded.config.task.name}.")
    asked = loaded.asking(top_k=top_k)
    assert isinstance(asked, LoadedModel)
    return replace(asked, config=adjust(loaded.config, loaded.registry, {"task": {"top_k": top_k}}))


def _write_trace(folder: Path, loaded: LoadedModel, sweep: Sweep, outcomes: Sequence[Outcome]) -> None:
    (folder / TRACE).unlink(missing_ok=True)
    with optional("the trace of the held-out inputs"):
        if not sweep.store.is_labelled:
            sweep.stand_in_for_labels()
        files = stored_trace({ALONE: Run(loaded, sweep.store, loaded.policy, outcomes)}, BATCH_SIZE, False)
        write_outputs({folder / name: content for name, content in files.items()})


def _needs_fitting(loaded: LoadedModel) -> bool:
    """What training has taught a gate or the exits is kept."""
    exits = loaded.network.core.exits
    is_taught = loaded.calibration.has_gate or (len(exits.steps) > 0 and not exits.are_untrained)
    return not is_taught and loaded.task._is_one_pass and loaded.config.core.max_steps > 1


@torch.no_grad()
def _with_fresh_exits(loaded: LoadedModel) -> LoadedModel:
    """The same answers at full depth, from a model that has all that is to be fitted, and segments worth halting."""
    config, network, is_pooled = loaded.config, loaded.network, loaded.network.head.is_pooled
    ratio = min(max(_EXIT_RATIO, _NARROWEST_EXIT / config.core.dim), 1)
    matches = loaded.task.needs_pairs
    drifts = not (is_pooled or matches) and config.core.block_count > 1  # Under one block, halted keys stay.
    fitted: Any = {"salience": is_pooled and not matches, "drift": drifts, "matching": matches}
    rule = "outranked" if loaded.task._ranks else "elsewhere" if matches else "gate"
    changes = {
        "core": replace(config.core, exits="auto", exit_ratio=ratio, pinned=True, **fitted),
        "halting": config.halting.model_copy(update={"gates": "input" if is_pooled else "segment"}),
        "stop_rule": Component(name=rule),
    }
    if is_pooled and not (config.parts or matches):
        with diverted_notices():
            toys = [read_input(loaded.modality, loaded.task, each) for each in loaded.modality.toy_sources()[:1]]
        for sample in (each for each in toys if isinstance(each, Sample)):
            finest = loaded.modality.finest_segments(network.encoder(Batch.of([sample]).to(loaded.device)).stride)
            changes["modality"] = Component(**config.modality.model_dump() | finest)
    fresh = assemble(config.model_copy(update=changes), loaded.registry, loaded.states)
    kept = {
        name: each
        for name, each in network.state_dict().items()
        if not name.startswith(("core.exits.", "core.drift.", "core.matcher.", "gate."))
    }
    fresh.network.to(loaded.device).eval().load_state_dict(kept, strict=False)
    return replace(fresh, channels=loaded.channels, source=loaded.source, calibration=loaded.calibration)


def _fitted(loaded: LoadedModel, store: SampleStore, limit: float) -> LoadedModel:
    network, most = loaded.network, None if loaded.task._ranks else 1
    found = [(index, each) for index in range(len(store)) for each in islice(windows_of(store[index]), most)]
    samples = [sample for _, sample in found]
    with torch.no_grad():
        tokens = int((~network.encoder(Batch.of(some := evenly(samples, 8)).to(loaded.device)).is_padding).sum())
    size = max(1, min(_TOKENS_A_BATCH * len(some) // tokens, len(samples) // 10))
    starts = list(range(0, len(samples), size))
    if not loaded.task._ranks:  # If the cache fills, it should hold whole lists of rivals.
        random.Random(0).shuffle(starts)
    batches = [samples[start : start + size] for start in starts]
    if network.core.salience is not None and any(len(each.segments.places) > 1 for each in samples):
        network.requires_grad_(False)  # Or every layer's input would be kept for the backward pass.
        fit_salience(loaded, batches[: 1 + _SALIENCE_TOKENS * len(some) // (size * tokens)], _SALIENCE * limit)
        network.requires_grad_(True)
    trajectories = cache_states(loaded, batches)
    fit_exits(loaded, trajectories, _EXITS * limit)
    fit_drift(network, trajectories, _DRIFT * limit)
    if network.core.matcher:
        inputs = [[index for index, _ in found[start : start + size]] for start in starts]
        fit_matchers(network, trajectories, inputs, _MATCHING * limit)
    if has_gate := network.stop_rule.needs_gate:
        fit_gate(network, trajectories, _GATE * limit)
    return replace(loaded, calibration=replace(loaded.calibration, has_gate=has_gate))
