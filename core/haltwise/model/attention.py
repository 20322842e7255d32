"""Attention over flat rows, with a back end each for padded SDPA, variable-length kernels and ONNX."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from haltwise.model.block import Weigh
from haltwise.model.indexing import PaddedIndex, to_device
from haltwise_runtime.indexing import Indices, as_bias

_CALL_FLOPS = 8e6  # What a CPU could compute in the time that one more call takes.
_FLASH_CHANNELS = 8  # A head's channels must be a multiple of this,
_MOST_FLASH_CHANNELS = 192  # and more than these train on only some GPUs.
# cuDNN builds a plan for each new shape, and packing makes a new one at nearly every step.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Queries(NamedTuple):
    rows: Tensor
    index: PaddedIndex  # type: ignore[assignment]
    turns: Indices | None = None  # By row. No query sees a key of a later turn,
    reach: int | None = None  # nor one that is so many turns earlier.


class KV(NamedTuple):
    """What each sequence of queries may see. A row begins with a key and a value, side by side."""

    rows: Tensor
    index: PaddedIndex  # type: ignore[assignment]
    log_weight: NDArray[np.float32] | None = None  # By row, added to its scores: log n counts a key n times.
    turns: Indices | None = None


def attention(queries: Queries, kv: KV, heads: int, weigh: Weigh | None = None) -> Float[Tensor, "row dim"]:
    """`weigh` takes softmax's place. On a CPU, sequences go in groups that are padded only to their own longest."""
    is_plain = weigh is None and kv.turns is None and kv.rows.dim() == 2
    is_ragged = not (queries.index.is_even and kv.index.is_even)
    if is_plain and _suits_flash(queries, kv, heads):
        return _varlen_attention(queries, kv, heads)
    if is_plain and is_ragged and queries.rows.is_cpu:
        groups = groups_of(queries.index.lengths, kv.index.lengths, queries.rows.shape[1])
        if len(groups) > 1:
            return torch.cat([_padded_attention(*each, heads, None) for each in _split(queries, kv, groups)])
    return _padded_attention(queries, kv, heads, weigh)


