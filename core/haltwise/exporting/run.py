"""Writes a model folder that runs in ONNX Runtime."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haltwise.acceleration.inputs import TooFew
from haltwise.config.layers import ALONE
from haltwise.data.discovery import DataSource
from haltwise.data.problems import reporting
from haltwise.data.store import SampleStore
from haltwise.evaluation.promise import check_tolerance
from haltwise.evaluation.sweep import Sweep
from haltwise.exporting.parity import check_parity, stress_samples, toy_samples
from haltwise.inference.datasets import unlabelled_examples
from haltwise.inference.folder import SPLITS, check_destination, plugins_needed, read_record, write_folder
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, open_model
from haltwise.interfaces.modality import NumpyModality
from haltwise.interfaces.samples import Sample
from haltwise.outputs import claiming
from haltwise.registry.registry import Plugins
from haltwise_runtime.errors import HaltwiseError, diverted_notices, import_extra, notice
from haltwise_runtime.export import numpy_parts
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.predicting import BATCH_SIZE

if TYPE_CHECKING:
    from haltwise.exporting.building import Built, Traced

_CHECKED_EXAMPLES = 16
_LARGEST_GRAPH = 2**31 - 2**24  # Bytes. Protocol buffers end at 2 GiB.


def export(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: DataSource | None = None,
    int8: bool = False,
    max_drop: float | None = None,
    agreement: float | None = None,
    stream: str | None = None,
    overwrite: bool = False,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Save a model as ONNX graphs, in a folder that `load` opens, and return what `export --json` prints.

    The graphs are first held against the model, on made-up inputs and on some of `data`, and refused if they differ.
    With `int8` and `data`, halting and int8 together keep to `max_drop` or `agreement`: by default, the model's own.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    from haltwise.exporting.tolerance import read_goal, unmeasured, within_tolerance

    check_tolerance(max_drop, agreement)
    if (max_drop, agreement) != (None, None) and not (int8 and data is not None):
        raise HaltwiseError("--max-drop and --agreement go with --int8 and --data.")
    model = open_model(model, stream, None if isinstance(model, Model) else "cpu", plugins)
    loaded, folder = replace(model._loaded, autocast=None), Path(out).expanduser()
    if loaded.graphs is not None:
        raise HaltwiseError(f"{model._folder} is already an export.")
    if folder.exists() and folder.resolve() == model._folder.resolve():
        raise HaltwiseError(f"{folder} holds the model, whose weights would be overwritten. Choose another --out.")
    check_destination(folder, overwrite=overwrite)
    if loaded.device.type != "cpu":
        loaded = replace(loaded, network=deepcopy(loaded.network).cpu())
    has_record = (model._folder / SPLITS).exists()
    record = read_record(model._folder, model._stream) if has_record else {"train": [], "validation": []}
    with _refusing():
        _check_exportable(loaded)
    try:
        goal = read_goal(loaded, data, record, max_drop, agreement) if int8 and data is not None else None
    except TooFew as error:
        raise HaltwiseError(f"{error} Or leave out --data, and check the export with `haltwise eval`.") from error
    with diverted_notices() if goal else nullcontext():  # Or they would be given twice.
        own = [] if data is None else _samples(model, data)
    with _refusing():
        traced, built, samples = _traced(loaded, own)
        assert built.loaded.graphs is not None
        report = check_parity(loaded, built.loaded.graphs, samples)
    if goal is not None:
        sweep = Sweep(loaded, goal.stores.held, BATCH_SIZE)
        built, report["int8"] = within_tolerance(traced, built, sweep, goal.promise)
        record = {**record, "validation": list(dict.fromkeys([*record["validation"], *goal.keys.held]))}
    elif int8:
        built, report["int8"] = unmeasured(traced, samples)
    if obstacle := _runtime_obstacle(loaded):
        notice(f"this export runs only under haltwise: {obstacle}")
    with claiming(folder):
        write_folder(folder, {ALONE: built.loaded}, {ALONE: record}, built.files)
    sizes = {"graphs": list(built.files), "bytes": sum(map(len, built.files.values()))}
    return {
        "out": os.fspath(out),
        **sizes,
        "precision": "int8" if int8 else "float32",
        "runtime": not obstacle,
        **report,
    }


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except HaltwiseError as error:
        raise HaltwiseError(f"this model cannot be exported: {error}") from error


def _runtime_obstacle(loaded: LoadedModel) -> str | None:
    kind = type(loaded.modality)
    if (kind.read, kind.read_windows) != (NumpyModality.read, NumpyModality.read_windows):
        return f"its modality {loaded.config.modality.name!r} does not read through a NumPy preprocessor."
    try:
        numpy_parts(plugins_needed(loaded))
    except HaltwiseError as error:
        return str(error)
    return None


def _check_exportable(loaded: LoadedModel) -> None:
    if not (loaded.task._is_one_pass or loaded.network.head._is_decoder):
        raise HaltwiseError("it writes its answers token by token.")
    if loaded.config.parts:
        raise HaltwiseError("its inputs are fused from several parts.")
    if loaded.config.core.fillers or loaded.config.core.bits:
        raise HaltwiseError("it has core.fillers or core.bits, which are for the lab.")


def _samples(model: Model, data: DataSource) -> list[Sample]:
    loaded = model._loaded
    with reporting():
        examples = unlabelled_examples(model, data)
        some = examples[:: -(-len(examples) // _CHECKED_EXAMPLES)]
        store = SampleStore(some, loaded.modality, loaded.task, channels=loaded.channels, is_labelled=False)
    return [next(iter(windows_of(store[index]))) for index in range(len(store))]


def _traced(loaded: LoadedModel, own: list[Sample]) -> tuple["Traced", "Built", list[Sample]]:
    """Also its graphs in float32, and inputs that they were not traced with."""
    from haltwise.exporting.building import Traced

    network, toys = loaded.network, toy_samples(loaded)
    if max(sum(each.nbytes for each in network.part(name)) for name in ("encoder", "core", "head")) > _LARGEST_GRAPH:
        raise HaltwiseError("an ONNX graph holds at most 2 GB of weights.")
    if len(samples := sorted([*toys, *own], key=lambda each: each.values.numel())) < 2:
        raise HaltwiseError("its modality offers no toy inputs that it can read. Give some of your own, with --data.")
    is_fixed = len(toys) > 1 and len({each.values.shape for each in samples}) == 1
    built = (traced := Traced(loaded, samples.pop(), is_fixed=is_fixed)).in_float32()
    return traced, built, [*samples, *stress_samples(loaded, samples, is_fixed=is_fixed)]
