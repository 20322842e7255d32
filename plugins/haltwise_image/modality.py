"""Reads an image into a square of pixels, and cuts it into tiles."""

import random
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, final

import numpy as np
import PIL.Image
import torch
from pydantic import Field
from torchvision.transforms import v2

import haltwise
from haltwise_image.decoding import IMAGE_SUFFIXES, open_image

_FITTED_IMAGES = 500
_LARGEST_DEFAULT_SIZE = 64
_RANGE_SLACK = 1e-3


@final
class Image(haltwise.Modality):
    """Image files, PIL images, arrays and tensors."""

    default_encoder = "image_conv"
    suffixes = IMAGE_SUFFIXES
    columns = ("image", "image_path", "img")

    class Options(haltwise.Options):
        size: int | None = Field(default=None, ge=2, le=2048)
        """Each image is scaled, whole, to this square. By default the training images' usual side, up to 64."""
        channels: Literal[1, 3] | None = None
        """By default 1 if the training images are grey, and else 3."""
        segment_px: int | None = Field(default=16, ge=1)
        """The side of a tile that halts together, after scaling; null halts the image as a whole."""
        flip: bool = False
        """In training, mirror half of the images. Off, because it would change digits and letters."""
        shift: float = Field(default=0.06, ge=0, lt=0.5)
        """In training, move an image by up to this share of its side."""
        crop: float = Field(default=1.0, gt=0, le=1)
        """In training, zoom in on as little as this share of the area."""
        erase: float = Field(default=0.0, ge=0, le=1)
        """In training, the chance that a rectangle is blanked."""

    options: Options
    _range: Sequence[float] | None = None

    @classmethod
    def recognises(cls, source: object) -> bool:
        if isinstance(source, np.ndarray | torch.Tensor):
            return source.ndim in (2, 3)
        return isinstance(source, PIL.Image.Image) or super().recognises(source)

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        probed = random.Random(0).sample(range(len(sources)), min(len(sources), _FITTED_IMAGES))
        self._range = _normalised_range(sources, probed)
        sides, means, squares, is_grey = [], [], [], True
        for index in probed:
            image = self.decode(sources[index])
            pixels = np.asarray(image.resize((32, 32), PIL.Image.Resampling.NEAREST).convert("RGB")) / 255
            sides.append(max(image.size))
            means.append(pixels.mean())
            squares.append(np.square(pixels).mean())
            is_grey &= bool((pixels == pixels[..., :1]).all())
        mean = float(np.mean(means))
        return {
            "size": self.options.size or max(2, min(statistics.median_low(sides), _LARGEST_DEFAULT_SIZE)),
            "channels": self.options.channels or (1 if is_grey else 3),
            "mean": mean,
            "std": max(float(np.mean(squares)) - mean**2, 1e-4) ** 0.5,
            "range": self._range,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._facts = {key: state[key] for key in ("size", "channels", "mean", "std")}
        self._size, self._range = state["size"], state["range"]
        self._mode = "L" if state["channels"] == 1 else "RGB"
        self._zoom = v2.RandomResizedCrop(self._size, scale=(self.options.crop, 1))

    def encoder_options(self) -> dict[str, Any]:
        return self._facts

    def decode(self, source: Any) -> PIL.Image.Image:
        if self._range is not None and not (isinstance(source, PIL.Image.Image) and "haltwise" in source.info):
            if not _is_float_array(source):
                raise haltwise.HaltwiseError("this model was trained on normalised tensors, and reads only those.")
            low, high = self._range
            image = open_image(((source - low) / (high - low)).clip(0, 1))
            image.info["haltwise"] = "scaled"  # So that `read` accepts what this returns.
            return image
        return open_image(source.path if isinstance(source, haltwise.Excerpt) else source)

    def read(self, source: Any) -> haltwise.Sample:
        image, size = self.decode(source), self._size
        scale = (image.height / size, image.width / size)
        if image.size != (size, size):
            image = image.resize((size, size), PIL.Image.Resampling.BILINEAR, reducing_gap=3)
        pixels = np.array(image if image.mode == self._mode else image.convert(self._mode)).reshape(size, size, -1)
        return haltwise.Sample(
            torch.from_numpy(pixels), haltwise.tiles(size, size, self.options.segment_px, scale=scale)
        )

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        """Uses torchvision's kernels directly: on small images, its transform objects cost more than the model."""
        options, size, kernels = self.options, self._size, v2.functional
        pixels = sample.values.permute(2, 0, 1)
        if options.crop < 1:
            pixels = self._zoom(pixels)
        if reach := round(options.shift * size):
            top, left = random.randint(-reach, reach), random.randint(-reach, reach)
            pixels = kernels.crop_image(pixels, top, left, size, size)
        if options.flip and random.random() < 0.5:
            pixels = kernels.horizontal_flip_image(pixels)
        if random.random() < options.erase:
            height, width = (random.randint(1, max(1, size // 2)) for _ in range(2))
            top, left = random.randint(0, size - height), random.randint(0, size - width)
            pixels = kernels.erase_image(pixels, top, left, height, width, pixels.new_zeros(()))
        return haltwise.Sample(pixels.permute(1, 2, 0), sample.segments)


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
        low, high = min(low, float(source.min())), max(high, float(source.max()))
    return (low, high) if high - low > 1 + _RANGE_SLACK else None
