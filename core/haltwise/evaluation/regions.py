"""Regions of interest: the user's spans, times and boxes, and the segments that lie on them."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise.data.datasets import source_of
from haltwise.data.formats.tables import read_table
from haltwise.data.problems import checking, reporting
from haltwise.report.tracefile import BETWEEN_REGIONS, PLACE_COLUMNS
from haltwise_runtime.cells import read_number
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example, Excerpt
from haltwise_runtime.pairs import as_one_text, as_pair

Region = tuple[str, Sequence[float]]
_SPAN, _BOX = PLACE_COLUMNS[2], PLACE_COLUMNS[4]


class ForOtherData(HaltwiseError):
    pass


@final
@dataclass(frozen=True)
class Marked:
    """A row of a regions file."""

    where: str
    input: str
    kind: str
    bounds: Mapping[str, float]

    def on(self, columns: Sequence[str]) -> Region | None:
        """In the columns of some segments, if it fits them. In a video, a box lasts throughout, and a time fills it."""
        if not self.bounds.keys() <= {*columns}:
            return None
        half = len(columns) // 2
        ends = [-math.inf] * half + [math.inf] * half
        return self.kind, [self.bounds.get(name, end) for name, end in zip(columns, ends, strict=True)]


def read_regions(file: str | os.PathLike[str]) -> list[Marked]:
    if not (path := Path(file).expanduser()).is_file():
        raise HaltwiseError(f"{path}: no such file of regions.")
    with reporting():
        table, found = read_table(path, {"input", "region", *_SPAN, *_BOX}), []
        groups = [each for each in (_SPAN, _BOX) if {*each} <= {*table.columns}]
        if not ({"input", "region"} <= {*table.columns} and groups):
            raise HaltwiseError(
                f"{table.name}: a file of regions needs the columns input and region, and start and end or x0, y0, x1 "
                f"and y1. It has {', '.join(table.headers.values())[:200]}."
            )
        for where, cells, _ in table.rows:
            with checking(where):
                if any(map(str.strip, cells.values())):
                    found.append(_marked(where, {name: cells[name].strip() for name in table.columns}, groups))
    return found


def _marked(where: str, cells: Mapping[str, str], groups: Sequence[Sequence[str]]) -> Marked:
    bounds: dict[str, float] = {}
    for names in (each for each in groups if any(cells[name] for name in each)):
        values = [read_number(cells[name], name) for name in names]
        if any(end <= start for start, end in zip(values, values[len(values) // 2 :], strict=False)):
            raise HaltwiseError(f"this region does not end after it starts. Give {', '.join(names)}, not a length.")
        bounds |= zip(names, values, strict=True)
    if not (cells["input"] and cells["region"] and bounds):
        raise HaltwiseError("a region needs an input, a name and a place. Fill them in, or remove the row.")
    return Marked(where, cells["input"], cells["region"], bounds)


def by_example(marked: Sequence[Marked], examples: Sequence[Example]) -> dict[int, list[Marked]]:
    """A text stands for every example that has it, and the end of a path for the one file that has that end."""
    texts, paths = defaultdict[str, list[int]](list), defaultdict[tuple[str, ...], dict[str, list[int]]](dict)
    for index, example in enumerate(examples):
        source = source_of(example)
        pieces = list(source.values()) if isinstance(source, Mapping) else [source]
        pieces += [as_one_text(pair)] if (pair := as_pair(source)) else []
        for text in (each for each in pieces if isinstance(each, str)):
            texts[text.strip()].append(index)
        files = [Path(each).absolute().as_posix() for each in pieces if isinstance(each, os.PathLike)]
        start = next((f" from {each.start}" for each in pieces if isinstance(each, Excerpt) and each.start), "")
        names = {name: path + start for path in files for name in (path, path + start)}
        for name, whole in ({example.where: next(iter(names.values()), example.where)} | names).items():
            for first in range(len(parts := _parts(name))):
                paths[parts[first:]].setdefault(whole, []).append(index)
    found, unknown = defaultdict[int, list[Marked]](list), []
    with reporting():
        for each in marked:
            named = [texts[each.input]] if each.input in texts else [*paths.get(_parts(each.input), {}).values()]
            with checking(each.where):
                if len(named) > 1:
                    raise HaltwiseError(
                        f"{each.input!r} names {len(named):,} inputs. Give more of its path, or its row."
                    )
            unknown += [each] * (not named)
            for index in dict.fromkeys(named[0]) if named else ():
                found[index].append(each)
    if unknown and not found:
        raise ForOtherData(
            f"{unknown[0].where}: {unknown[0].input[:60]!r} is not among the traced inputs, nor is any other row's. "
            "Give a text or the end of a path, and see --split."
        )
    if unknown:
        notice(
            f"{len(unknown):,} region(s), such as this one, are for inputs that were not traced, and are left out. "
            f"{sum(map(len, found.values())):,} are used. For another split, give --split.",
            where=unknown[0].where,
        )
    return found


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/")).parts


def lying_on(places: NDArray[Any], regions: Sequence[Region]) -> NDArray[np.bool_]:
    """By region and segment: whether they share half of the smaller, along each axis.

    A region that meets no segment so well lies on the one that holds most of it.
    """
    (starts, ends), (lows, highs) = (
        np.split(np.asarray(each, np.float64), 2, axis=1) for each in (places, [place for _, place in regions])
    )
    shared = np.minimum(ends, highs[:, None]) - np.maximum(starts, lows[:, None])
    shares = shared.clip(min=0) / np.minimum(ends - starts, (highs - lows)[:, None]).clip(min=1e-9)
    sizes = shares.prod(axis=2)
    is_on: NDArray[np.bool_] = (shares >= 0.5).all(axis=2)
    is_on[np.arange(len(regions)), sizes.argmax(axis=1)] |= sizes.any(axis=1)
    return is_on


def kinds_at(places: NDArray[Any], regions: Sequence[Region]) -> list[str]:
    """For each segment, the kinds of region that it lies on."""
    held = [set[str]() for _ in places]
    for start in range(0, len(regions) if len(places) else 0, 256):  # A long recording has thousands of each.
        for region, segment in np.argwhere(lying_on(places, regions[start : start + 256])).tolist():
            held[segment].add(regions[start + region][0].replace(BETWEEN_REGIONS, ", "))
    return [BETWEEN_REGIONS.join(sorted(each)) for each in held]
