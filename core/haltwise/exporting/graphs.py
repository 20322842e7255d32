"""Traces the encoder and the stages into ONNX."""

import inspect
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, final

import onnx
import onnxscript.optimizer
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.export import Dim

from haltwise.exporting.stages import GateStage, Stage, StepStage
from haltwise.interfaces.modality import Encoder
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.decoder import Decoder
from haltwise.progress import tracked
from haltwise_runtime.engine.manifest import Manifest
from haltwise_runtime.engine.stack import STORE
from haltwise_runtime.errors import HaltwiseError, users_line

_OPSET = 23  # The first with attention and rotary positions as operators.
_POOLING = {"reads", "grid", "grid_weights"}  # A head with no other input sees only the pooled read-out.
# Torch takes a size of 0 or 1 for a constant, and two equal sizes for one.
_SIZES = {"input": 3, "running": 5, "row": 7, "token": 11, "halted": 4, "key": 13, "query": 6, "width": 9}
_SIZES |= {"member": 2, "segment": 8, "stale": 10, "placed": 7, "neighbour": 12}


@final
class _Encoding(nn.Module):
    """The encoder, for inputs of one shape."""

    def __init__(self, encoder: Encoder, example: Batch) -> None:
        super().__init__()
        self.encoder, self._example = encoder, example

    def forward(self, values: Tensor, segment_ids: Tensor) -> dict[str, Tensor]:
        segments = tuple(replace(each, ids=segment_ids[0]) for each in self._example.segments)
        tokens = self.encoder(replace(self._example, values=values, segment_ids=segment_ids, segments=segments))
        found = {"states": tokens.values, "segment": tokens.segment.long(), "positions": tokens.positions.float()}
        found = {name: each.flatten(0, 1) for name, each in (found | {"is_real": ~tokens.is_padding}).items()}
        found["lengths"] = (~tokens.is_padding).sum(dim=1)
        return found if tokens.is_read is None else found | {"is_read": tokens.is_read.flatten()}


