"""Joins each stage's variants into one graph, and lets a step's graph read and gate as well."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, compose, helper, numpy_helper

from haltwise_runtime.engine.manifest import NONE, STAGES, VARIANT

_RELEASED = {"rows", "positions", "kept", "keys", "key_bias", "queries", "back", VARIANT}  # A step needs only these.


def whole_graphs(variants: Mapping[str, Sequence[ModelProto]]) -> dict[str, bytes]:
    graphs = {name: _switch([each.graph for each in variants[name]]) for name in STAGES if name in variants}
    if len(variants["encoder"]) > 1:
        _set_default(graphs["encoder"], VARIANT, np.array(0))
    step, reads = graphs["step"], "read" if "read" in variants else "states"
    if "read" in variants:
        _append(step, "read", [each.graph for each in variants["read"]])
    if "gate" in variants:
        _append(step, "gate", [_after_step(each.graph, reads) for each in variants["gate"]])
    for each in (each for each in step.input if each.name not in _RELEASED):
        is_selector = each.name.endswith(VARIANT)
        _set_default(step, each.name, np.array(NONE) if is_selector else _zeros(each, int(each.name == "added")))
    models = [each for of_stage in variants.values() for each in of_stage]
    opsets = list({each.domain: each for model in models for each in model.opset_import}.values())
    return {
        name: helper.make_model(graph, opset_imports=opsets, ir_version=models[0].ir_version).SerializeToString()
        for name, graph in graphs.items()
    }


def _switch(variants: Sequence[GraphProto], selector: str = VARIANT, first: int = 0) -> GraphProto:
    """A graph that runs the variant whose number is given to it."""
    if len(variants) == 1:
        return deepcopy(variants[0])
    graph = _branch(dict(enumerate(variants, first)), first, first + len(variants), selector, "")
    by_name = {
        each.name: [e for v in variants for e in v.input if e.name == each.name] for v in variants for each in v.input
    }
    graph.input.extend(map(_widest, by_name.values()))
    graph.input.append(helper.make_tensor_value_info(selector, onnx.TensorProto.INT64, []))
    return graph


def _branch(graphs: Mapping[int, GraphProto], start: int, end: int, selector: str, prefix: str) -> GraphProto:
    """By halves. A branch reads the inputs of the graph around it.

    ONNX Runtime copies its weights at each level as it loads, but would not pack them if the outermost held them.
    """
    if end - start == 1:
        graph = compose.add_prefix_graph(graphs[start], prefix, rename_inputs=False)
        del graph.input[:]
        return graph
    middle, own = (start + end) // 2, f"{selector}/{start}-{end}"
    outputs = [_widest(each) for each in zip(*(graphs[n].output for n in range(start, end)), strict=True)]
    for each in outputs:
        each.name = prefix + each.name
    halves = {
        "then_branch": _branch(graphs, start, middle, selector, f"{selector}/{start}-{middle}/"),
        "else_branch": _branch(graphs, middle, end, selector, f"{selector}/{middle}-{end}/"),
    }
    nodes = [
        helper.make_node("Less", [selector, f"{own}:middle"], [f"{own}:is_early"]),
        helper.make_node("If", [f"{own}:is_early"], [each.name for each in outputs], **halves),
    ]
    return helper.make_graph(nodes, own, [], outputs, [numpy_helper.from_array(np.array(middle), f"{own}:middle")])


def _widest(alike: Sequence[ValueInfoProto]) -> ValueInfoProto:
    """With only those sizes fixed on which all agree."""
    widest = deepcopy(alike[0])
    for side, *others in zip(*(each.type.tensor_type.shape.dim for each in (widest, *alike)), strict=True):
        if any(each.dim_value != side.dim_value for each in others):
            side.ClearField("dim_value")
    return widest


def _append(step: GraphProto, stage: str, variants: Sequence[GraphProto]) -> None:
    """A later stage, which by default does not run, and then gives empty outputs."""
    outputs = variants[0].output
    nodes = [helper.make_node("Constant", [], [e.name], value=numpy_helper.from_array(_zeros(e))) for e in outputs]
    later = _switch([helper.make_graph(nodes, "nothing", [], outputs), *variants], f"{stage}_{VARIANT}", NONE)
    known = _names(step.input) | _names(step.output)
    step.input.extend(each for each in later.input if each.name not in known)
    step.node.extend(later.node)
    step.initializer.extend(later.initializer)
    step.output.extend(later.output)


def _after_step(gate: GraphProto, reads: str) -> GraphProto:
    """It reads what the step has just given, and if it pools, the `settled` read-outs of halted tokens after that."""
    gate = deepcopy(gate)
    for given in [each for each in gate.input if each.name == "reads"]:
        given.name = reads
        if "grid" in _names(gate.input):
            gate.input.append(given)
            gate.input[-1].name = "settled"
            gate.node.insert(0, helper.make_node("Concat", [reads, "settled"], ["reads"], axis=0))
            continue
        for node in gate.node:
            node.input[:] = [reads if each == "reads" else each for each in node.input]
    return gate


def _set_default(graph: GraphProto, name: str, value: np.ndarray) -> None:
    graph.initializer.append(numpy_helper.from_array(value, name))


def _zeros(like: ValueInfoProto, free_side: int = 0) -> np.ndarray:
    kind = like.type.tensor_type
    shape = [each.dim_value or free_side for each in kind.shape.dim]
    return np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))


def _names(values: Iterable[ValueInfoProto]) -> set[str]:
    return {each.name for each in values}
