"""One input as a modality reads it, and several padded into a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from haltwise.errors import HaltwiseError
from haltwise.model.tokens import Tokens


class Pieces(NamedTuple):
    """A piece is a word as a pretrained tokenizer sees it: "(Ada's)" may have five. A mark such as [CLS] is in none."""

    spans: Int[np.ndarray, "place 2"]
    """Each token's characters, or -1 for a mark."""
    begins: Bool[np.ndarray, " place"]
    """Whether it is the first of a piece."""
    leads: Bool[np.ndarray, " place"]
    """Whether it is the one that answers for its segment."""


@final
@dataclass(frozen=True)
class Wording:
    """The text whose characters some segments count."""

    text: str
    count: int
    """The segments of the whole text. A sample that was cut, or is a window, has fewer."""
    first: int = 0
    """The number of the sample's first segment among those."""
    pieces: Pieces | None = None
    is_window: bool = False


@final
@dataclass(frozen=True)
class Segments:
    """Which segment each place of an input belongs to, and where each segment lies in the source."""

    ids: Int[Tensor, "*place"]
    """Shaped like the sample's leading axes: (time,) for a sequence, (height, width) for an image."""
    places: Float[Tensor, "segment bound"]
    """`start, end` for a sequence and `x0, y0, x1, y1` for an image, in `unit`."""
    unit: str
    wording: Wording | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.ids, Tensor) and isinstance(self.places, Tensor)):
            raise HaltwiseError("the ids and the places of Segments must be tensors. Use torch.as_tensor.")

    @cached_property
    def bounds(self) -> tuple[list[float], list[float]]:
        """Where the whole input starts and ends in the source: (time,) or (x, y)."""
        starts, ends = self.places.numpy().reshape(len(self.places), 2, -1).transpose(1, 0, 2)
        return starts.min(axis=0).tolist(), ends.max(axis=0).tolist()

    @property
    def scale(self) -> list[float]:
        """How many units of the source one place spans: (time,) or (x, y)."""
        axes = zip(*self.bounds, reversed(self.ids.shape), strict=True)
        return [(end - start) / length for start, end, length in axes]


@lru_cache(maxsize=512)
def windows(length: int, size: int | None, unit: str, *, scale: float = 1.0) -> Segments:
    """Cut a sequence into windows of `size` places; `None` keeps it whole. One place spans `scale` units."""
    size = size or max(length, 1)
    starts = torch.arange(0, length, size)
    places = torch.stack([starts, (starts + size).clamp(max=length)], dim=1) * float(scale)
    return Segments(torch.arange(length, dtype=torch.int32) // size, places, unit)


def stretches(lengths: Sequence[int] | Tensor, unit: str, *, scale: float = 1.0) -> Segments:
    """Cut a sequence into stretches of these `lengths`, in places. One place spans `scale` units."""
    sizes = torch.as_tensor(lengths).long()
    if sizes.dim() != 1 or (sizes < 1).any():
        raise HaltwiseError(f"every stretch needs at least one place, but the lengths are {str(sizes.tolist())[:60]}.")
    ends = sizes.cumsum(0)
    ids = torch.arange(len(sizes), dtype=torch.int32).repeat_interleave(sizes)
    return Segments(ids, torch.stack([ends - sizes, ends], dim=1) * float(scale), unit)


@lru_cache(maxsize=64)
def tiles(height: int, width: int, size: int | None, *, scale: tuple[float, float] = (1.0, 1.0)) -> Segments:
    """Cut an image into tiles of `size` pixels, row by row. One pixel spans `scale` (y, x) pixels of the source."""
    down, across = windows(height, size, "pixel", scale=scale[0]), windows(width, size, "pixel", scale=scale[1])
    y = down.places.repeat_interleave(len(across.places), dim=0)
    x = across.places.repeat(len(down.places), 1)
    places = torch.stack([x[:, 0], y[:, 0], x[:, 1], y[:, 1]], dim=1)
    return Segments(down.ids[:, None] * len(across.places) + across.ids, places, "pixel")


@final
@dataclass(frozen=True)
class Sample:
    """One input. Its leading axes (time, or height and width) may vary in length; any others are channels."""

    values: Tensor
    segments: Segments
    is_blank: bool = False
    """Whether the modality can tell that there is nothing in it, as with silence."""
    boxes: Float[Tensor, "box 4"] | None = None
    """In training, regions as `x0, y0, x1, y1` in places, which augmentation must move with the values."""
    parts: tuple["Sample", ...] = ()
    """Of a fused input, whose own values only count the places."""

    def __post_init__(self) -> None:
        if not (isinstance(self.values, Tensor) and isinstance(self.segments, Segments)):
            raise HaltwiseError("a Sample takes a tensor and Segments. Use torch.as_tensor and haltwise.windows.")
        places = self.segments.ids.shape
        if self.values.shape[: len(places)] != places:
            raise HaltwiseError(
                f"a sample's values have shape {tuple(self.values.shape)}, but its segments cover {tuple(places)}. "
                "Put the axes that are cut into segments first."
            )
        if math.prod(places) == 0:
            raise HaltwiseError("the input is empty.")

    @property
    def channels(self) -> tuple[int, ...]:
        """The shape of the values at one place."""
        own = self.values.shape[self.segments.ids.dim() :]
        return (*own, *(size for part in self.parts for size in part.channels))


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

    def is_padding(self, stride: int = 1) -> Tensor:
        """True at padding, taking every `stride`-th place along each leading axis."""
        return self._ids(stride) < 0

    def tokens(self, values: Tensor, *, stride: int = 1) -> Tokens:
        """Wrap an encoder's output, shaped (batch, *leading axes, dim), with a token for every `stride` places.

        A token belongs to the segment of the first place that it covers.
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
        return Tokens(values.flatten(1, -2), ids < 0, ids, positions.expand(ids.shape[0], -1, -1), stride)

    def _ids(self, stride: int) -> Tensor:
        return self.segment_ids[(slice(None), *[slice(None, None, stride)] * (self.segment_ids.dim() - 1))]


def scaled(sample: Sample, scale: float) -> Sample:
    """A grid of values at a lower resolution, under the same segments."""
    if scale == 1:
        return sample
    values, ids = sample.values, sample.segments.ids
    size = [max(1, round(side * scale)) for side in ids.shape]
    planes = values.reshape(1, *ids.shape, -1).permute(0, 3, 1, 2)
    small = F.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
    rows, columns = ((torch.arange(new) * old + old // 2) // new for old, new in zip(ids.shape, size, strict=True))
    segments = replace(sample.segments, ids=ids[rows][:, columns])
    return replace(sample, values=small.reshape(*size, *values.shape[2:]), segments=segments)


def check_values(sample: Sample, channels: tuple[int, ...] | None) -> None:
    """Refuse what would otherwise fail deep inside the model, with no word of which input it was."""
    if not isinstance(sample, Sample):
        raise HaltwiseError(f"the modality's read gave a {type(sample).__name__}; it must return a haltwise.Sample.")
    if channels is not None and sample.channels != channels:
        ours, theirs = (" x ".join(map(str, shape)) or "no" for shape in (sample.channels, channels))
        raise HaltwiseError(f"this input has {ours} channels, but the training inputs have {theirs}.")
    if any(each.values.is_floating_point() and not each.values.isfinite().all() for each in (sample, *sample.parts)):
        raise HaltwiseError("this input holds NaN or infinite values. Fill them in, or leave it out.")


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
