"""Reads an image into pixels at the model's size, and cuts it into tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, final

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, field_validator

from haltwise_runtime import options as base
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Excerpt
from haltwise_runtime.numpyfiles import untensored
from haltwise_runtime.preprocessing.base import Preprocessor
from haltwise_runtime.preprocessing.levels import on_scale
from haltwise_runtime.preprocessing.pictures import IMAGE_SUFFIXES, is_deep, open_image
from haltwise_runtime.samples import Sample, tiles

_LONGEST_STRIP = 16
_Box = tuple[float, float, float, float]
_RESAMPLING: dict[str, dict[str, Any]] = {
    "fast": {"resample": PIL.Image.Resampling.BILINEAR, "reducing_gap": 3},
    "bilinear": {"resample": PIL.Image.Resampling.BILINEAR},
    "bicubic": {"resample": PIL.Image.Resampling.BICUBIC},
}
Side = Annotated[int, Field(ge=2, le=2048)]


@final
class ImagePreprocessor(Preprocessor):
    suffixes = IMAGE_SUFFIXES
    adjustable = ("levels", "frame")

    class Options(base.Options):
        size: Side | None = None
        """Each image is scaled, whole, to this square. By default the training images' usual side, within limits."""
        keep_aspect: bool = False
        """Scale the longer side to the size, rather than both."""
        crop: float | None = Field(default=None, gt=0, le=1)
        """If set, and not `keep_aspect`: keep only the middle square, whose side is this share of the shorter side."""
        resample: Literal["fast", "bilinear", "bicubic"] = "fast"
        """How to scale. The first is bilinear, after whole steps of averaging."""
        segment_px: int | None = Field(default=16, ge=1)
        """The side of a tile that halts together, after scaling; null halts the image as a whole."""
        levels: tuple[FiniteFloat, FiniteFloat] | None = None
        """The values of black and white in deep grey images. By default the least and the most in training."""
        frame: int | None = Field(default=None, ge=0)
        """Of a file's several frames or pages, the one to read, from 0. By default the first, or a HEIC's main one."""

        @field_validator("levels")
        @classmethod
        def _differ(cls, levels: tuple[float, float] | None) -> tuple[float, float] | None:
            if levels and levels[0] == levels[1]:
                raise ValueError("black and white must differ")
            return levels

    options: Options
    span: Sequence[float] | None = None
    levels: Sequence[float] | None = None
    keeps_depth = True  # Until it is known that the model has no scale.

    def restore(self, state: Mapping[str, Any]) -> None:
        self.size, self.span = self.options.size or state["size"], state["range"]
        self.levels = self.options.levels or state.get("levels")
        self.keeps_depth = self.levels is not None
        self._to_pixel = round if state.get("rounds_crop") else int  # Libraries differ where a margin is odd.
        self._mode = "L" if state["channels"] == 1 else "RGB"

    def decode(self, source: Any) -> PIL.Image.Image:
        if self.span is not None and not (isinstance(source, PIL.Image.Image) and "haltwise" in source.info):
            if not is_float_array(source):
                raise HaltwiseError("this model was trained on normalised tensors, and reads only those.")
            low, high = self.span
            image = open_image(((source - low) / (high - low)).clip(0, 1))
            image.info["haltwise"] = "scaled"  # So that `read` accepts what this returns.
            return image
        source = source.path if isinstance(source, Excerpt) else source
        return open_image(source, frame=self.options.frame, keeps_depth=self.keeps_depth)

    def seen(self, source: Any) -> PIL.Image.Image:
        return on_scale(self.decode(source), self.levels) if self.levels else self.decode(source)

    def read(self, source: Any) -> Sample:
        image = self.seen(source)
        (width, height), box = self._scaled(*image.size), self._view(*image.size)
        pixels = as_pixels(self._resized(image, (width, height), box), self._mode)
        pixels = pixels.astype(np.float32, copy=False) if self.levels else pixels
        scale = ((box[3] - box[1]) / height, (box[2] - box[0]) / width)
        segments = tiles(height, width, self.options.segment_px, scale=scale)
        if any(box[:2]):
            segments = replace(segments, places=segments.places + np.array(box[:2] * 2, np.float32))
        return Sample(pixels, segments)

    def _resized(self, image: PIL.Image.Image, size: tuple[int, int], box: _Box) -> PIL.Image.Image:
        """Scaling all and then cutting rounds as pretrained models' libraries do. A long strip is cut first."""
        how = _RESAMPLING[self.options.resample]
        if box == (0, 0, *image.size):
            return image if image.size == size else image.resize(size, **how)
        if max(image.size) > _LONGEST_STRIP * min(image.size):
            return image.resize(size, box=box, **how)
        across, down = size[0] / (box[2] - box[0]), size[1] / (box[3] - box[1])
        whole = image.resize((round(image.width * across), round(image.height * down)), **how)
        return whole.crop((box[0] * across, box[1] * down, box[2] * across, box[3] * down))

    def _view(self, width: int, height: int) -> _Box:
        """The part that is kept: what scaling the shorter side to whole pixels, and then cutting, would leave."""
        if self.options.crop is None or self.options.keep_aspect:
            return 0, 0, width, height
        shorter = int(self.size / self.options.crop + 1e-6)
        ends = []
        for side in (width, height):
            scaled = int(shorter * side / min(width, height))
            first = self._to_pixel((scaled - self.size) / 2)
            ends.append((first * side / scaled, (first + self.size) * side / scaled))
        return ends[0][0], ends[1][0], ends[0][1], ends[1][1]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        if not self.options.keep_aspect:
            return self.size, self.size
        factor = self.size / max(width, height)
        return max(1, round(width * factor)), max(1, round(height * factor))


def as_pixels(image: PIL.Image.Image, mode: str) -> NDArray[Any]:
    """(height, width, channel), in bytes unless the image is deep."""
    if is_deep(image):
        return np.asarray(image)[..., None].repeat(len(mode), axis=2)
    return np.array(image if image.mode == mode else image.convert(mode)).reshape(image.height, image.width, -1)


def is_float_array(source: object) -> bool:
    return isinstance(array := untensored(source), np.ndarray) and array.dtype.kind == "f"