@final
class _Flat(nn.Module):
    """With its outputs in a row, and their names noted."""

    def __init__(self, inner: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.inner, self._note = inner, names.extend

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        found = self.inner(*inputs)
        self._note(list(found))
        return tuple(each.clone() for each in found.values())


def traced_stages(stages: Mapping[str, Sequence[Stage]], manifest: Manifest) -> dict[str, list[onnx.ModelProto]]:
    """A graph for each variant."""
    graphs, dim = dict[str, list[onnx.ModelProto]](), stages["step"][0].options.dim
    fixed = {"dim": dim, "axis": manifest.axes, "channel": manifest.offered, "window": max(len(manifest.windows), 1)}
    for name in tracked([each for each in ("step", "read", "head", "gate") if each in stages], "Tracing"):
        for gate in (each for each in stages[name] if isinstance(each, GateStage)):
            gate.answers = {each.name for head in graphs["head"] for each in head.graph.input} <= _POOLING
        graphs[name] = stage_graphs(name, stages[name], fixed)
    return graphs


def encoder_graph(encoder: Encoder, example: Sample, *, is_fixed: bool) -> onnx.ModelProto:
    """`is_fixed` says that every input has the example's shape. An encoder that loops over a batch gets one input."""
    places = () if is_fixed else tuple(range(1, 1 + example.segments.ids.dim()))

    def traced(size: int, free: Collection[int]) -> onnx.ModelProto:
        batch = Batch.of([example] * size)
        inputs = {"values": (batch.values, free), "segment_ids": (batch.segment_ids, free)}
        return with_weights(_trace("encoder", _Encoding(encoder, batch), inputs), {})

    try:
        return traced(2, (0, *places))
    except HaltwiseError:
        return traced(1, places)


def decoder_graph(decoder: Decoder) -> onnx.ModelProto:
    shape, (inputs, beams, new, past, keys) = decoder.shape, (3, 2, 5, 7, 11)
    given: dict[str, tuple[Tensor, Collection[int]]] = {
        "ids": (torch.zeros(inputs, beams, new, dtype=torch.long), (0, 1, 2)),
        "positions": (torch.arange(new), (0,)),
        "past_bias": (torch.zeros(new, past + new), (0, 1)),
        "key_bias": (torch.zeros(inputs, keys), (0, 1)),
    }
    for index, (rows, width) in enumerate(
        [(inputs * beams, past)] * 2 * shape.layers + [(inputs, keys)] * 2 * shape.layers
    ):
        given[f"{STORE}{index}"] = torch.zeros(rows, shape.heads, width, shape.dim // shape.heads), (0, 2)
    return with_weights(_trace("decoder", decoder, given), {})


def stage_graphs(name: str, variants: Sequence[Stage], fixed: Mapping[str, int]) -> list[onnx.ModelProto]:
    """Variants of one form are traced once. `fixed` has the sizes that a model never varies."""
    forms: dict[object, onnx.ModelProto] = {}
    for stage in (each for each in variants if each.form not in forms):
        apart = copy(stage)  # Or its own weights could go by the names that they have in the network.
        apart._modules = {**stage._modules, "own": deepcopy(stage.own)}
        forms[stage.form] = _trace(name, apart, dict(_examples(stage, fixed)))
    return [with_weights(forms[each.form], each.own.state_dict(prefix="inner.own.")) for each in variants]


def _examples(stage: Stage, fixed: Mapping[str, int]) -> Iterator[tuple[str, tuple[Tensor, list[int]]]]:
    """For each parameter, from its annotation: a tensor, and which of its axes vary."""
    sizes = {**_SIZES, **fixed, "1": 1}
    if isinstance(stage, StepStage):
        sizes["running"] = sizes["row" if stage.updates_all else "running"]
        sizes["placed"] += sizes["stale"] if "drift" in stage.own else 0
    for name, parameter in inspect.signature(stage.forward).parameters.items():
        axes, kind = parameter.annotation.dim_str.split(), parameter.annotation.dtype.__name__
        shape = [sizes[axis] for axis in axes if axis != "*kept"]
        shape += (getattr(stage, "memory_shape", None) or []) if "*kept" in axes else []
        dtype = {"Float": torch.float32, "Int": torch.int64, "Bool": torch.bool}[kind]
        yield name, (torch.zeros(shape, dtype=dtype), [index for index, axis in enumerate(axes) if axis in _SIZES])


def _trace(name: str, module: nn.Module, inputs: Mapping[str, tuple[Tensor, Collection[int]]]) -> onnx.ModelProto:
    """The weights of `own` become inputs, so that the optimiser folds none of them into constants."""
    examples, outputs = tuple(each for each, _ in inputs.values()), list[str]()
    shapes = (tuple(dict.fromkeys(free, Dim.AUTO) for _, free in inputs.values()),)
    try:
        with _quietly(), torch.no_grad():
            traced = torch.export.export(_Flat(module, outputs).eval(), examples, dynamic_shapes=shapes, strict=False)
            options: dict[str, Any] = {"opset_version": _OPSET, "optimize": False, "verbose": False}
            program = torch.onnx.export(traced, input_names=list(inputs), output_names=outputs, **options)
            assert program is not None
            graph = program.model.graph
            for key in [key for key in graph.initializers if key.startswith("inner.own.")]:
                graph.inputs.append(weight := graph.initializers.pop(key))
                weight.const_value = None
            onnxscript.optimizer.optimize(program.model)
    except Exception as error:
        raise HaltwiseError(f"its {name} cannot be traced: {_cause(error)}") from error
    for given, (_, free) in zip(graph.inputs, inputs.values(), strict=False):
        if given.shape is not None and any(isinstance(given.shape[axis], int) for axis in free):
            raise HaltwiseError(
                f"its {name} fixes a size that must vary, as `len(x)` or a loop over a tensor does. Use `x.shape[0]`."
            )
    model: onnx.ModelProto = program.model_proto
    return model


def _cause(error: BaseException) -> str:
    """With the line of the plugin at which it arose."""
    line = users_line(error)
    while error.__cause__ is not None and not isinstance(error, HaltwiseError):
        line = users_line(error := error.__cause__) or line
    return str(error).strip().partition("\n")[0][:300].rstrip(".") + (f" ({line})." if line else ".")


@contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def with_weights(traced: onnx.ModelProto, weights: Mapping[str, Tensor]) -> onnx.ModelProto:
    """With these inputs as constants. Inputs that nothing reads go, as do the notes on the code that was traced."""
    model = deepcopy(traced)
    graph = model.graph
    read = {name for node in graph.node for name in node.input}
    for name in sorted(read & weights.keys()):
        graph.initializer.append(numpy_helper.from_array(weights[name].contiguous().numpy(force=True), name))
    inputs = [deepcopy(each) for each in graph.input if each.name in read - weights.keys()]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    for value in (*graph.input, *graph.output):  # Each trace has its own names for the sizes.
        for side in value.type.tensor_type.shape.dim:
            side.ClearField("dim_param")
    return model
