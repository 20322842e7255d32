"""Images as a modality: their usual size, scale and statistics."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, final

import numpy as np
import PIL.Image
import torch
from PIL import ImageOps

import haltwise
from haltwise_image.augmentation import Augmentation, augment
from haltwise_runtime.preprocessing.image import ImagePreprocessor, Side, as_pixels, is_float_array
from haltwise_runtime.preprocessing.levels import fit_levels, on_scale
from haltwise_runtime.preprocessing.pictures import is_deep, open_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FITTED_IMAGES = 500
_DRAWN_PX = 2000
_RANGE_SLACK = 1e-3


@final
class Image(haltwise.NumpyModality):
    """Image files, PIL images, arrays and tensors."""

    Preprocessor = ImagePreprocessor
    default_encoder = "image_conv"
    columns = ("image", "image_path", "img")
    is_scalable = True

    class Options(Augmentation, ImagePreprocessor.Options):
        size_limits: tuple[Side, Side] = (2, 64)
        """The least and the most that the default size may be."""
        channels: Literal[1, 3] | None = None
        """By default 1 if the training images are grey, and else 3."""

    options: Options
    preprocessor: ImagePreprocessor

    @classmethod
    def recognises(cls, source: object) -> bool:
        if isinstance(source, np.ndarray | torch.Tensor):
            is_grey = source.ndim == 2 and (source.shape[0] == source.shape[1] or "uint" in str(source.dtype))
            return is_grey or source.ndim == 3  # Other matrices are more likely to be series.
        return isinstance(source, PIL.Image.Image) or super().recognises(source)

    def toy_sources(self) -> list[PIL.Image.Image]:
        generator = np.random.default_rng(0)
        if levels := self.preprocessor.levels:
            shares = (generator.random((24, 24 + n), np.float32) for n in range(8))
            return [PIL.Image.fromarray(levels[0] + each * (levels[1] - levels[0])) for each in shares]
        return [PIL.Image.fromarray(generator.integers(0, 256, (24, 24 + n, 3), np.uint8)) for n in range(8)]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        probed = random.Random(0).sample(range(len(sources)), min(len(sources), _FITTED_IMAGES))
        span = None if self.options.levels else _normalised_range(sources, probed)
        self.preprocessor.span, self.preprocessor.keeps_depth = span, True
        sides, thumbnails = [], []

        def images() -> Iterator[PIL.Image.Image]:
            for index in probed:
                yield (image := self.decode(sources[index]))
                sides.append(max(image.size))
                thumbnails.append(image.resize((32, 32), PIL.Image.Resampling.NEAREST))

        fitted = fit_levels(images(), are_tensors=is_float_array(sources[probed[0]]))
        self.preprocessor.levels = levels = self.options.levels or fitted
        means, squares, is_grey = [], [], True
        for thumbnail in thumbnails:
            image = on_scale(thumbnail, levels) if levels and is_deep(thumbnail) else open_image(thumbnail)
            pixels = as_pixels(image, "RGB").astype(float) / 255
            means.append(pixels.mean())
            squares.append(np.square(pixels).mean())
            is_grey &= bool((pixels == pixels[..., :1]).all())
        mean = float(np.mean(means))
        least_variance = 1e-8 if levels else 1e-4  # One hot pixel may have stretched the scale.
        return {
            "size": self.options.size or sorted([*self.options.size_limits, statistics.median_low(sides)])[1],
            "channels": self.options.channels or (1 if is_grey else 3),
            "mean": mean,
            "std": max(float(np.mean(squares)) - mean**2, least_variance) ** 0.5,
            "range": span,
            **({"levels": levels} if levels else {}),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._facts = {key: state[key] for key in ("channels", "mean", "std")} | {"size": self.preprocessor.size}

    def encoder_options(self) -> dict[str, Any]:
        return self._facts

    def finest_segments(self, stride: int) -> dict[str, Any]:
        return {"segment_px": stride}

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        return augment(sample, self.options)

    def draw(self, source: Any, axes: "Axes") -> None:
        image = self.preprocessor.seen(source)
        shown = ImageOps.contain(image, (_DRAWN_PX, _DRAWN_PX)) if max(image.size) > _DRAWN_PX else image
        axes.imshow(shown.convert("RGB"), extent=(0, image.width, image.height, 0))
        axes.set_axis_off()


def _normalised_range(sources: Sequence[Any], probed: Sequence[int]) -> tuple[float, float] | None:
    """The span of float arrays that lie outside 0..1, as those of a Dataset with its own normalisation do."""
    low, high = 0.0, 1.0
    for index in probed:
        if not is_float_array(source := sources[index]):
            return None
        if source.ndim == 2 or 1 in source.shape:
            return None  # Deep grey, which has a scale of its own.
        low, high = min(low, float(source.min())), max(high, float(source.max()))
    return (low, high) if high - low > 1 + _RANGE_SLACK else None
