"""The one scale under which a model sees deep grey images: thermal, medical or microscopic."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from haltwise_runtime.errors import notice
from haltwise_runtime.preprocessing.pictures import is_deep

_NO_DATA = 1e30  # Rasters mark a missing value with NaN, or with the lowest float.
_MARGIN = 2  # In spans of the scale. Warmer or brighter inputs than training's keep their levels this far.


def fit_levels(images: Iterable[Image.Image], *, are_tensors: bool) -> tuple[float, float] | None:
    """The values of black and white. `None` where 8 bits of the usual range serve the images well."""
    low, high, white, has_plain = np.inf, -np.inf, 1, False
    for image in images:
        if not is_deep(image):
            has_plain = True
        elif len(values := (values := np.asarray(image, np.float32))[_is_known(values)]):
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            white = max(white, 1 if image.mode == "F" else 65_535)
    # Photographs that were saved at more bits, or turned into floats, mean what the 8-bit ones do.
    is_usual = (has_plain or are_tensors) and 0 <= low <= high <= 1.001 * white and high - low > white / 4
    return None if low > high or is_usual else (low, high if high > low else low + max(1, abs(low)))


def on_scale(image: Image.Image, levels: Sequence[float]) -> Image.Image:
    """A deep image in floats, with black at 0 and white at 255. Nothing is rounded."""
    if not is_deep(image):
        notice("this model's scale is for deep grey images. An 8-bit image is taken to be on it already.")
        return image
    (low, high), values = levels, np.asarray(image, np.float32)
    if not (is_known := _is_known(values)).all():
        notice("pixels with no value, such as NaN, are read as black.")
    shares = (np.where(is_known, values, np.float32(low)) - np.float32(low)) / np.float32(high - low)
    if shares.min() < -_MARGIN or shares.max() > 1 + _MARGIN:
        notice(
            f"values far outside the model's scale, {low:g} to {high:g}, were clipped. "
            "If this image is in another unit, set modality.levels."
        )
    return Image.fromarray(255 * shares.clip(-_MARGIN, 1 + _MARGIN))


def _is_known(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(abs(values) < _NO_DATA)
