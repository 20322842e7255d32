"""What the page's explorer is given of a trace: every example, and as many segments as there is room for."""

import base64
import gzip
import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from haltwise.report.tracefile import BETWEEN_REGIONS, PLACE_COLUMNS, Courses, unpacked

MOST_SEGMENTS = 4_000_000  # In a page, over all of its traces.
_MOST_EXAMPLES = 100_000  # Of a trace.


class Explorable(NamedTuple):
    examples: int
    packed: bytes  # JSON, gzipped. The browser unpacks one trace at a time.


def explorable(rows: pd.DataFrame, courses: Courses | None, stream_rows: int, room: int) -> Explorable:
    """`rows` are in order, and their column `row` counts those of their stream, as the `courses` do."""
    examples = pd.factorize(rows["example"])[0]
    rows, examples = rows[examples < _MOST_EXAMPLES], examples[examples < _MOST_EXAMPLES]
    counts, tokens = np.bincount(examples), rows["tokens"].to_numpy()
    firsts, opened = rows.iloc[counts.cumsum() - counts], int((counts.cumsum() <= room).sum())
    shown, first = rows[examples < opened], rows.iloc[0]
    columns = next((each for _, each in sorted(PLACE_COLUMNS.items())[::-1] if _are_known(shown, each)), ())
    content = {
        "cap": int(rows["max_steps"].max()),
        "least": int(first.get("min_steps", 1)),
        "threshold": float(threshold) if np.isfinite(threshold := first.get("threshold", np.nan)) else None,
        "unit": str(first.get("unit", "")),
        "counts": counts.tolist(),
        "lengths": np.bincount(examples, tokens).astype(int).tolist(),
        "taken": np.bincount(examples, tokens * rows["steps"].to_numpy()).astype(int).tolist(),
        "correct": np.nan_to_num(firsts.get("correct", np.full(len(firsts), np.nan)), nan=-1).astype(int).tolist(),
        **{key: _coded(firsts, key) for key in ("example", "input", "label", "prediction")},
        "regions": _regions(rows, examples),
        "opened": opened,
        "segments": {
            **{key: shown[key].astype(int).tolist() for key in ("steps", "tokens")},
            **{key: _coded(shown, key) for key in ("text", "region")},
            "places": _places(shown, columns),
        },
        "courses": _courses(courses, shown["row"].to_numpy(), stream_rows, opened) if courses else None,
    }
    return Explorable(len(counts), gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 4, mtime=0))


def _are_known(rows: pd.DataFrame, columns: tuple[str, ...]) -> bool:
    return all(key in rows and np.isfinite(rows[key]).all() for key in columns)


def _coded(rows: pd.DataFrame, column: str) -> dict[str, list[Any]] | None:
    """Each distinct cell once."""
    codes, cells = pd.factorize(rows[column]) if column in rows else (np.zeros(0), [])
    return {"codes": codes.tolist(), "cells": list(cells)} if any(cells) else None


def _places(rows: pd.DataFrame, columns: tuple[str, ...]) -> dict[str, list[Any]] | None:
    if not (columns and len(rows)):
        return None
    codes = rows.groupby(list(columns), sort=False).ngroup().to_numpy()
    cells = rows[list(columns)].to_numpy()[np.unique(codes, return_index=True)[1]]
    return {"codes": codes.tolist(), "cells": cells.round(2).tolist()}


def _regions(rows: pd.DataFrame, examples: Any) -> list[list[str]]:
    """The kinds that each example has."""
    held = [set[str]() for _ in range(examples.max() + 1)]
    if "region" in rows:
        pairs = pd.DataFrame({"example": examples, "region": rows["region"].array}).drop_duplicates()
        for example, cell in pairs.itertuples(index=False):
            held[example].update(filter(None, cell.split(BETWEEN_REGIONS)))
    return list(map(sorted, held))


def _courses(courses: Courses, chosen: Any, stream_rows: int, examples: int) -> dict[str, Any] | None:
    """`None` if rows have been taken out of the trace."""
    scores, found = unpacked(courses.scores, np.uint8), unpacked(courses.found, np.uint16)
    if len(scores) != stream_rows * courses.steps or len(found) not in (0, len(scores)):
        return None
    tables = {"scores": scores, "found": found.astype("<u2")}
    rows = {key: each.reshape(stream_rows, -1)[chosen] if len(each) else each for key, each in tables.items()}
    return {
        **{key: base64.b64encode(each.tobytes()).decode() for key, each in rows.items()},
        **{"steps": courses.steps, "kinds": courses.kinds, "answers": courses.answers[:examples]},
        "isExact": courses.is_exact,
    }
