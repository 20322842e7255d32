"""Rewrites a graph's products and tables in int8.

Each row of activations has a scale of its own, so that no input bears on another. One scale for a whole tensor, as in
ONNX Runtime's own dynamic quantisation, would make an answer depend on its batch.
"""

from collections.abc import Collection
from typing import Any, final

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

_WEIGHT_LIMIT = 63  # Without VNNI, the sum of two products of a byte and a weight must fit 16 bits.
_SMALLEST_MATRIX, _SMALLEST_TABLE = 256, 1 << 16
_ZEROS = {"Gelu": 20, "Relu": 0}  # The byte that stands for 0 after each.
_GELU_FLOOR = 0.171  # How far below 0 it goes.
_DOMAIN = "com.microsoft"


@final
class Quantiser:
    def __init__(self, model: ModelProto) -> None:
        self._model, self._nodes = model, list[NodeProto]()
        self._constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        opsets = {each.domain: each.version for each in model.opset_import}
        for node in model.graph.node:  # A block's weights may be cut, scaled or turned before they are used.
            if all(name in self._constants for name in node.input if name):
                given = {name: self._constants[name] for name in node.input if name}
                results: Any = ReferenceEvaluator(node, opsets).run(None, given)
                self._constants.update(zip(node.output, results, strict=True))
            else:
                self._nodes.append(node)
        self._makers = {name: node.op_type for node in self._nodes for name in node.output}
        self.products = {
            index: weights.size for index, node in enumerate(self._nodes) if (weights := self._matrix(node)) is not None
        }
        """The number of weights in each layer that could be quantised, by a number that `rewritten` takes."""
        self.tables = [index for index, node in enumerate(self._nodes) if self._is_table(node)]

    def _matrix(self, node: NodeProto) -> NDArray[Any] | None:
        """By input and output channel."""
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
        if node.op_type not in ("Gemm", "MatMul") or not is_plain or node.input[1] not in self._constants:
            return None
        weights = self._constants[node.input[1]]
        is_worth_it = weights.ndim == 2 and weights.dtype == np.float32 and weights.size >= _SMALLEST_MATRIX
        return (weights.T if settings.get("transB") else weights) if is_worth_it else None

    def _is_table(self, node: NodeProto) -> bool:
        table = self._constants.get(node.input[0]) if node.op_type == "Gather" else None
        is_by_row = all(each.i == 0 for each in node.attribute)
        return (
            table is not None
            and is_by_row
            and table.ndim == 2
            and table.dtype == "f4"
            and table.size >= _SMALLEST_TABLE
        )

    def rewritten(self, chosen: Collection[int]) -> ModelProto:
        """With these of its `products` and `tables` in int8."""
        new = _Builder(dict(self._constants))
        for index, node in enumerate(self._nodes):
            if index not in chosen:
                new.nodes.append(node)
            elif index in self.tables:
                new.table(node)
            elif (weights := self._matrix(node)) is not None:
                new.product(node, weights, self._makers.get(node.input[0]))
        old, used = self._model.graph, {name for node in new.nodes for name in node.input}
        used |= {each.name for each in old.output}
        constants = [numpy_helper.from_array(each, name) for name, each in new.constants.items() if name in used]
        graph = helper.make_graph(new.nodes, old.name, old.input, old.output, constants)
        opsets = [
            *self._model.opset_import,
            *([helper.make_opsetid(_DOMAIN, 1)] if self.products.keys() & {*chosen} else []),
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)


@final
class _Builder:
    def __init__(self, constants: dict[str, Any]) -> None:
        self.constants, self.nodes = constants, list[NodeProto]()
        self._rows: dict[str, tuple[str, str]] = {}  # Layers that read the same rows share their bytes and peaks.

    def _add(self, kind: str, *inputs: Any, output: str | None = None, **settings: Any) -> str:
        """An input that is no name is a constant."""
        names = [each if isinstance(each, str) else f"int8/{len(self.nodes)}/{n}" for n, each in enumerate(inputs)]
        self.constants |= {name: np.asarray(e) for name, e in zip(names, inputs, strict=True) if not isinstance(e, str)}
        self.nodes.append(helper.make_node(kind, names, [output := output or f"int8/{len(self.nodes)}"], **settings))
        return output

    def table(self, node: NodeProto) -> None:
        levels, scales = _levels(self.constants[node.input[0]], 1, 127)
        rows = self._add("Cast", self._add("Gather", levels, node.input[1]), to=onnx.TensorProto.FLOAT)
        self._add("Mul", rows, self._add("Gather", scales, node.input[1]), output=node.output[0])

    def product(self, node: NodeProto, weights: NDArray[Any], activation: str | None) -> None:
        """`activation` made its input. What is hardly ever negative gets nearly all of the levels for the rest."""
        given, zero = node.input[0], np.uint8(_ZEROS.get(activation or "", 128))
        if given not in self._rows:
            peaks = self._add("ReduceMax", given if activation in _ZEROS else self._add("Abs", given), np.array([-1]))
            if activation == "Gelu":
                peaks = self._add("Max", peaks, np.float32(_GELU_FLOOR * (255 - zero) / zero))
            # A row of zeros gives bytes that mean nothing, which its peak of 0 then cancels.
            shares = self._add("Div", given, peaks)
            self._rows[given] = self._add("QuantizeLinear", shares, np.float32(1 / (255 - zero)), zero), peaks
        (rows, peaks), (levels, scales) = self._rows[given], _levels(weights, 0, _WEIGHT_LIMIT)
        inputs, bias = (rows, levels, peaks, scales[0] / np.float32(255 - zero), zero), node.input[2:]
        summed = self._add("MatMulIntegerToFloat", *inputs, output=None if bias else node.output[0], domain=_DOMAIN)
        if bias:  # The operator would add its own before it has scaled the rows.
            self._add("Add", summed, *bias, output=node.output[0])


def _levels(weights: NDArray[Any], axis: int, limit: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    scales = np.abs(weights).max(axis=axis, keepdims=True).clip(min=1e-12) / np.float32(limit)
    return np.ascontiguousarray((weights / scales).round(), np.int8), scales
