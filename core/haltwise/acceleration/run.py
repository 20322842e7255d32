"""One run: convert a model, fit its exits, search its policies, and save the fastest that keeps the promise."""

import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from haltwise.acceleration.fitting import cache_states, fit_drift, fit_exits, fit_gate
from haltwise.acceleration.inputs import Inputs, TooFew, evenly
from haltwise.acceleration.salience import fit_salience
from haltwise.benchmark.baselines import load_source
from haltwise.config.layers import ALONE
from haltwise.config.schema import Component, Trainer
from haltwise.data.cache import SampleCache
from haltwise.data.discovery import DataSource
from haltwise.data.problems import first_cause, reporting
from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.data.splits import Record
from haltwise.data.store import SampleStore, read_input, windows_of
from haltwise.errors import HaltwiseError, diverted_notices, notice
from haltwise.evaluation.fastest import choose_fastest
from haltwise.evaluation.promise import Promise
from haltwise.evaluation.scoring import FEW_EXAMPLES
from haltwise.evaluation.search import Search
from haltwise.evaluation.selection import examples_needed
from haltwise.inference.assembly import assemble
from haltwise.inference.datasets import data_examples, unlabelled_examples
from haltwise.inference.folder import DESCRIPTION, check_destination, read_record, write_folder
from haltwise.inference.loaded import LoadedModel, choose_device
from haltwise.inference.predictor import BATCH_SIZE, Model, open_model
from haltwise.inference.running import infer
from haltwise.interfaces.options import parse_options
from haltwise.interfaces.samples import Batch, Sample
from haltwise.outputs import claiming
from haltwise.pretrained.conversion import check_not_original, converted
from haltwise.progress import say
from haltwise.registry.registry import Plugins, Registry

