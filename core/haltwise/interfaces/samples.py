"""One input as a modality reads it, and several padded into a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self, final

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from haltwise.model.tokens import Tokens
from haltwise_runtime import samples as base
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.idling import token_counts
from haltwise_runtime.numpyfiles import untensored


@final
@dataclass(frozen=True)
class Segments(base.Segments):
    """Which segment each place of an input belongs to, and where each segment lies in the source."""

    ids: Int[Tensor, "*place"]
    places: Float[Tensor, "segment bound"]

    def __post_init__(self) -> None:
        if not (isinstance(self.ids, Tensor) and isinstance(self.places, Tensor)):
            raise HaltwiseError("the ids and the places of Segments must be tensors. Use torch.as_tensor.")


@lru_cache(maxsize=512)
def windows(length: int, size: int | None, unit: str, *, scale: float = 1.0) -> Segments:
    """Cut a sequence into windows of `size` places; `None` keeps it whole. One place spans `scale` units."""
    return _segments_in_torch(base.windows(length, size, unit, scale=scale))


def stretches(lengths: Sequence[int] | Tensor, unit: str, *, scale: float = 1.0) -> Segments:
    """Cut a sequence into stretches of these `lengths`, in places. One place spans `scale` units."""
    return _segments_in_torch(base.stretches(untensored(lengths), unit, scale=scale))


@lru_cache(maxsize=64)
def tiles(height: int, width: int, size: int | None, *, scale: tuple[float, float] = (1.0, 1.0)) -> Segments:
    """Cut an image into tiles of `size` pixels, row by row. One pixel spans `scale` (y, x) pixels of the source."""
    return _segments_in_torch(base.tiles(height, width, size, scale=scale))


def tubes(
    frames: int,
    height: int,
    width: int,
    duration: int | None,
    size: int | None,
    *,
    unit: str = "frame",
    scale: tuple[float, float, float] = (1.0, 1.0, 1.0),
) -> Segments:
    """Cut a video into tiles of `size` pixels that last `duration` frames. One place spans `scale` (time, y, x)."""
    return _segments_in_torch(base.tubes(frames, height, width, duration, size, unit=unit, scale=scale))


@final
@dataclass(frozen=True)
class Sample(base.Sample):
    """One input. Its leading axes (time, or height and width) may vary in length; any others are channels."""

    values: Tensor
    segments: Segments
    boxes: Float[Tensor, "box 4"] | None = None
    """In training, regions as `x0, y0, x1, y1` in places, which augmentation must move with the values."""
    parts: tuple["Sample", ...] = ()
    """Of a fused input, whose own values only count the places."""
    mask: Int[Tensor, "*place"] | None = None
    """In training, each place's class from 1, which augmentation must move with the values. 0 is for none."""

    def __post_init__(self) -> None:
        if not (isinstance(self.values, Tensor) and isinstance(self.segments, Segments)):
            raise HaltwiseError("a Sample takes a tensor and Segments. Use torch.as_tensor and haltwise.windows.")
        super().__post_init__()

    @property
    def channels(self) -> tuple[int, ...]:
        return (*super().channels, *(size for part in self.parts for size in part.channels))

    @property
    def _bytes(self) -> int:
        return sum(each.values.nbytes for each in (self, *self.parts))

    @property
    def _is_finite(self) -> bool:
        return all(e.values.isfinite().all() for e in (self, *self.parts) if e.values.is_floating_point())


def in_torch(sample: base.Sample) -> Sample:
    """It shares the arrays' memory."""
    return Sample(torch.from_numpy(sample.values), _segments_in_torch(sample.segments), sample.is_blank)


def _segments_in_torch(segments: base.Segments) -> Segments:
    ids, places = torch.from_numpy(segments.ids), torch.from_numpy(segments.places)
    return Segments(ids, places, segments.unit, segments.wording, segments.idle)


def scaled(sample: Sample, scale: float) -> Sample:
    return sample if scale == 1 else in_torch(base.scaled(sample, scale))


@final
@dataclass(frozen=True)
class Batch:
    """Samples padded with zeros, at the end of each leading axis."""

    values: Tensor
    segment_ids: Int[Tensor, "batch *place"]
    """-1 at padding."""
    segments: tuple[Segments, ...]
    is_blank: tuple[bool, ...]
    parts: tuple["Batch", ...] = ()

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        segments = tuple(sample.segments for sample in samples)
        values, ids = _pad([sample.values for sample in samples], 0), _pad([each.ids for each in segments], -1)
        parts = tuple(map(Batch.of, zip(*(sample.parts for sample in samples), strict=True)))
        return cls(values, ids, segments, tuple(sample.is_blank for sample in samples), parts)

    def to(self, device: torch.device | str) -> Self:
        parts = tuple(part.to(device) for part in self.parts)
        return replace(self, values=self.values.to(device), segment_ids=self.segment_ids.to(device), parts=parts)

    def is_padding(self, stride: int | Sequence[int] = 1) -> Tensor:
        """True at padding, taking every `stride`-th place along each leading axis."""
        return self._ids(stride) < 0

    def tokens(self, values: Tensor, *, stride: int | Sequence[int] = 1) -> Tokens:
        """Wrap an encoder's output, shaped (batch, *leading axes, dim), with a token for every `stride` places.

        A token belongs to the segment of the first place that it covers. There may be a stride for each axis, of which
        the tokens keep the last.
        """
        ids = self._ids(stride)
        if values.shape[:-1] != ids.shape:
            raise HaltwiseError(
                f"the encoder gave shape {tuple(values.shape)}, but at stride {stride} this batch needs "
                f"{(*ids.shape, 'dim')}. Pass the encoder's stride to batch.tokens."
            )
        axes = [torch.arange(length, device=ids.device, dtype=torch.float32) for length in ids.shape[1:]]
        positions = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, -2)
        ids = ids.flatten(1).long()
        last = stride[-1] if isinstance(stride, Sequence) else stride
        return Tokens(values.flatten(1, -2), ids < 0, ids, positions.expand(ids.shape[0], -1, -1), last)

    def _stand_ins(self, tokens: Tokens, settings: Iterable[tuple[float, int]]) -> Tokens:
        """Its tokens without those that others stand in for, given each input's threshold and `merged`."""
        is_real = ~tokens.is_padding.numpy(force=True)
        ids, counts = tokens.segment.numpy(force=True), np.zeros(is_real.shape, np.int64)
        for row, (segments, setting) in enumerate(zip(self.segments, settings, strict=True)):
            counts[row, is_real[row]] = token_counts(segments, ids[row, is_real[row]], *setting)
        return tokens._counted(counts) if counts.max() > 1 else tokens

    def _ids(self, stride: int | Sequence[int]) -> Tensor:
        axes = self.segment_ids.dim() - 1
        if len(strides := stride if isinstance(stride, Sequence) else [stride] * axes) != axes:
            raise HaltwiseError(
                f"the stride is {stride}, but these inputs have {axes} axes. Give one, or one for each."
            )
        return self.segment_ids[(slice(None), *(slice(None, None, each) for each in strides))]


def _pad(tensors: Sequence[Tensor], value: int) -> Tensor:
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(list(tensors))
    if len({shape[1:] for shape in shapes}) == 1:
        return torch.nn.utils.rnn.pad_sequence(list(tensors), batch_first=True, padding_value=value)
    padded = tensors[0].new_full((len(tensors), *(max(lengths) for lengths in zip(*shapes, strict=True))), value)
    for into, tensor in zip(padded, tensors, strict=True):
        into[tuple(map(slice, tensor.shape))] = tensor
    return padded
