"""Reads an image into pixels at the model's size, and cuts it into tiles."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, final

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from PIL import ImageOps
from pydantic import Field, FiniteFloat, field_validator

import haltwise
from haltwise_image.augmentation import Augmentation, augment
from haltwise_image.decoding import IMAGE_SUFFIXES, is_deep, open_image
from haltwise_image.levels import fit_levels, on_scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FITTED_IMAGES = 500
_DRAWN_PX = 2000
_RANGE_SLACK = 1e-3
_LONGEST_STRIP = 16
_Box = tuple[float, float, float, float]
_RESAMPLING: dict[str, dict[str, Any]] = {
    "fast": {"resample": PIL.Image.Resampling.BILINEAR, "reducing_gap": 3},
    "bilinear": {"resample": PIL.Image.Resampling.BILINEAR},
    "bicubic": {"resample": PIL.Image.Resampling.BICUBIC},
}
_Side = Annotated[int, Field(ge=2, le=2048)]


@final
class Image(haltwise.Modality):
    """Image files, PIL images, arrays and tensors."""

    default_encoder = "image_conv"
    suffixes = IMAGE_SUFFIXES
    columns = ("image", "image_path", "img")
    adjustable = ("levels", "frame")
    is_scalable = True

    class Options(Augmentation):
        size: _Side | None = None
        """Each image is scaled, whole, to this square. By default the training images' usual side, within limits."""
        size_limits: tuple[_Side, _Side] = (2, 64)
        """The least and the most that the default size may be."""
        keep_aspect: bool = False
        """Scale the longer side to the size, rather than both."""
        crop: float | None = Field(default=None, gt=0, le=1)
        """If set, and not `keep_aspect`: keep only the middle square, whose side is this share of the shorter side."""
        resample: Literal["fast", "bilinear", "bicubic"] = "fast"
        """How to scale. The first is bilinear, after whole steps of averaging."""
        channels: Literal[1, 3] | None = None
        """By default 1 if the training images are grey, and else 3."""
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
    _range: Sequence[float] | None = None
    _levels: Sequence[float] | None = None
    _keeps_depth = True  # Until it is known that the model has no scale.

    @classmethod
    def recognises(cls, source: object) -> bool:
        if isinstance(source, np.ndarray | torch.Tensor):
            is_grey = source.ndim == 2 and (source.shape[0] == source.shape[1] or "uint" in str(source.dtype))
            return is_grey or source.ndim == 3  # Other matrices are more likely to be series.
        return isinstance(source, PIL.Image.Image) or super().recognises(source)

    def toy_sources(self) -> list[PIL.Image.Image]:
        generator = np.random.default_rng(0)
        if self._levels:
            shares = (generator.random((24, 24 + n), np.float32) for n in range(8))
            return [
                PIL.Image.fromarray(self._levels[0] + each * (self._levels[1] - self._levels[0])) for each in shares
            ]
        return [PIL.Image.fromarray(generator.integers(0, 256, (24, 24 + n, 3), np.uint8)) for n in range(8)]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        probed = random.Random(0).sample(range(len(sources)), min(len(sources), _FITTED_IMAGES))
        self._range, self._keeps_depth = None if self.options.levels else _normalised_range(sources, probed), True
        sides, thumbnails = [], []

        def images() -> Iterator[PIL.Image.Image]:
            for index in probed:
                yield (image := self.decode(sources[index]))
                sides.append(max(image.size))
                thumbnails.append(image.resize((32, 32), PIL.Image.Resampling.NEAREST))

        fitted = fit_levels(images(), are_tensors=_is_float_array(sources[probed[0]]))
        self._levels = self.options.levels or fitted
        means, squares, is_grey = [], [], True
        for thumbnail in thumbnails:
            image = on_scale(thumbnail, self._levels) if self._levels and is_deep(thumbnail) else open_image(thumbnail)
            pixels = _as_pixels(image, "RGB").astype(float) / 255
            means.append(pixels.mean())
            squares.append(np.square(pixels).mean())
            is_grey &= bool((pixels == pixels[..., :1]).all())
        mean = float(np.mean(means))
        least_variance = 1e-8 if self._levels else 1e-4  # One hot pixel may have stretched the scale.
        return {
            "size": self.options.size or sorted([*self.options.size_limits, statistics.median_low(sides)])[1],
            "channels": self.options.channels or (1 if is_grey else 3),
            "mean": mean,
            "std": max(float(np.mean(squares)) - mean**2, least_variance) ** 0.5,
            "range": self._range,
            **({"levels": self._levels} if self._levels else {}),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._size, self._range = self.options.size or state["size"], state["range"]
        self._levels = self.options.levels or state.get("levels")
        self._keeps_depth = self._levels is not None
        self._facts = {key: state[key] for key in ("channels", "mean", "std")} | {"size": self._size}
        self._to_pixel = round if state.get("rounds_crop") else int  # Libraries differ where a margin is odd.
        self._mode = "L" if state["channels"] == 1 else "RGB"

    def encoder_options(self) -> dict[str, Any]:
        return self._facts

    def finest_segments(self, stride: int) -> dict[str, Any]:
        return {"segment_px": stride}

    def decode(self, source: Any) -> PIL.Image.Image:
        if self._range is not None and not (isinstance(source, PIL.Image.Image) and "haltwise" in source.info):
            if not _is_float_array(source):
                raise haltwise.HaltwiseError("this model was trained on normalised tensors, and reads only those.")
            low, high = self._range
            image = open_image(((source - low) / (high - low)).clip(0, 1))
            image.info["haltwise"] = "scaled"  # So that `read` accepts what this returns.
            return image
        source = source.path if isinstance(source, haltwise.Excerpt) else source
        return open_image(source, frame=self.options.frame, keeps_depth=self._keeps_depth)

    def _seen(self, source: Any) -> PIL.Image.Image:
        return on_scale(self.decode(source), self._levels) if self._levels else self.decode(source)

    def read(self, source: Any) -> haltwise.Sample:
        image = self._seen(source)
        (width, height), box = self._scaled(*image.size), self._view(*image.size)
        pixels = _as_pixels(self._resized(image, (width, height), box), self._mode)
        pixels = pixels.astype(np.float32, copy=False) if self._levels else pixels
        scale = ((box[3] - box[1]) / height, (box[2] - box[0]) / width)
        tiles = haltwise.tiles(height, width, self.options.segment_px, scale=scale)
        tiles = replace(tiles, places=tiles.places + torch.tensor(box[:2] * 2)) if any(box[:2]) else tiles
        return haltwise.Sample(torch.from_numpy(pixels), tiles)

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
        shorter = int(self._size / self.options.crop + 1e-6)
        ends = []
        for side in (width, height):
            scaled = int(shorter * side / min(width, height))
            first = self._to_pixel((scaled - self._size) / 2)
            ends.append((first * side / scaled, (first + self._size) * side / scaled))
        return ends[0][0], ends[1][0], ends[0][1], ends[1][1]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        if not self.options.keep_aspect:
            return self._size, self._size
        factor = self._size / max(width, height)
        return max(1, round(width * factor)), max(1, round(height * factor))

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        return augment(sample, self.options)

    def draw(self, source: Any, axes: "Axes") -> None:
        image = self._seen(source)
        shown = ImageOps.contain(image, (_DRAWN_PX, _DRAWN_PX)) if max(image.size) > _DRAWN_PX else image
        axes.imshow(shown.convert("RGB"), extent=(0, image.width, image.height, 0))
        axes.set_axis_off()


def _as_pixels(image: PIL.Image.Image, mode: str) -> NDArray[Any]:
    """(height, width, channel), in bytes unless the image is deep."""
    if is_deep(image):
        return np.asarray(image)[..., None].repeat(len(mode), axis=2)
    return np.array(image if image.mode == mode else image.convert(mode)).reshape(image.height, image.width, -1)


def _is_float_array(source: object) -> bool:
    if isinstance(source, torch.Tensor):
        return source.is_floating_point()
    return isinstance(source, np.ndarray) and source.dtype.kind == "f"


def _normalised_range(sources: Sequence[Any], probed: Sequence[int]) -> tuple[float, float] | None:
    """The span of float arrays that lie outside 0..1, as those of a Dataset with its own normalisation do."""
    low, high = 0.0, 1.0
    for index in probed:
        if not _is_float_array(source := sources[index]):
            return None
        if source.ndim == 2 or 1 in source.shape:
            return None  # Deep grey, which has a scale of its own.
        low, high = min(low, float(source.min())), max(high, float(source.max()))
    return (low, high) if high - low > 1 + _RANGE_SLACK else None
