"""Traces the encoder and the stages into ONNX, and joins a stage's variants into one graph."""

import inspect
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, final

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnx import compose, helper, numpy_helper
from torch import Tensor, nn
from torch.export import Dim

from haltwise.engine.sessions import VARIANT
from haltwise.errors import HaltwiseError
from haltwise.exporting.stages import GateStage, HeadStage, Stage, StepStage, as_outputs
from haltwise.interfaces.modality import Encoder
from haltwise.interfaces.samples import Batch, Sample
from haltwise.progress import tracked

_OPSET = 23  # The first with attention and rotary positions as operators.
_POOLING = {"reads", "grid", "grid_weights", VARIANT}  # A head with no other input sees only the pooled read-out.
# Torch takes a size of 0 or 1 for a constant, and two equal sizes for one.
_SIZES = {"input": 3, "running": 5, "row": 7, "token": 11, "halted": 4, "key": 13, "query": 6, "width": 9}
_SIZES |= {"member": 2, "segment": 8}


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
        return found | {"lengths": (~tokens.is_padding).sum(dim=1)}


@final
class _Flat(nn.Module):
    """With its outputs in a row, and their names noted."""

    def __init__(self, inner: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.inner, self._note = inner, names.extend

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        found = as_outputs(self.inner(*inputs)) if isinstance(self.inner, HeadStage) else self.inner(*inputs)
        self._note(list(found))
        return tuple(each.clone() for each in found.values())


def model_graphs(
    encoder: onnx.ModelProto, stages: Mapping[str, Sequence[Stage]], fixed: Mapping[str, int]
) -> dict[str, bytes]:
    graphs = {"encoder": encoder}
    for name in tracked([each for each in ("step", "read", "head", "gate") if each in stages], "Tracing"):
        for gate in (each for each in stages[name] if isinstance(each, GateStage)):
            gate.answers = {each.name for each in graphs["head"].graph.input} <= _POOLING
        graphs[name] = stage_graph(name, stages[name], fixed)
    return {name: each.SerializeToString() for name, each in graphs.items()}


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


def stage_graph(name: str, variants: Sequence[Stage], fixed: Mapping[str, int]) -> onnx.ModelProto:
    """Variants of one form are traced once. `fixed` has the sizes that a model never varies."""
    forms: dict[object, onnx.ModelProto] = {}
    for stage in (each for each in variants if each.form not in forms):
        apart = copy(stage)  # Or its own weights could go by the names that they have in the network.
        apart._modules = {**stage._modules, "own": deepcopy(stage.own)}
        forms[stage.form] = _trace(name, apart, dict(_examples(stage, fixed)))
    return switch([with_weights(forms[each.form], each.own.state_dict(prefix="inner.own.")) for each in variants])


def _examples(stage: Stage, fixed: Mapping[str, int]) -> Iterator[tuple[str, tuple[Tensor, list[int]]]]:
    """For each parameter, from its annotation: a tensor, and which of its axes vary."""
    sizes = {**_SIZES, **fixed, "1": 1}
    if isinstance(stage, StepStage) and stage.options.block_count == 1:  # No key is ever renewed.
        sizes["running"] = sizes["row"]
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
    while error.__cause__ is not None and not isinstance(error, HaltwiseError):
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300].rstrip(".") + "."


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


def switch(variants: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    """A graph that runs the variant whose number is given to it."""
    if len(variants) == 1:
        return variants[0]
    inputs = {each.name: each for variant in variants for each in variant.graph.input}
    graph = _branch([each.graph for each in variants], 0, len(variants), "")
    graph.input.extend([*inputs.values(), helper.make_tensor_value_info(VARIANT, onnx.TensorProto.INT64, [])])
    opsets = {each.domain: each for variant in variants for each in variant.opset_import}
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=variants[0].ir_version)


def _branch(graphs: Sequence[onnx.GraphProto], start: int, end: int, prefix: str) -> onnx.GraphProto:
    """By halves. A branch reads the inputs of the graph around it."""
    if end - start == 1:
        graph = compose.add_prefix_graph(graphs[start], prefix, rename_inputs=False, inplace=True)
        del graph.input[:]
        return graph
    middle, outputs = (start + end) // 2, [deepcopy(each) for each in graphs[start].output]
    for each in outputs:
        each.name = prefix + each.name
    halves = {
        "then_branch": _branch(graphs, start, middle, f"{start}-{middle}/"),
        "else_branch": _branch(graphs, middle, end, f"{middle}-{end}/"),
    }
    nodes = [
        helper.make_node("Less", [VARIANT, f"{prefix}middle"], [f"{prefix}is_early"]),
        helper.make_node("If", [f"{prefix}is_early"], [each.name for each in outputs], **halves),
    ]
    bound = numpy_helper.from_array(np.array(middle, np.int64), f"{prefix}middle")
    return helper.make_graph(nodes, f"{prefix}switch", [], outputs, [bound])
