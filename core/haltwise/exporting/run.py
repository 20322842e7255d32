"""Writes a model folder that runs in ONNX Runtime."""

import os
import zlib
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from haltwise.config.layers import ALONE
from haltwise.data.discovery import DataSource
from haltwise.data.problems import reporting
from haltwise.data.store import SampleStore, windows_of
from haltwise.engine.driver import Driver
from haltwise.engine.sessions import Manifest, Sessions
from haltwise.errors import HaltwiseError, import_extra
from haltwise.exporting.parity import check_parity, stress_samples, toy_samples
from haltwise.exporting.stages import stages_of
from haltwise.inference.datasets import unlabelled_examples
from haltwise.inference.folder import SPLITS, check_destination, read_record, write_folder
from haltwise.inference.loaded import LoadedModel, PolicyConfig
from haltwise.inference.predictor import Model, open_model
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, Sample
from haltwise.outputs import claiming
from haltwise.registry.registry import Plugins

_CHECKED_EXAMPLES = 16
_LIGHT_SHARE = 0.1
_LARGEST_GRAPH = 2**31 - 2**24  # Bytes. Protocol buffers end at 2 GiB.


def export(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: DataSource | None = None,
    stream: str | None = None,
    overwrite: bool = False,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Save a model as ONNX graphs, in a folder that `load` opens, and return what `export --json` prints.

    The graphs are first held against the model, on made-up inputs and on some of `data`, and refused if they differ.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    model = open_model(model, stream, None if isinstance(model, Model) else "cpu", plugins)
    loaded, folder = replace(model._loaded, autocast=None), Path(out).expanduser()
    if loaded.driver is not None:
        raise HaltwiseError(f"{model._folder} is already an export.")
    if folder.exists() and folder.resolve() == model._folder.resolve():
        raise HaltwiseError(f"{folder} holds the model, whose weights would be overwritten. Choose another --out.")
    check_destination(folder, overwrite=overwrite)
    if loaded.calibration.steps and not _halts_plainly(loaded):  # The halting behind its fixed depth is left out.
        plain = replace(loaded.calibration, threshold=None, policy=PolicyConfig())
        loaded = replace(loaded, calibration=plain)
    if loaded.device.type != "cpu":
        loaded = replace(loaded, network=deepcopy(loaded.network).cpu())
    has_record = (model._folder / SPLITS).exists()
    record = read_record(model._folder, model._stream) if has_record else {"train": [], "validation": []}
    own = [] if data is None else _samples(model, data)
    try:
        graphs, driver, parity = _checked_graphs(loaded, own)
    except HaltwiseError as error:
        raise HaltwiseError(f"this model cannot be exported: {error}") from error
    files = {f"{name}.onnx": content for name, content in graphs.items()}
    with claiming(folder):
        write_folder(folder, {ALONE: replace(loaded, driver=driver)}, {ALONE: record}, files)
    return {"out": os.fspath(out), "graphs": list(files), "bytes": sum(map(len, files.values())), **parity}


def _halts_plainly(loaded: LoadedModel) -> bool:
    policy, is_pooled = loaded.halting, loaded.network.head.is_pooled
    if policy.store == "merge" or policy.retry or policy.scale < 1:
        return False
    has_window = policy.window and not (is_pooled and policy.window == "input")
    return policy.threshold is None or not (has_window or loaded.config.core.drift)


def _check_exportable(loaded: LoadedModel) -> None:
    if not loaded.task._is_one_pass:
        raise HaltwiseError("it writes its answers token by token.")
    if not _halts_plainly(loaded) or loaded.policy.scale < 1:
        raise HaltwiseError(
            "it runs with a window, drift, merging, a second pass or a lower resolution. "
            "`haltwise calibrate --steps K` saves a fixed depth, which can be."
        )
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


def _checked_graphs(loaded: LoadedModel, own: list[Sample]) -> tuple[dict[str, bytes], Driver, dict[str, Any]]:
    from haltwise.exporting.graphs import encoder_graph, model_graphs

    _check_exportable(loaded)
    network, toys = loaded.network, toy_samples(loaded)
    if max(sum(each.nbytes for each in network.part(name)) for name in ("encoder", "core")) > _LARGEST_GRAPH:
        raise HaltwiseError("an ONNX graph holds at most 2 GB of weights.")
    if len(samples := sorted([*toys, *own], key=lambda each: each.values.numel())) < 2:
        raise HaltwiseError("its modality offers no toy inputs that it can read. Give some of your own, with --data.")
    is_fixed = len(toys) > 1 and len({each.values.shape for each in samples}) == 1
    example = samples.pop()
    with torch.no_grad():
        tokens = network.encoder(Batch.of([example]))
        channels = network.core.block.project(tokens.values[0], None)[1].shape[1] + bool(loaded.config.core.bias_reach)
    stages, routes = stages_of(network, tokens.stride, is_gated=loaded.calibration.threshold is not None)
    fixed = {"dim": network.core.options.dim, "axis": tokens.positions.shape[2], "channel": channels}
    graphs = model_graphs(encoder_graph(network.encoder, example, is_fixed=is_fixed), stages, fixed)
    sums = {name: zlib.crc32(content) for name, content in graphs.items()}
    manifest = Manifest(
        crc32=sums,
        routes=routes,
        stride=tokens.stride,
        axes=fixed["axis"],
        offered=fixed["channel"],
        is_step_heavy=_share_beside_step(network, example) < _LIGHT_SHARE,
    )
    try:
        driver = Driver(Sessions(graphs, manifest, network), network.core)
    except Exception as error:
        raise HaltwiseError(f"ONNX Runtime cannot load its graphs: {str(error)[:300]}") from error
    return graphs, driver, check_parity(loaded, driver, [*samples, *stress_samples(loaded, samples, is_fixed=is_fixed)])


@torch.no_grad()
def _share_beside_step(network: Network, example: Sample) -> float:
    """The arithmetic of the encoder, an exit and the head, over a step's."""
    with FlopCounterMode(display=False) as counter:
        state = network.core.start(network.encoder(Batch.of([example])))
        before, state = counter.get_total_flops(), network.core.step(state)
        step = counter.get_total_flops() - before
        network.head(network.core.finish(state))
    return float(counter.get_total_flops() - step) / max(step, 1)
