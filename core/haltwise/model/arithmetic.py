"""The idealised arithmetic of theory: few bits, and attention to the top score alone. Gradients pass straight on."""

import torch
from torch import Tensor

_FLOAT_BITS = 24
_TIE = 1e-4  # Equal scores may differ by this much when they are summed in another order.


def rounded(values: Tensor, bits: int | None) -> Tensor:
    """To the nearest number with this many significant bits. The exponent keeps float32's range."""
    if bits is None:
        return values
    unit = 1 << (_FLOAT_BITS - bits)
    nearest = ((values.detach().float().view(torch.int32) + unit // 2) & -unit).view(torch.float32)
    return _with_gradient_of(values, nearest.to(values.dtype))


def attention_weights(scores: Tensor, *, is_hard: bool, bits: int | None) -> Tensor:
    weights = scores.softmax(dim=-1)
    if is_hard:
        is_top = (scores >= scores.amax(dim=-1, keepdim=True) - _TIE).to(weights.dtype)
        weights = _with_gradient_of(weights, is_top / is_top.sum(dim=-1, keepdim=True))
    return rounded(weights, bits)


def _with_gradient_of(smooth: Tensor, values: Tensor) -> Tensor:
    return values + (smooth - smooth.detach()) if smooth.requires_grad else values
