"""Which of the values in a data set's masks are classes, and which mark pixels that do not count."""

import math
import re
from collections import Counter
from typing import Any, final

import numpy as np

import haltwise
from haltwise_detection.segmentation.targets import BACKGROUND, MOST_CLASSES, Regions

_WHITE, _VOC_BORDER = "255", "#e0e0c0"
_THIN = 0.05  # The share of a blurred edge's pixels that are like both the next one across and the next one down.
_SPARE_INDICES = 32  # Class numbers may have gaps, but greys that were picked to be seen lie further apart.


@final
class Census:
    """Of the training masks."""

    def __init__(self) -> None:
        self.pixels, self.inner = Counter[str](), Counter[str]()
        self.declared: dict[str, str] = {}
        self.colours: dict[str | None, int] = {}
        self.has_one_beside_white = False

    def add(self, regions: Regions) -> None:
        if any(self.colours.setdefault(name, each) != each for name, each in regions.colours.items()):
            raise haltwise.HaltwiseError(
                "its mask's palette has other colours than an earlier one's, so its numbers may mean other classes. "
                "Name the colours in a labelmap.txt, or export the masks with one palette."
            )
        pixels, corner = regions.pixels, regions.pixels[:-1, :-1]
        inner = corner[(corner == pixels[1:, :-1]) & (corner == pixels[:-1, 1:])]
        for counts, some in ((self.pixels, pixels), (self.inner, inner)):
            found = zip(regions.names, np.bincount(some.ravel()).tolist(), strict=False)
            counts.update({name: count for name, count in found if name is not None})
        self.declared |= regions.declared
        self.has_one_beside_white |= {self.declared.get("1", "1"), _WHITE} <= {*regions.names}

    def add_outlined(self, labels: set[str]) -> None:
        self.pixels.update(found := {BACKGROUND, *labels})
        self.inner.update(found)

    def state(self, ignore: int | str | None) -> dict[str, Any]:
        """`labels`, the names that are `aliases` of those or `ignored`, and the index of the `background`."""
        named = list(dict.fromkeys(self.declared.values()))
        blurred = [each for each in self.pixels if each not in named and self.inner[each] < _THIN * self.pixels[each]]
        blurred = blurred if len(self.pixels) - len(blurred) > 1 else []
        others = sorted(self.pixels.keys() - {*named, *blurred}, key=_order)
        aliases = self._aliases([*named, *others])
        others = [each for each in others if each not in aliases]
        void = self._void(named, others) if ignore == "auto" else [] if ignore is None else [str(ignore)]
        void = [self.declared.get(each, each) for each in void]
        for names, what in ((void, "mark no class (see task.ignore)"), (blurred, "lie only along edges, as blur does")):
            if share := sum(self.pixels[each] for each in names) / self.pixels.total():
                listed = ", ".join(sorted(names, key=_order)[:5]) + ", ..." * (len(names) > 5)
                haltwise.notice(
                    f"{share:.2%} of the masks' pixels do not count, because their values {what}: {listed}."
                )
        labels = [each for each in (*named, *others) if each not in void]
        self._check(labels, [each for each in others if each not in void])
        background = max(labels, key=lambda each: (each.strip("_").casefold() == BACKGROUND, self.pixels[each]))
        return {"labels": labels, "aliases": aliases, "ignored": void + blurred, "background": labels.index(background)}

    def _aliases(self, names: list[str]) -> dict[str, str]:
        """Of two classes, the second is saved now as 1 and now as 255."""
        second = self.declared.get("1", "1")
        return {_WHITE: second} if names[1:] == [second, _WHITE] and not self.has_one_beside_white else {}

    def _void(self, named: list[str], others: list[str]) -> list[str]:
        """255 is a class of its own beside one other, or among colours, or among greys that are far apart."""
        rest = [each for each in others if each != _WHITE]
        are_indices = all(_order(each)[1] < _SPARE_INDICES + 2 * len(rest) for each in rest)
        is_void = len(named) + len(rest) > 1 and are_indices and not any(each[0] == "#" for each in self.declared)
        return [each for each in others if (each == _WHITE and is_void) or (each == _VOC_BORDER and named)]

    def _check(self, labels: list[str], unnamed: list[str]) -> None:
        if self.declared and unnamed:
            listed = ", ".join(f"{value} is {name!r}" for value, name in list(self.declared.items())[:3])
            raise haltwise.HaltwiseError(
                f"the masks hold the value {unnamed[0]}, which the list of classes lacks. By that list, {listed}. "
                "Name every value in it, the background first, or set task.ignore."
            )
        if len(labels) < 2:
            raise haltwise.HaltwiseError(
                "the training masks hold one class, and two are needed. If the objects have only boxes, use the preset "
                "detect."
            )
        if len(labels) > MOST_CLASSES:
            raise haltwise.HaltwiseError(
                f"the masks have {len(labels):,} values between them, and there can be {MOST_CLASSES} classes. If each "
                "object has a value of its own, export them with one value for each class."
            )


def _order(label: str) -> tuple[bool, float, str]:
    """The background first, and numbers by their value."""
    return label != BACKGROUND, int(label) if re.fullmatch("[0-9]{1,9}", label) else math.inf, label
