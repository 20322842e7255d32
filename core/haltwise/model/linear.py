"""A linear layer for the few rows of a late step, a single input or a decoder.

BLAS rearranges a matrix at every call, which takes longer than multiplying a few dozen rows by it. So prediction on
x86 keeps a second copy that oneDNN has rearranged once. `torch.backends.mkldnn.enabled = False` saves that memory.
"""

from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

_MOST_ROWS = 192  # With more, BLAS has caught up.
_LEAST_WEIGHTS = 2**17  # With fewer, oneDNN's call costs more than it saves.
_CAN_PACK = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_packed = WeakIdKeyDictionary()  # By weight: which values it held, and its copies by their first output.


@final
class Linear(nn.Linear):
    """Stored transposed, which BLAS is faster with."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight.data = self.weight.data.T.contiguous().T

    def forward(self, input: Tensor, first: int = 0) -> Tensor:
        return linear(input, self.weight, self.bias, first, is_training=self.training)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, first: int = 0, *, is_training: bool) -> Tensor:
    """The outputs from the `first` on."""
    bias = bias[first:] if first and bias is not None else bias
    if not torch.compiler.is_compiling() and weight.numel() >= _LEAST_WEIGHTS:
        if is_training or torch.is_grad_enabled():
            _packed.pop(weight, None)  # Some optimizers change a weight without counting that as a version.
        elif _suits_packing(rows, weight):
            found: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, _copy(weight, first), bias, "none", [], "")
            return found
    return F.linear(rows, weight[first:] if first else weight, bias)


def _suits_packing(rows: Tensor, weight: Tensor) -> bool:
    return (
        _CAN_PACK
        and rows.is_cpu
        and 0 < rows.numel() <= _MOST_ROWS * weight.shape[1]
        and rows.dtype == weight.dtype == torch.float32
        and isinstance(weight, nn.Parameter)
        and bool(torch.backends.mkldnn.enabled)
        and not (weight.is_inference() or torch.is_autocast_enabled("cpu") or is_in_torch_dispatch_mode())
    )


def _copy(weight: Tensor, first: int) -> Tensor:
    version = weight._version, weight.data_ptr()
    held, copies = _packed.get(weight, (None, {}))
    if held != version:
        _packed[weight] = version, (copies := {})
    if first not in copies:
        copies[first] = torch.ops.mkldnn._reorder_linear_weight(weight.detach()[first:], _MOST_ROWS // 3)
    found: Tensor = copies[first]
    return found
