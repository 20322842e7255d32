"""The outline of an object, as COCO and YOLO files give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

import haltwise

_FURTHEST = 2  # In sides of the image. pycocotools walks along every edge, however long.


@final
@dataclass(frozen=True, slots=True)
class Polygons:
    points: tuple[NDArray[np.float64], ...]  # For each polygon: point, x and y.
    is_relative: bool = False

    @property
    def corners(self) -> tuple[float, float, float, float]:
        (x0, y0), (x1, y1) = (ends(np.concatenate(self.points), axis=0).tolist() for ends in (np.min, np.max))
        return x0, y0, x1, y1


@final
@dataclass(frozen=True, slots=True)
class Runs:
    """The lengths of runs outside and inside in turn, down each column."""

    lengths: NDArray[np.int64]
    shape: tuple[int, int]

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return 0, 0, self.shape[1], self.shape[0]

    @property
    def area(self) -> int:
        return int(self.lengths[1::2].sum())

    def filled(self) -> NDArray[np.bool_]:
        return np.resize([False, True], len(self.lengths)).repeat(self.lengths).reshape(self.shape, order="F")


Outline = Polygons | Runs


def coco_outline(given: Any) -> Outline | None:
    """From an annotation's `segmentation`."""
    try:
        if isinstance(given, dict):
            (height, width), counts = map(int, given["size"]), given["counts"]
            lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
            if lengths.min() < 0 or lengths.sum() != height * width:
                raise ValueError("the runs do not fill their size")
            return Runs(lengths, (height, width))
        listed = [given] if given and not isinstance(given[0], list) else given or ()
        return polygons(listed)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise haltwise.HaltwiseError(
            "its 'segmentation' is neither lists of x and y, nor run lengths that fill their 'size'. Export it again."
        ) from error


def polygons(listed: Sequence[Sequence[float]], *, is_relative: bool = False) -> Polygons | None:
    points = tuple(found for each in listed if len(found := np.array(each, np.float64).reshape(-1, 2)) > 2)
    if not all(np.isfinite(each).all() for each in points):
        raise ValueError("a point is not finite")
    return Polygons(points, is_relative) if points else None


def _unpacked(text: str) -> list[int]:
    """Five bits a character, and from the fourth on, less the length two before. pycocotools trusts these blindly."""
    lengths, value, shift = list[int](), 0, 0
    for code in (ord(each) - 48 for each in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            lengths.append(value - (bool(code & 16) << shift) + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths


def as_runs(outline: Outline, shape: tuple[int, int]) -> Runs:
    if isinstance(outline, Runs):
        if outline.shape != shape:
            sizes = (*outline.shape[::-1], *shape[::-1])
            raise haltwise.HaltwiseError(
                "its 'segmentation' is for {}x{} pixels, but the image has {}x{}. Export it again.".format(*sizes)
            )
        return outline
    sides = np.array(shape[::-1])
    scaled = (each * sides if outline.is_relative else each for each in outline.points)
    near = [each.clip(-_FURTHEST * sides, _FURTHEST * sides).ravel().tolist() for each in scaled]
    return Runs(np.array(_unpacked(coco_mask.merge(coco_mask.frPyObjects(near, *shape))["counts"].decode())), shape)
