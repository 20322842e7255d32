"""One input as it has been read. Here it is of arrays; haltwise's classes of these names hold tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Flags


class Pieces(NamedTuple):
    """A piece is a word as a pretrained tokenizer sees it: "(Ada's)" may have five. A mark such as [CLS] is in none."""

    spans: NDArray[np.int32]
    """Each token's characters, or -1 for a mark."""
    begins: Flags
    """Whether it is the first of a piece."""
    leads: Flags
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
    second: int = 0
    """In a pair, whose texts it holds with a line break between them: the character at which the second begins."""


@dataclass(frozen=True)
class Segments:
    """Which segment each place of an input belongs to, and where each segment lies in the source."""

    ids: Any
    """Shaped like the sample's leading axes: (time,) for a sequence, (height, width) for an image, or all three."""
    places: Any
    """A row for each segment: `start, end` for a sequence and `x0, y0, x1, y1` for an image, in `unit`.

    For a video it is `x0, y0, start, x1, y1, end`, and `unit` is that of time.
    """
    unit: str
    wording: Wording | None = None
    idle: NDArray[np.float32] | None = None
    """From 0 to 1 for each segment: how sure the modality is that nothing happens there. See `core.merged`."""

    @cached_property
    def bounds(self) -> tuple[list[float], list[float]]:
        """Where the whole input starts and ends in the source: (time,) or (x, y)."""
        starts, ends = np.asarray(self.places).reshape(len(self.places), 2, -1).transpose(1, 0, 2)
        return starts.min(axis=0).tolist(), ends.max(axis=0).tolist()

    @property
    def _span(self) -> tuple[float, float]:
        """The same, for a sequence."""
        (start,), (end,) = self.bounds
        return start, end

    @property
    def scale(self) -> list[float]:
        """How many units of the source one place spans: (time,) or (x, y)."""
        axes = zip(*self.bounds, reversed(self.ids.shape), strict=True)
        return [(end - start) / length for start, end, length in axes]

    @property
    def _is_read(self) -> Flags:
        """In a text of pieces: the first token of each piece and of each segment, and the one that answers for that."""
        if not (pieces := self.wording and self.wording.pieces):
            return np.ones(self.ids.shape, np.bool_)
        ids = np.where(pieces.spans[:, 0] < 0, -1, np.asarray(self.ids))
        is_read: Flags = pieces.begins | pieces.leads | ((ids != np.append(np.int64(-1), ids[:-1])) & (ids >= 0))
        return is_read


@lru_cache(maxsize=512)
def windows(length: int, size: int | None, unit: str, *, scale: float = 1.0) -> Segments:
    """Cut a sequence into windows of `size` places; `None` keeps it whole. One place spans `scale` units."""
    size = size or max(length, 1)
    starts = np.arange(0, length, size)
    ids = np.arange(length, dtype=np.int32) // np.int32(min(size, max(length, 1)))
    return Segments(ids, _spans(starts, np.minimum(starts + size, length), scale), unit)


def stretches(lengths: Sequence[int] | NDArray[Any], unit: str, *, scale: float = 1.0) -> Segments:
    """Cut a sequence into stretches of these `lengths`, in places. One place spans `scale` units."""
    sizes = np.asarray(lengths).astype(np.int64)
    if sizes.ndim != 1 or (sizes < 1).any():
        raise HaltwiseError(f"every stretch needs at least one place, but the lengths are {str(sizes.tolist())[:60]}.")
    ends = sizes.cumsum()
    return Segments(np.arange(len(sizes), dtype=np.int32).repeat(sizes), _spans(ends - sizes, ends, scale), unit)


def _spans(starts: NDArray[Any], ends: NDArray[Any], scale: float) -> NDArray[np.float32]:
    return np.stack([starts, ends], axis=1).astype(np.float32) * np.float32(scale)


@lru_cache(maxsize=64)
def tiles(height: int, width: int, size: int | None, *, scale: tuple[float, float] = (1.0, 1.0)) -> Segments:
    """Cut an image into tiles of `size` pixels, row by row. One pixel spans `scale` (y, x) pixels of the source."""
    down, across = windows(height, size, "pixel", scale=scale[0]), windows(width, size, "pixel", scale=scale[1])
    y, x = down.places.repeat(len(across.places), axis=0), np.tile(across.places, (len(down.places), 1))
    places = np.stack([x[:, 0], y[:, 0], x[:, 1], y[:, 1]], axis=1)
    return Segments(down.ids[:, None] * len(across.places) + across.ids, places, "pixel")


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
    when, where = windows(frames, duration, unit, scale=scale[0]), tiles(height, width, size, scale=scale[1:])
    times, boxes = when.places.repeat(len(where.places), axis=0), np.tile(where.places, (len(when.places), 1))
    places = np.hstack([boxes[:, :2], times[:, :1], boxes[:, 2:], times[:, 1:]])
    return Segments(when.ids[:, None, None] * len(where.places) + where.ids, places, unit)


@dataclass(frozen=True)
class Sample:
    """One input. Its leading axes (time, or height and width) may vary in length; any others are channels."""

    values: Any
    segments: Segments
    is_blank: bool = False
    """Whether the modality can tell that there is nothing in it, as with silence."""

    def __post_init__(self) -> None:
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
        return tuple(self.values.shape[self.segments.ids.ndim :])

    @property
    def _bytes(self) -> int:
        return int(self.values.nbytes)

    @property
    def _is_finite(self) -> bool:
        return self.values.dtype.kind != "f" or bool(np.isfinite(self.values).all())


def shifted(window: Sample, start: float) -> Sample:
    """A sequence that begins there. In float32, the times of a day-long recording would be off by most of a frame."""
    places = window.segments.places.astype(np.float64) + start
    return replace(window, segments=replace(window.segments, places=places)) if start else window


def scaled(sample: Sample, scale: float) -> Sample:
    """A grid of values at a lower resolution, under the same segments."""
    from PIL import Image  # A text model never loads it.

    values, ids = np.asarray(sample.values), np.asarray(sample.segments.ids)
    height, width = (max(1, round(side * scale)) for side in ids.shape)
    planes = values.reshape(*ids.shape, -1).transpose(2, 0, 1).astype(np.uint8 if values.dtype == np.uint8 else "f4")
    small = [np.asarray(Image.fromarray(each).resize((width, height), Image.Resampling.BICUBIC)) for each in planes]
    rows, columns = (
        (np.arange(new) * old + old // 2) // new for old, new in zip(ids.shape, small[0].shape, strict=True)
    )
    segments = Segments(ids[np.ix_(rows, columns)], np.asarray(sample.segments.places), sample.segments.unit)
    return Sample(np.stack(small, axis=2).reshape(height, width, *values.shape[2:]), segments, sample.is_blank)


def check_values(sample: Sample, channels: tuple[int, ...] | None) -> None:
    """Refuse what would otherwise fail deep inside the model, with no word of which input it was."""
    if not isinstance(sample, Sample):
        raise HaltwiseError(f"the modality's read gave a {type(sample).__name__}; it must return a haltwise.Sample.")
    if channels is not None and sample.channels != channels:
        ours, theirs = (" x ".join(map(str, shape)) or "no" for shape in (sample.channels, channels))
        raise HaltwiseError(f"this input has {ours} channels, but the training inputs have {theirs}.")
    if not sample._is_finite:
        raise HaltwiseError("this input holds NaN or infinite values. Fill them in, or leave it out.")