_MAX_DROP = 0.01
_EXIT_RATIO, _NARROWEST_EXIT = 0.125, 32
_TOKENS_A_BATCH = 800  # Few enough to differentiate in a few hundred MB.
_SALIENCE_TOKENS = 20_000
# The shares of the time limit that a pass over all inputs, and each later part, may take.
_PASS, _TIMING, _CERTIFYING, _SPARE = 0.15, 0.15, 0.15, 0.06
_EXITS, _DRIFT, _GATE, _SALIENCE = 0.1, 0.05, 0.02, 0.06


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
    overwrite: bool = False,
    stream: str | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Save the fastest way to run a model on inputs like `data`, and return what `accelerate --json` prints.

    `model` is a name on the Hub, a folder of transformers or timm, or one of ours. With labels it keeps the task's
    metric within `max_drop`, and without them it keeps an `agreement` with the model's own answers.
    """
    started, limit, folder = time.monotonic(), _seconds(max_time), Path(out).expanduser()
    _check_goal(max_drop, agreement, confidence, batch_size)
    check_destination(folder, overwrite=overwrite)
    with borrowed_generators():
        reseed("accelerate")
        loaded, record = _opened(model, folder, stream, device, plugins)
        fits = not loaded.calibration.has_gate and loaded.task._is_one_pass and loaded.config.core.max_steps > 1
        loaded = _with_fresh_exits(loaded) if fits else loaded
        promise, inputs, store = _read(loaded, data, record, max_drop, agreement, confidence, fits=fits)
        dealt = inputs.deal(int(_PASS * limit / _seconds_an_input(loaded, store)))
        if len(dealt.held) < FEW_EXAMPLES:
            notice(f"the choice rests on only {len(dealt.held)} inputs, so its promise may not hold on others.")
        if fits:
            say(f"Fitting exits on {len(dealt.fitted):,} inputs")
            loaded = _fitted(loaded, [next(iter(windows_of(store[index]))) for index in dealt.fitted], limit)
        say(f"Trying policies on {len(dealt.held):,} other inputs")
        reserved = _TIMING + _SPARE + _CERTIFYING * (confidence is not None)
        search = Search(loaded, store.part(dealt.held), promise, started + limit * (1 - reserved))
        search.run()
        guarantee = None if confidence is None else (store.part(dealt.certifying), confidence)
        loaded = choose_fastest(search, batch_size, _TIMING * limit, load_source(loaded), guarantee)
    added = {"train": dealt.fitted, "validation": [*dealt.held, *dealt.certifying]}
    record = {**record, **{name: [*record[name], *(inputs.keys[n] for n in added[name])] for name in added}}
    with claiming(folder):
        write_folder(folder, {ALONE: loaded}, {ALONE: record})
    return {"out": os.fspath(out), **loaded.calibration.report, "seconds": time.monotonic() - started}


def _seconds(max_time: object) -> float:
    try:
        return parse_options(Trainer, {"max_time": max_time}).max_time or _seconds(0)
    except HaltwiseError as error:
        raise HaltwiseError(f"--max-time is {max_time!r}; write a time above 0, as 90s, 10m or 2h.") from error


def _check_goal(max_drop: float | None, agreement: float | None, confidence: float | None, batch_size: int) -> None:
    if max_drop is not None and agreement is not None:
        raise HaltwiseError("give either --max-drop, for labelled data, or --agreement, not both.")
    if max_drop is not None and not 0 <= max_drop < 1:
        raise HaltwiseError(f"--max-drop is {max_drop:g}; it must be a fraction, such as 0.01 for a point.")
    if agreement is not None and not 0 < agreement <= 1:
        raise HaltwiseError(f"--agreement is {agreement:g}; it must be a fraction, such as 0.98.")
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
        if opened._loaded.driver is not None:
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


def _read(
    loaded: LoadedModel,
    data: DataSource,
    record: Record,
    max_drop: float | None,
    agreement: float | None,
    confidence: float | None,
    *,
    fits: bool,
) -> tuple[Promise, Inputs, SampleStore]:
    """With labels, if they are there and sound, and no agreement is asked for."""
    model, has_labels = Model({ALONE: loaded}, Path()), False

    def read(promise: Promise) -> tuple[Promise, Inputs, SampleStore]:
        nonlocal has_labels
        is_labelled = promise.measure == "drop"
        with reporting():
            examples = (data_examples if is_labelled else unlabelled_examples)(model, data, skips_test=True)
            has_labels |= is_labelled
            certifying = 0 if confidence is None else examples_needed(promise.tolerance, confidence)
            inputs = Inputs(examples, record, fits=fits, held=promise.examples_needed, certifying=certifying)
            cache, given = SampleCache.of(loaded.config.data), (inputs.examples, loaded.modality, loaded.task)
            return promise, inputs, SampleStore(*given, cache, channels=loaded.channels, is_labelled=is_labelled)

    agreeing = Promise("agreement", round(1 - (agreement or loaded.task.default_agreement), 9))
    if agreement is not None or confidence is not None:
        return read(agreeing if max_drop is None else Promise("risk", max_drop))
    try:
        return read(Promise("drop", _MAX_DROP if max_drop is None else max_drop))
    except TooFew:
        raise
    except HaltwiseError as error:
        found = read(agreeing)
        if max_drop is not None:
            way_out = "--max-drop needs sound labels; without them, give --agreement."
            raise HaltwiseError(f"{way_out} {first_cause(error)}") from error
        if has_labels:
            notice(f"going on without the labels, to agree with the model's own answers. {first_cause(error)}")
        return found


@torch.no_grad()
def _with_fresh_exits(loaded: LoadedModel) -> LoadedModel:
    """The same answers at full depth, from a model that has all that is to be fitted, and segments worth halting."""
    config, network, is_pooled = loaded.config, loaded.network, loaded.network.head.is_pooled
    ratio = min(max(_EXIT_RATIO, _NARROWEST_EXIT / config.core.dim), 1)
    drifts = not is_pooled and config.core.block_count > 1  # Under one block, a halted token keeps its keys.
    changes = {
        "core": replace(config.core, exits="auto", exit_ratio=ratio, salience=is_pooled, drift=drifts, pinned=True),
        "halting": config.halting.model_copy(update={"gates": "input" if is_pooled else "segment"}),
        "stop_rule": Component(name="gate"),
    }
    if is_pooled and not config.parts:
        with diverted_notices():
            toys = [read_input(loaded.modality, loaded.task, each) for each in loaded.modality.toy_sources()[:1]]
        for sample in (each for each in toys if isinstance(each, Sample)):
            finest = loaded.modality.finest_segments(network.encoder(Batch.of([sample]).to(loaded.device)).stride)
            changes["modality"] = Component(**config.modality.model_dump() | finest)
    fresh = assemble(config.model_copy(update=changes), loaded.registry, loaded.states)
    kept = {
        name: each
        for name, each in network.state_dict().items()
        if not name.startswith(("core.exits.", "core.drift.", "gate."))
    }
    fresh.network.to(loaded.device).eval().load_state_dict(kept, strict=False)
    return replace(fresh, channels=loaded.channels, source=loaded.source, calibration=loaded.calibration)


def _seconds_an_input(loaded: LoadedModel, store: SampleStore) -> float:
    """At full depth. It is timed on more and more, until the time says something."""
    count, seconds, policy = 1, 0.0, loaded.halting.fixed(loaded.config.core.max_steps)
    infer(loaded, [store[0]], policy, 1)
    while seconds < 1 and count < BATCH_SIZE:
        count *= 2
        some, started = [store[n] for n in evenly(range(len(store)), count)], time.monotonic()
        infer(loaded, some, policy, BATCH_SIZE)
        seconds = time.monotonic() - started
    return seconds / count


def _fitted(loaded: LoadedModel, samples: Sequence[Sample], limit: float) -> LoadedModel:
    network = loaded.network
    with torch.no_grad():
        tokens = int((~network.encoder(Batch.of(some := evenly(samples, 8)).to(loaded.device)).is_padding).sum())
    size = max(1, min(_TOKENS_A_BATCH * len(some) // tokens, len(samples) // 10))
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    random.Random(0).shuffle(batches)
    if network.core.salience is not None and any(len(each.segments.places) > 1 for each in samples):
        network.requires_grad_(False)  # Or every layer's input would be kept for the backward pass.
        fit_salience(loaded, batches[: 1 + _SALIENCE_TOKENS * len(some) // (size * tokens)], _SALIENCE * limit)
        network.requires_grad_(True)
    trajectories = cache_states(loaded, batches)
    fit_exits(network, trajectories, _EXITS * limit)
    fit_drift(network, trajectories, _DRIFT * limit)
    fit_gate(network, trajectories, _GATE * limit)
    return replace(loaded, calibration=replace(loaded.calibration, has_gate=True))
