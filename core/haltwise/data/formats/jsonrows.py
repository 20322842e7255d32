"""Finds the rows in JSON Lines, in a JSON array and in pandas' layouts."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, final

from haltwise.data.formats.typed import Rows
from haltwise.data.splitnames import SPLIT_COLUMN, SPLIT_NAMES
from haltwise_runtime.errors import HaltwiseError, notice

_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]++|//.*)*+")  # Joined files leave byte-order marks between rows.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_LAYOUT = 'Write one object a line, such as {"text": "hello", "label": "greeting"}, or one array of such objects.'


@final
class _Number(str):
    """As it was spelt: a float would turn the label 1.10 into 1.1."""


def json_rows(lines: Iterable[str], path: Path, is_expected: Callable[[str], bool], is_lazy: bool) -> Rows:
    """Each row's place, keys and cells. JSON Lines are read as they are needed. Inputs alone may be bare strings."""
    numbered = (each for each in enumerate(lines, start=1) if not _BETWEEN_VALUES.fullmatch(each[1]))
    head = list(islice(numbered, 2))
    rows: Iterable[tuple[str, Any]]
    is_bare = False
    if len(head) == 2 and re.fullmatch(r'\s*(\{.*\}|".*")[\s,]*(//.*\s*)?', head[0][1]):
        places = ((f"{path}:{number}", line) for number, line in chain(head, numbered))
        rows = ((where, value) for where, line in places for value in _values(line))
    else:
        text = re.sub(r",\s*\]\s*\Z", "]", "".join(line for _, line in chain(head, numbered)))
        if (values := list(_values(text))) and isinstance(values[-1], HaltwiseError):
            raise HaltwiseError(f"{path}: {values[-1]}")
        found = _layout(values[0], path, is_expected) if len(values) == 1 else values
        rows = ((f"{path}, row {number}", row) for number, row in enumerate(found, start=1))
    for number, (where, row) in enumerate(rows):
        is_bare = is_lazy and isinstance(row, str) if number == 0 else is_bare
        row = {"line": row} if is_bare and isinstance(row, str | None) else row
        if not isinstance(row, dict):
            is_error = isinstance(row, HaltwiseError)
            yield where, [], str(row) if is_error else f"{_spelt(row)[:40]} is not a JSON object. {_LAYOUT}"
            continue
        cells = ["" if each is None else str(each) if isinstance(each, str) else _spelt(each) for each in row.values()]
        if any(not cell.isascii() and _LONE_SURROGATE.search(cell) for cell in cells):
            # Half an emoji, which text cut to a length often ends in, cannot be encoded or tokenised.
            notice("this holds \\u escapes for half a character. Each was read as U+FFFD.", where=str(path))
            cells = [_LONE_SURROGATE.sub("\ufffd", cell) for cell in cells]
        yield where, list(row), cells


def _layout(whole: Any, path: Path, is_expected: Callable[[str], bool]) -> list[Any]:
    """The rows of a file that is one value."""
    match whole:
        case {"columns": list(names), "data": list(rows)} | [list(names), *rows]:
            is_named = isinstance(whole, dict) or any(is_expected(str(name)) for name in names)
            if is_named and all(isinstance(row, list) and len(row) == len(names) for row in rows):
                return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if not isinstance(whole, dict) or not whole:
        return whole if isinstance(whole, list) else [whole]
    if all(isinstance(each, dict) for each in whole.values()):
        inner = dict.fromkeys(key for each in whole.values() for key in each)
        if not any(map(is_expected, whole)) and (any(map(is_expected, inner)) or all(map(str.isdigit, whole))):
            return list(whole.values())
        return [{name: column.get(key) for name, column in whole.items()} for key in inner]
    tables = [key for key, each in whole.items() if isinstance(each, list) and {*map(type, each)} == {dict}]
    if tables and all(key.lower() in SPLIT_NAMES for key in whole):
        return [{**row, SPLIT_COLUMN: key} for key in tables for row in whole[key]]
    if len(tables) == 1 and not any(map(is_expected, whole)):
        if others := [key for key in whole if key not in (*tables, "schema")]:
            notice(f"only the rows under {tables[0]!r} are read, and not {', '.join(others)}.", where=str(path))
        return list(whole[tables[0]])
    lengths = {len(each) if isinstance(each, list) else -1 for each in whole.values()}
    if len(lengths) == 1 and -1 not in lengths and ".json" in path.suffixes and "tokens" not in whole:
        return [dict(zip(whole, row, strict=True)) for row in zip(*whole.values(), strict=True)]
    return [whole]


def _values(text: str) -> Iterator[Any]:
    """The last may be an error."""
    end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            value, end = HaltwiseError(f"this is not valid JSON, or is cut short ({error}). {_LAYOUT}"), len(text)
        yield value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(whole := dict(pairs)) < len(pairs):
        raise ValueError("an object has one key twice")
    return whole


def _spelt(value: object) -> str:
    match value:
        case _Number():
            return str(value)
        case dict():
            return "{" + ", ".join(f"{_spelt(key)}: {_spelt(item)}" for key, item in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(_spelt, value)) + "]"
        case _:
            return json.dumps(value, ensure_ascii=False)


_DECODER = json.JSONDecoder(
    parse_int=_Number,
    parse_float=_Number,
    parse_constant=lambda name: None if name == "NaN" else _Number(name),
    object_pairs_hook=_object,
)