def _padded_attention(queries: Queries, kv: KV, heads: int, weigh: Weigh | None) -> Tensor:
    dim, bias = queries.rows.shape[1], _bias(queries, kv)
    memory = kv.rows if kv.rows.shape[-1] == 2 * dim else kv.rows[..., : 2 * dim]
    keys, values = kv.index.pad(memory, 2, heads, dim // heads).permute(2, 0, 3, 1, 4).unbind()
    asked = queries.index.pad(queries.rows, heads, dim // heads).transpose(1, 2)
    if weigh is None and asked.requires_grad and asked.is_cpu and asked.dtype == torch.bfloat16:
        with torch.autocast("cpu", enabled=False):  # That kernel is compiled for each new length, and no faster.
            given = (each if each is None else each.float() for each in (asked, keys, values, bias))
            attended = F.scaled_dot_product_attention(*given).bfloat16()  # type: ignore[arg-type]
    elif weigh is None and asked.is_cuda:
        with sdpa_kernel(_WITHOUT_CUDNN):
            attended = F.scaled_dot_product_attention(asked, keys, values, bias)
    elif weigh is None:
        attended = F.scaled_dot_product_attention(asked, keys, values, bias)
    else:
        scores = asked @ keys.mT * (dim // heads) ** -0.5
        attended = weigh(scores if bias is None else scores + bias).to(values.dtype) @ values
    return queries.index.unpad(attended.transpose(1, 2))


def _suits_flash(queries: Queries, kv: KV, heads: int) -> bool:
    rows, channels = queries.rows, queries.rows.shape[1] // heads
    return (
        rows.is_cuda
        and rows.dtype == kv.rows.dtype in (torch.float16, torch.bfloat16)
        and channels % _FLASH_CHANNELS == 0
        and channels < _MOST_FLASH_CHANNELS
        and (kv.log_weight is None or bool(np.isfinite(kv.log_weight).all()))
        and _has_flash(rows.device)
    )


@cache
def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _varlen_attention(queries: Queries, kv: KV, heads: int) -> Tensor:
    """FlashAttention reads the flat rows as they lie, so nothing is padded or gathered."""
    from torch.nn.attention.varlen import varlen_attn  # Which takes a second to import.

    dim = queries.rows.shape[1]
    asked, channels = queries.rows.unflatten(1, (heads, -1)), dim // heads
    keys, values = kv.rows[:, : 2 * dim].unflatten(1, (2, heads, -1)).unbind(1)
    if kv.log_weight is not None:
        asked, keys, values = _weighted(asked, keys, values, to_device(kv.log_weight * channels**0.5, keys))
    bounds = to_device(np.array([queries.index.cu_seqlens, kv.index.cu_seqlens], np.int32), keys)
    widths = queries.index.width, kv.index.width
    window = (max(widths),) * 2  # It hides nothing, but cuDNN takes no window.
    attended: Any = varlen_attn(
        asked, keys, values, bounds[0], bounds[1], *widths, scale=channels**-0.5, window_size=window
    )
    rows: Tensor = attended[..., :channels].flatten(1)
    return rows


def _weighted(asked: Tensor, keys: Tensor, values: Tensor, bias: Float[Tensor, " key"]) -> tuple[Tensor, ...]:
    """That kernel takes no bias, so each key carries its own in more channels, which every query reads with a 1.

    Two channels hold it: one in half precision, and what that rounding lost.
    """
    more, rounded = (0, _FLASH_CHANNELS), bias.to(keys.dtype)
    parts = F.pad(torch.stack([rounded, (bias - rounded).to(keys.dtype)], dim=1), (0, _FLASH_CHANNELS - 2))
    keys = torch.cat([keys, parts[:, None].expand(-1, keys.shape[1], -1)], dim=2)
    return F.pad(asked, more, value=1), keys, F.pad(values, more)


def onnx_attention(
    queries: Float[Tensor, "input query dim"],
    keys: Float[Tensor, "input key dim"],
    values: Float[Tensor, "input key dim"],
    log_weight: Float[Tensor, "input key"],
    heads: int,
    added: Float[Tensor, "input head query key"] | None = None,
) -> Float[Tensor, "input query dim"]:
    """One operator, which splits the heads itself without a copy. A graph is given its padding as indices."""
    bias = log_weight[:, None, None].expand(-1, -1, queries.shape[1], -1)
    bias = bias if added is None else bias + added
    return torch.onnx.ops.attention(queries, keys, values, bias, q_num_heads=heads, kv_num_heads=heads)[0]


def _bias(queries: Queries, kv: KV) -> Tensor | None:
    """By sequence, head, query and key."""
    index, like = kv.index, queries.rows
    if index.is_even and kv.log_weight is None and kv.turns is None:
        return None
    by_key = as_bias(index.is_real) if kv.log_weight is None else as_bias(index.is_real) + kv.log_weight[index.rows]
    bias = to_device(by_key[:, None, None], like).to(like.dtype)
    if kv.turns is None or queries.turns is None:
        return bias
    theirs = to_device(kv.turns[index.rows][:, None, None], like)
    ours = to_device(queries.turns[queries.index.rows][:, None, :, None], like)
    is_visible = theirs <= ours if queries.reach is None else (theirs <= ours) & (theirs > ours - queries.reach)
    return torch.where(is_visible, bias, -torch.inf)


def groups_of(queries: Indices, keys: Indices, dim: int) -> list[slice]:
    """Runs of neighbouring sequences, given each one's counts. Prediction sorts a batch, so neighbours are alike."""
    groups, call, asking, seen = list[slice](), _CALL_FLOPS / (4 * dim), queries.tolist(), keys.tolist()
    if len(seen) * max(asking) * max(seen) - queries @ keys <= 2 * call:  # Too little padding to pay for this loop.
        return [slice(0, len(seen))]
    start = most_queries = most_keys = 0
    for end, (own_queries, own_keys) in enumerate(zip(asking, seen, strict=True)):
        apart = (end - start) * most_queries * most_keys + own_queries * own_keys + call
        if (end + 1 - start) * max(most_queries, own_queries) * max(most_keys, own_keys) > apart:
            groups.append(slice(start, end))
            start, most_queries, most_keys = end, 0, 0
        most_queries, most_keys = max(most_queries, own_queries), max(most_keys, own_keys)
    return [*groups, slice(start, len(seen))]


def _split(queries: Queries, kv: KV, groups: list[slice]) -> Iterator[tuple[Queries, KV]]:
    """In one operation, since each slice's gradient would be as large as all of the rows."""
    cuts = [each.start for each in groups] + [groups[-1].stop]
    ours, theirs = (each.rows.split(np.diff(each.index.cu_seqlens[cuts]).tolist()) for each in (queries, kv))
    for group, asking, seen in zip(groups, ours, theirs, strict=True):
        start, stop = kv.index.cu_seqlens[[group.start, group.stop]]
        log_weight = None if kv.log_weight is None else kv.log_weight[start:stop]
        yield (
            Queries(asking, PaddedIndex(queries.index.lengths[group])),
            KV(seen, PaddedIndex(kv.index.lengths[group]), log_weight),
        )
