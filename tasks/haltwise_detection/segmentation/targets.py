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
from haltwise_detection.outlines import Polygons, Runs, as_runs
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
    declared: Mapping[str, str] = {}  # The data set's own names for its values, in its order.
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
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise haltwise.HaltwiseError(
            f"segmentation needs a mask, but a target is {str(given)[:40]!r}. Give a folder with PNG masks, COCO or "
            "YOLO polygons, or in Python a whole number for each pixel, shaped (height, width)."
        )
    return _named(values, dict(enumerate(map(str, names))))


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
        return _named(np.asarray(image), names)
    *channels, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    colours = np.where(alpha > 0, value_of(*channels), 0)  # A painted layer is clear where nothing was marked.
    if not colours.any() and not alpha.all():  # It was painted in black.
        return _named(alpha, names)
    if image.mode != "P" or by_colour:
        return _named(colours, names)
    shades = colours.flat[np.unique(np.asarray(image), return_index=True)[1]].tolist()
    palette = value_of(*np.reshape(image.getpalette() or [], (-1, 3)).T)
    if 0 < palette.max() < _COLOURED and (not names or {*shades} <= {*names, VOID}):  # As optimisers leave grey masks.
        return _named(colours, names)
    regions = _named(np.asarray(image), names)
    return regions._replace(colours=dict(zip(regions.names, shades, strict=True)) if len(shades) > 1 else {})


def _named(values: NDArray[Any], names: Mapping[int, str]) -> Regions:
    distinct = np.unique(values)
    if len(distinct) > MOST_CLASSES + 1 or (distinct % 1).any():
        raise haltwise.HaltwiseError(
            f"its mask has {len(distinct):,} values, and must have a whole number or a colour for each of at most "
            f"{MOST_CLASSES} classes. If its edges were smoothed or it was scaled, export it again without that."
        )
    found = [None if each < 0 else names.get(each, _plain(each)) for each in map(int, distinct)]
    return Regions(distinct.searchsorted(values).astype(np.uint8), found, {_plain(n): names[n] for n in names})


def _plain(value: int) -> str:
    return f"#{value - _COLOURED:06x}" if value >= _COLOURED else str(value)


def _drawn(objects: Objects, shape: tuple[int, int]) -> Regions:
    """Smaller objects lie on top."""
    pixels, drawn = np.zeros(shape, np.uint16), list[tuple[Runs, str | None]]()
    for box in objects.boxes:
        if box.outline is None:
            haltwise.notice("an object has a box but no outline, so its pixels do not count.", where=box.where)
        with haltwise.checking(box.where or ""):
            outline = box.outline or Polygons((np.array(box.corners)[[[0, 1], [2, 1], [2, 3], [0, 3]]],))
            drawn.append((as_runs(outline, shape), box.label if box.outline else None))
    drawn.sort(key=lambda each: -each[0].area)
    for number, (runs, _) in enumerate(drawn, start=1):
        pixels[runs.filled()] = number
    return Regions(pixels, [BACKGROUND, *(label for _, label in drawn)])


def classes_of(regions: Regions, indices: Mapping[str | None, int], shape: tuple[int, ...]) -> Classes:
    table = np.array([indices.get(each, VOID) for each in regions.names], np.uint8)
    return np.asarray(table[at_shape(regions.pixels, shape)])
