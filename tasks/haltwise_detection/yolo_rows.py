"""Reads the rows of YOLO label files. Only all of them together tell a polygon from a box with more after it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, final

import haltwise
from haltwise_detection.layout import listed_lines
from haltwise_detection.targets import Corners

Shape = Literal["box", "polygon"]

_OVERSHOOT = 0.5  # A share this far outside the image is a sloppy box. Further out, it is a number of pixels.
_MARGIN = 0.03  # By which a box may leave its image, or a key point its box.
_MOST_ROWS = 0.9
_HOW = "set data.reader=yolo and data.options.rows"


@final
class Row(NamedTuple):
    where: str
    label_id: float
    values: Sequence[float]


def read_rows(file: Path) -> Iterator[Row]:
    for where, line in listed_lines(file):
        with haltwise.checking(where):
            label_id, *values = map(_number, line.split())
            yield Row(where, label_id, values)


def _number(word: str) -> float:
    try:
        if math.isfinite(value := float(word)):
            return value
    except ValueError:
        pass
    raise haltwise.HaltwiseError(
        "this row holds something that is not a number. Write it like `0 0.5 0.5 0.25 0.1`, with spaces and points."
    )


def guess_shape(rows: Sequence[Row]) -> Shape:
    """What the rows of more than six values are. Those of a tracker or a pose data set all have one length."""
    long = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in long}) != 1:
        return "polygon"

    def most(flags: Iterator[bool], share: float = _MOST_ROWS) -> bool:
        return sum(flags) >= share * len(long)

    boxes = [(_box(row.values), row.values[4:]) for row in long]
    if most(_is_tracked(box, rest) or _has_marked_points(box, rest) for box, rest in boxes):
        return "box"
    points = [_placed(rest[::2], rest[1::2]) for _, rest in boxes]
    if len(long[0].values) % 2 or not most(_holds(box, each) for (box, _), each in zip(boxes, points, strict=True)):
        return "polygon"
    # Were a width and a height the polygon's second corner, it would lie among the others.
    if most((not _holds(_box(row.values), [(row.values[2], row.values[3])]) for row in long), 0.5):
        return "box"
    if most((_fills(box, each) for (box, _), each in zip(boxes, points, strict=True)), 0.5):
        raise haltwise.HaltwiseError(
            f"{long[0].where}: {len(long):,} row(s) could be polygons, or boxes followed by key points. "
            f"To say which, {_HOW} to polygon or box."
        )
    return "polygon"


def unused_part(row: Row, shape: Shape) -> str | None:
    if len(row.values) > 5 and shape == "polygon":
        return "the outlines of rows read as polygons"
    return "what follows the box in a row, such as a confidence, a track id or key points" if row.values[4:] else None


def advice(shape: Shape) -> str:
    return f"If long rows are meant otherwise, {_HOW}={'box' if shape == 'polygon' else 'polygon'}."


def corners(row: Row, shape: Shape, *, is_guess: bool) -> Corners:
    """A confidence may follow a polygon too, but then nothing shows that the row is one."""
    count = len(row.values)
    is_box = count in (4, 5) or (count > 5 and shape == "box")
    if count < 4 or (not is_box and count % 2 and is_guess):
        more = f" If more follows a box or a polygon, {_HOW}." * (count > 5)
        raise haltwise.HaltwiseError(
            f"this row has {count + 1} value(s). Give a class, the centre's x and y, the width and the height.{more}"
        )
    shares = row.values[: 4 if is_box else count - count % 2]
    if not all(-_OVERSHOOT <= value <= 1 + _OVERSHOOT for value in shares):
        raise haltwise.HaltwiseError(
            "this row looks like pixels, but YOLO coordinates run from 0 to 1. Divide them by the image's width and "
            "height." + (f" {advice(shape)}" if not is_box else "")
        )
    return _box(shares) if is_box else (min(shares[::2]), min(shares[1::2]), max(shares[::2]), max(shares[1::2]))


def _box(values: Sequence[float]) -> Corners:
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _is_in_view(box: Corners) -> bool:
    return all(-_MARGIN <= value <= 1 + _MARGIN for value in box)


def _is_tracked(box: Corners, rest: Sequence[float]) -> bool:
    """A confidence and a track's id, in either order."""
    is_pair = len(rest) == 2 and any(0 < score <= 1 and track.is_integer() for score, track in (rest, rest[::-1]))
    return is_pair and (_is_in_view(box) or max(rest) > 1 + _OVERSHOOT)


def _has_marked_points(box: Corners, rest: Sequence[float]) -> bool:
    """Key points, each followed by whether it is visible, or by a confidence where no polygon is possible."""
    is_marked = len(rest) % 3 == 0 and (len(rest) % 2 == 1 or all(mark in (0, 1, 2) for mark in rest[2::3]))
    return is_marked and _holds(box, _placed(rest[::3], rest[1::3]))


def _placed(across: Sequence[float], down: Sequence[float]) -> list[tuple[float, float]]:
    """A key point that was not labelled lies at the origin."""
    return [point for point in zip(across, down, strict=False) if any(point)]


def _holds(box: Corners, points: Sequence[tuple[float, float]]) -> bool:
    x0, y0, x1, y1 = box
    inside = sum(x0 - _MARGIN <= x <= x1 + _MARGIN and y0 - _MARGIN <= y <= y1 + _MARGIN for x, y in points)
    return _is_in_view(box) and inside >= 0.8 * len(points)


def _fills(box: Corners, points: Sequence[tuple[float, float]]) -> bool:
    spans = [max(axis) - min(axis) for axis in zip(*points, strict=True)]
    return bool(spans) and all(span > (box[axis + 2] - box[axis]) / 2 for axis, span in enumerate(spans))
