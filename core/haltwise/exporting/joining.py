"""Makes one ONNX graph of a stage's variants, so that they share one session's threads and memory."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from torch import Tensor

from haltwise.engine.sessions import VARIANT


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
