"""From a mask as it is given, in a file, in memory or as outlines, to the name of each pixel's class."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageOps

import haltwise
from haltwise_detection.outlines import filled
from haltwise_detection.targets import Objects, in_pixels
from haltwise_runtime.masks import Classes, Mask, at_shape

BACKGROUND = "background"
MOST_CLASSES = 255  # The last value of a byte is for a pixel whose class is not known.
VOID = 255
_COLOURED = 1 << 24


@final
@dataclass(frozen=True, slots=True)
class MaskFile:
    path: Path
    names: Mapping[int, str]
    """By `value_of` a colour, or by grey level or palette index."""
    by_colour: bool = False
    """Whether the names are for a palette's colours, and not for its indices."""


class Regions(NamedTuple):
    """Each pixel holds an index in `names`, where `None` stands for no known class."""

    pixels: NDArray[Any]
    names: Sequence[str | None]
    declared: Sequence[str] = ()  # The data set's own list of its classes, in its order.
    colours: Mapping[str | None, int] = {}  # Of a palette's indices.


@final
@dataclass(frozen=True, slots=True)
class Truth:
    """A checked target, packed so that a data set's masks fit in memory."""

    packed: bytes
    shape: tuple[int, ...]
    source_shape: tuple[int, int]

    @staticmethod
    def of(classes: Classes, source_shape: tuple[int, int]) -> "Truth":
        return Truth(zlib.compress(classes.tobytes(), 1), classes.shape, source_shape)

    @property
    def classes(self) -> Classes:
        return np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(self.shape)


def value_of(red: Any, green: Any, blue: Any) -> Any:
    """A grey has its level, so that a mask means the same in grey as in colour."""
    return np.where((red == green) & (green == blue), red, _COLOURED + (red << 16) + (green << 8) + blue)


def regions_of(target: Any, shape: tuple[int, int]) -> Regions:
    """`shape` is the image's, which only outlines need."""
    if isinstance(target, Objects):
        return _drawn(in_pixels(target, shape[1], shape[0]), shape)
    if isinstance(target, MaskFile):
        return _read(target)
    given, names = (target.get("mask"), target.get("labels", ())) if isinstance(target, Mapping) else (target, ())
    if isinstance(given, PIL.Image.Image):
        return _of_image(given, dict(enumerate(map(str, names))))
    values = np.asarray(given.classes if isinstance(given, Mask) else given).squeeze()
    if values.ndim != 2 or values.dtype.kind not in "biuf" or (values % 1).any():
        raise haltwise.HaltwiseError(
            f"segmentation needs a mask, but a target is {str(target)[:40]!r}. Give PNG masks, COCO or YOLO polygons, "
            "or in Python a whole number for each pixel, shaped (height, width)."
        )
    return _named(values.astype(np.int64), dict(enumerate(map(str, names))))


def _read(file: MaskFile) -> Regions:
    try:
        with PIL.Image.open(file.path) as image:
            if image.format == "JPEG":
                raise haltwise.HaltwiseError(f"its mask {file.path} is a JPEG, which blurs the classes. Export PNGs.")
            return _of_image(ImageOps.exif_transpose(image), file.names, by_colour=file.by_colour)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise haltwise.HaltwiseError(f"its mask {file.path} cannot be read ({error}). Export it again.") from error


def _of_image(image: PIL.Image.Image, names: Mapping[int, str], *, by_colour: bool = False) -> Regions:
    if image.mode == "L" or image.mode.startswith(("I", "F")):
        return _named(np.asarray(image, np.int64), names)
    *channels, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    colours = np.where(alpha > 0, value_of(*channels), 0)  # A painted layer is clear where nothing was marked.
    if image.mode != "P" or by_colour:
        return _named(colours, names)
    indices, firsts = np.unique(np.asarray(image), return_index=True)
    shades = colours.flat[firsts].tolist()
    if max(shades) < _COLOURED and len(set(shades)) == len(shades):  # As an optimiser leaves a grey mask.
        return _named(colours, names)
    regions = _named(np.asarray(image), names)
    return regions._replace(colours=dict(zip(regions.names, shades, strict=False)) if len(indices) > 1 else {})


def _named(values: NDArray[Any], names: Mapping[int, str]) -> Regions:
    distinct = np.unique(values)
    if len(distinct) > MOST_CLASSES:
        raise haltwise.HaltwiseError(
            f"its mask has {len(distinct):,} values, and there can be {MOST_CLASSES} classes. If its edges were "
            "smoothed or it was scaled, export it again with one value for each class."
        )
    unnamed = (f"#{each - _COLOURED:06x}" if each >= _COLOURED else str(each) for each in distinct.tolist())
    found = [
        None if each < 0 else names.get(each, plain) for each, plain in zip(distinct.tolist(), unnamed, strict=True)
    ]
    return Regions(distinct.searchsorted(values).astype(np.uint8), found, list(names.values()))


def _drawn(objects: Objects, shape: tuple[int, int]) -> Regions:
    """Smaller objects lie on top."""
    pixels, names = np.zeros(shape, np.uint16), list[str | None]([BACKGROUND])
    for box in sorted(
        objects.boxes, key=lambda box: (box.corners[0] - box.corners[2]) * (box.corners[3] - box.corners[1])
    ):
        if box.outline is None:
            haltwise.notice("an object has a box but no outline, so its pixels do not count.", where=box.where)
            x0, y0, x1, y1 = map(round, box.corners)
            pixels[y0:y1, x0:x1] = len(names)
        else:
            with haltwise.checking(box.where or ""):
                pixels[filled(box.outline, shape)] = len(names)
        names.append(None if box.outline is None else box.label)
    return Regions(pixels, names)


def classes_of(regions: Regions, indices: Mapping[str | None, int], shape: tuple[int, ...]) -> Classes:
    table = np.array([indices.get(each, VOID) for each in regions.names], np.uint8)
    return np.asarray(table[at_shape(regions.pixels, shape)])
