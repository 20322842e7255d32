"""What the lab's settings add to a core: fillers, a growing cap, few bits and hard attention."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise.model.tokens import Tokens
from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Indices

_FLOAT_BITS = 24
_TIE = 1e-4  # Equal scores may differ by this much when they are summed in another order.


def with_fillers(tokens: Tokens, fillers: Float[Tensor, "filler dim"]) -> Tokens:
    """An encoder's tokens, after some that belong to no segment. Only the blocks see those: no rule, and no head."""
    (batch, _, axes), count = tokens.positions.shape, len(fillers)
    places = torch.arange(-count - 1, -1, device=fillers.device).to(tokens.positions.dtype)  # -1 is a class token's.
    return replace(
        tokens,
        values=torch.cat([fillers.expand(batch, -1, -1), tokens.values.to(fillers.dtype)], dim=1),
        is_padding=F.pad(tokens.is_padding, (count, 0)),
        segment=F.pad(tokens.segment.long(), (count, 0), value=-1),
        positions=torch.cat([places[:, None].expand(batch, -1, axes), tokens.positions], dim=1),
        part=None if tokens.part is None else F.pad(tokens.part, (count, 0), value=-1),
        is_read=None if tokens.is_read is None else F.pad(tokens.is_read, (count, 0)),
        _unread=count,
    )


def growing_caps(tokens: Tokens, caps: Indices, options: CoreOptions) -> Indices:
    """Each input's cap, lowered to what its length allows."""
    if options.cap == "constant" and not options.fillers:
        return caps
    if not all(lengths := tokens.prefix_lengths.tolist()):
        raise HaltwiseError("core.cap and core.fillers need an input before the written tokens. Leave them out.")
    return caps if options.cap == "constant" else np.minimum(caps, list(map(options.cap_for, lengths)))


def rounded(values: Tensor, bits: int | None) -> Tensor:
    """To the nearest number with so many significant bits. The exponent keeps its range, and the gradient passes."""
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
