"""An image's objects as the readers give them, and their mending once the image's size is known."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, final

import haltwise
from haltwise_detection.outlines import Outline

Corners = tuple[float, float, float, float]


@final
@dataclass(frozen=True, slots=True)
class Box:
    corners: Corners
    """`x0, y0, x1, y1`."""
    label: str
    label_id: int | None = None
    """The user's own, where the format has one."""
    is_crowd: bool = False
    """A region of many objects, in which a detection is neither right nor wrong."""
    where: str | None = None
    is_difficult: bool = False
    """One object that need not be found. Unlike a crowd, it excuses only the detections that match it."""
    outline: Outline | None = field(default=None, compare=False)
    """It is read only for segmentation."""

    @property
    def is_optional(self) -> bool:
        return self.is_crowd or self.is_difficult


@final
@dataclass(frozen=True, slots=True)
class Objects:
    boxes: tuple[Box, ...]
    is_relative: bool = False
    """Whether corners are shares of the width and height, rather than pixels."""
    declared_size: tuple[float, float] | None = None
    """The width and height that the annotations claim, if they claim any."""
    image: str = field(default="", compare=False)
    """Its file, for messages."""
    declared_labels: frozenset[str] = field(default=frozenset(), compare=False)
    """The data set's list of its classes, in a format whose boxes have no `label_id`."""


@final
@dataclass(frozen=True, slots=True)
class Unlabelled:
    """Stands for the target in prediction, so that results can be written with the ids of the file they are for."""

    label_ids: Mapping[str, int | None]


def as_objects(target: Any) -> Objects:
    """A reader's target, or a Dataset's in torchvision's style: a dict of `boxes` (xyxy), `labels` and `iscrowd`."""
    if isinstance(target, Objects):
        return target
    if not (isinstance(target, Mapping) and {"boxes", "labels"} <= target.keys()):
        raise haltwise.HaltwiseError(
            f"detection needs boxes, but a target is {str(target)[:40]!r}. Give COCO, Pascal VOC or YOLO files, or in "
            "Python a dict of 'boxes' (x0, y0, x1, y1) and 'labels'."
        )
    corners, labels = _listed(target["boxes"]), _listed(target["labels"])
    crowds, difficult = (_listed(target.get(key, [False] * len(labels))) for key in ("iscrowd", "difficult"))
    try:
        rows = list(zip(corners, labels, crowds, difficult, strict=True))
        return Objects(
            tuple(
                Box(
                    (float(x0), float(y0), float(x1), float(y1)),
                    str(label),
                    _id_of(label),
                    bool(crowd),
                    None,
                    bool(hard),
                )
                for (x0, y0, x1, y1), label, crowd, hard in rows
            )
        )
    except (TypeError, ValueError) as error:
        raise haltwise.HaltwiseError(f"a target needs four numbers and one label for each box: {error}.") from error


def rotated(corners: Corners, degrees: float) -> Corners:
    """The upright box round one that is turned about its middle."""
    if not degrees % 180:
        return corners
    haltwise.notice("a rotated box was read as the upright box round it.")
    x0, y0, x1, y1 = corners
    cos, sin = (abs(round(turn(math.radians(degrees)), 12)) for turn in (math.cos, math.sin))
    across, down = ((x1 - x0) * cos + (y1 - y0) * sin) / 2, ((x1 - x0) * sin + (y1 - y0) * cos) / 2
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    return x - across, y - down, x + across, y + down


def as_number(value: Any) -> float:
    """NaN for anything that is no finite number."""
    try:
        return float(value) if not isinstance(value, bool) and math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _id_of(label: object) -> int | None:
    return label if isinstance(label, int) else None


def in_pixels(objects: Objects, width: int, height: int) -> Objects:
    """Boxes that have an area, inside an upright image of this size."""
    with haltwise.checking(objects.image) if objects.image else nullcontext():
        _check_declared_size(objects, width, height)
    _check_unit(objects, width, height)
    across, down = (width, height) if objects.is_relative else (1, 1)
    kept = []
    for box in objects.boxes:
        if not all(map(math.isfinite, box.corners)):
            raise haltwise.HaltwiseError(f"a box of {box.label!r} has the corners {box.corners}. Mend or remove it.")
        x0, y0, x1, y1 = (value * scale for value, scale in zip(box.corners, (across, down) * 2, strict=True))
        clipped = (max(x0, 0.0), max(y0, 0.0), min(x1, float(width)), min(y1, float(height)))
        if x1 <= x0 or y1 <= y0:
            haltwise.notice("a box with no area was dropped.", where=box.where)
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            haltwise.notice("a box that lies outside its image was dropped.", where=box.where)
        else:
            if max(-x0, -y0, x1 - width, y1 - height) > 0.01:  # Less than that is the rounding of a text format.
                haltwise.notice("a box that reaches past its image was clipped.", where=box.where)
            kept.append(replace(box, corners=clipped))
    return Objects(tuple(kept))


def _check_unit(objects: Objects, width: int, height: int) -> None:
    values = [value for box in objects.boxes for value in box.corners]
    looks_relative = any(value % 1 for value in values) and max(values) < 2
    if looks_relative and min(width, height) > 16 and not objects.is_relative:
        raise haltwise.HaltwiseError(
            "every box lies within the image's first two pixels, so they look like shares of its size. Give pixels."
        )


def _check_declared_size(objects: Objects, width: int, height: int) -> None:
    """Tools often write a wrong size beside right boxes. Boxes that fit only the declared size are another matter."""
    if objects.declared_size in (None, (width, height)):
        return
    declared_width, declared_height = objects.declared_size
    is_turned = objects.declared_size == (height, width)
    right = max((box.corners[2] for box in objects.boxes), default=0)
    bottom = max((box.corners[3] for box in objects.boxes), default=0)
    if (right > width + 1 or bottom > height + 1) and right <= declared_width + 1 and bottom <= declared_height + 1:
        cause = "before its EXIF rotation" if is_turned else "before it was scaled"
        raise haltwise.HaltwiseError(
            f"the image is {width}x{height}, but its boxes are for {declared_width:g}x{declared_height:g}, perhaps "
            f"drawn {cause}. Export the annotations again for this image."
        )
    haltwise.notice(
        "an image's size differs from the annotated one, so its boxes may be misplaced. They were read in the pixels "
        "of the upright image; look at them with `haltwise data check`."
    )


def tile_contents(objects: Objects, tiles: Sequence[Sequence[float]]) -> list[str]:
    """The class of the smallest object whose centre is in each tile; else whether an object covers the tile's own."""
    boxes = sorted(objects.boxes, key=lambda box: (box.corners[2] - box.corners[0]) * (box.corners[3] - box.corners[1]))

    def holds_centre(outer: Sequence[float], inner: Sequence[float]) -> bool:
        return all(outer[axis] <= (inner[axis] + inner[axis + 2]) / 2 < outer[axis + 2] for axis in (0, 1))

    return [
        next((f"centre of {box.label}" for box in boxes if holds_centre(tile, box.corners)), None)
        or ("rest of an object" if any(holds_centre(box.corners, tile) for box in boxes) else "background")
        for tile in tiles
    ]
