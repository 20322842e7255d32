"""A linear layer for the few rows of a late step, a single input or a decoder.

BLAS rearranges a matrix at every call, which takes longer than multiplying a few dozen rows by it. So prediction on
x86 keeps a second copy that oneDNN has rearranged once. `torch.backends.mkldnn.enabled = False` saves that memory.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import final
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_MOST_ROWS = 192  # With more, BLAS has caught up.
_LEAST_WEIGHTS = 2**17  # With fewer, oneDNN's call costs more than it saves.
_CAN_PACK = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and all(hasattr(*each) for each in ((torch, "_lazy_clone"), (torch._C, "_is_cow_tensor")))  # Both are private.
)
_packed = WeakKeyDictionary[torch.UntypedStorage, dict[object, Tensor]]()
_packing = threading.Lock()
_are_unfilled = ContextVar("are_unfilled", default=False)


@contextmanager
def unfilled() -> Iterator[None]:
    """For layers whose weights are about to be loaded. Drawing them would take a sixth of a command's start."""
    token = _are_unfilled.set(True)
    try:
        yield
    finally:
        _are_unfilled.reset(token)


@final
class Linear(nn.Linear):
    """Stored transposed, which BLAS is faster with."""

    def reset_parameters(self) -> None:
        if _are_unfilled.get():
            self.weight.data = self.weight.new_empty(self.weight.shape[::-1]).T
        else:
            super().reset_parameters()
            self.weight.data = self.weight.data.T.contiguous().T

    def forward(self, input: Tensor, first: int = 0) -> Tensor:
        return linear(input, self.weight, self.bias, first, is_training=self.training)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, first: int = 0, *, is_training: bool) -> Tensor:
    """The outputs from the `first` on. In training, a copy would not outlive the next update."""
    bias = bias[first:] if first and bias is not None else bias
    if is_training or torch.compiler.is_compiling() or not _suits_packing(rows, weight):
        return F.linear(rows, weight[first:] if first else weight, bias)
    found: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, _copy(weight, first), bias, "none", [], "")
    return found


def _suits_packing(rows: Tensor, weight: Tensor) -> bool:
    return (
        _CAN_PACK
        and weight.numel() >= _LEAST_WEIGHTS
        and rows.is_cpu
        and 0 < rows.numel() <= _MOST_ROWS * weight.shape[1]
        and rows.dtype == weight.dtype == torch.float32
        and isinstance(weight, nn.Parameter)
        and bool(torch.backends.mkldnn.enabled)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or is_in_torch_dispatch_mode())
        and (storage := weight.untyped_storage()).resizable()  # Else NumPy or a file owns it, and may write unseen.
        and not storage.is_shared()
    )


def _copy(weight: Tensor, first: int) -> Tensor:
    """Fused optimizers and edits through `.data` leave a weight's version as it was, and addresses are used again.

    So its memory is marked as copy-on-write: every write takes that mark off, and with no other owner copies nothing.
    """
    storage, part = weight.untyped_storage(), (weight.storage_offset(), weight.shape, weight.stride(), first)
    with _packing:
        if not torch._C._is_cow_tensor(weight) or storage not in _packed:  # type: ignore[attr-defined]
            _packed[storage] = {}
        copies = _packed[storage]
        if part not in copies:
            copies[part] = torch.ops.mkldnn._reorder_linear_weight(weight.detach()[first:], _MOST_ROWS // 3)
            torch._lazy_clone(weight)  # Only now, since packing may itself ask for the right to write.
        return copies[part]
