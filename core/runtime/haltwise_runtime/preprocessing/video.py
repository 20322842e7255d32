"""Reads a clip into a few small frames, and cuts it into tiles in space and time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, final

import av
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.numpyfiles import untensored
from haltwise_runtime.preprocessing.base import Preprocessor
from haltwise_runtime.preprocessing.sound.tracks import SELF_CONTAINED
from haltwise_runtime.samples import Sample, tubes

_USUAL_FRAME_S = 0.04
_MOST_FRAMES_A_SECOND = 240


@final
@dataclass(frozen=True)
class Clip:
    """The frames that the model sees, and the source's own size."""

    frames: NDArray[np.uint8]
    width: int
    height: int
    length: float
    unit: str


@final
class VideoPreprocessor(Preprocessor):
    suffixes = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".wmv")
    adjustable = ("max_seconds",)

    class Options(base.Options):
        size: int = Field(default=64, ge=2, le=512)
        """Each frame is scaled, whole, to this square."""
        frames: int = Field(default=8, ge=1, le=256)
        """How many are taken from a clip, however long it is."""
        segment_px: int | None = Field(default=16, ge=1)
        """The side of a tile that halts together, after scaling; null takes whole frames."""
        segment_frames: int | None = Field(default=4, ge=1)
        """For how many of those frames it does so; null for all."""
        max_seconds: float = Field(default=60, gt=0)
        """A longer clip is refused."""

    options: Options

    def decode(self, source: Any) -> Clip:
        if isinstance(source, Clip):
            return source
        return self._of_file(Path(source)) if isinstance(source, str | os.PathLike) else self._of_array(source)

    def read(self, source: Any) -> Sample:
        clip, options = self.decode(source), self.options
        count, side, sizes = options.frames, options.size, (options.segment_frames, options.segment_px)
        scale = clip.length / count, clip.height / side, clip.width / side
        return Sample(clip.frames, tubes(count, side, side, *sizes, unit=clip.unit, scale=scale))

    def _moments(self, length: float) -> NDArray[Any]:
        """The middles of equal stretches."""
        return (np.arange(self.options.frames) + 0.5) * length / self.options.frames

    def _of_array(self, source: Any) -> Clip:
        array, side = np.asarray(untensored(source)), self.options.size
        if array.ndim != 4 or array.shape[3] != 3 or array.dtype != np.uint8 or not array.size:
            raise HaltwiseError(
                f"a video is a file, or bytes shaped (frame, height, width, 3); got {array.dtype} of {array.shape}."
            )
        chosen = map(PIL.Image.fromarray, array[self._moments(len(array)).astype(int)])
        frames = np.stack([np.asarray(each.resize((side, side), PIL.Image.Resampling.BILINEAR)) for each in chosen])
        return Clip(frames, array.shape[2], array.shape[1], len(array), "frame")

    def _of_file(self, path: Path) -> Clip:
        """Every frame is decoded, because a header may lack the length and a seek may miss."""
        try:
            with path.open("rb", buffering=0) as file, open(file.fileno(), "rb", 0, closefd=False) as nameless:
                shown = list(self._shown(nameless, path))
        except av.FFmpegError as error:
            raise HaltwiseError(
                f"{path}: is corrupt, cut short, or no video in a known format, such as MP4."
            ) from error
        except OSError as error:
            raise HaltwiseError(f"{path}: cannot be read: {error.strerror}.") from error
        if not shown:
            raise HaltwiseError(f"{path}: holds no frame that can be decoded. Replace it.")
        times, frames, sizes = zip(*shown, strict=True)
        length = times[-1] + (float(np.median([b - a for a, b in pairwise(times)] or 0)) or _USUAL_FRAME_S)
        chosen = np.searchsorted(times, self._moments(length), side="right") - 1
        return Clip(np.stack([frames[index] for index in chosen]), sizes[0][0], sizes[0][1], length, "second")

    def _shown(self, file: Any, path: Path) -> Iterator[tuple[float, NDArray[Any], tuple[int, int]]]:
        """Each frame's time from the first, its small pixels and its own size, upright as a player shows it."""
        side, limit, first = self.options.size, self.options.max_seconds, None
        with av.open(file, "r", container_options=dict(SELF_CONTAINED), metadata_errors="replace") as container:
            pictures = (s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic)
            if (stream := next(pictures, None)) is None:
                raise HaltwiseError(f"{path}: has no video track. For its sound, set modality=audio.")
            stated = float((stream.duration or 0) * (stream.time_base or 0))
            for index, frame in enumerate(container.decode(stream)):
                time = index * _USUAL_FRAME_S if frame.time is None else frame.time
                first = time if first is None else first
                if max(stated, time - first, index / _MOST_FRAMES_A_SECOND) > limit:
                    raise HaltwiseError(f"{path}: is longer than modality.max_seconds, {limit:g}. Cut it into clips.")
                turns, size = round(frame.rotation / 90), (frame.width, frame.height)
                pixels = frame.to_ndarray(width=side, height=side, format="rgb24", interpolation="AREA")
                yield time - first, np.rot90(pixels, turns), size[::-1] if turns % 2 else size
