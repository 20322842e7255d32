"""Split JSON Lines, or one JSON array, into objects whose values are text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, final

from haltwise.errors import HaltwiseError, notice

_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]++|//.*)*+")  # Joined files leave byte-order marks between rows.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_LAYOUT = 'Write one object a line, such as {"text": "hello", "label": "greeting"}, or one array of such objects.'


@final
class JsonRow(NamedTuple):
    """An object's keys as written, repeats included, their values, and the line on which it starts."""

    line: int
    keys: list[str]
    values: list[str]


@final
@dataclass(frozen=True, slots=True)
class _Number:
    spelling: str  # A float would turn the label 1.10 into 1.1.


@final
@dataclass(frozen=True, slots=True)
class _Object:
    pairs: list[tuple[str, object]]  # A dict would drop a repeated key unseen.


def read_objects(text: str, path: Path) -> Iterator[JsonRow]:
    """Each top-level object, or each object of the one top-level array."""
    for line, row in _values(text, path):
        if not isinstance(row, _Object):
            raise HaltwiseError(f"{path}:{line}: {_json_text(row)[:40]} is not a JSON object. {_LAYOUT}")
        values = [
            "" if value is None else value if isinstance(value, str) else _json_text(value) for _, value in row.pairs
        ]
        if any(not value.isascii() and _LONE_SURROGATE.search(value) for value in values):
            # Half an emoji, which text cut to a length often ends in, cannot be encoded or tokenised.
            notice(f"{path} holds \\u escapes for half a character. Each was read as U+FFFD.")
            values = [_LONE_SURROGATE.sub("\ufffd", value) for value in values]
        yield JsonRow(line, [key for key, _ in row.pairs], values)


def _values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    decoder = json.JSONDecoder(
        parse_int=_Number, parse_float=_Number, parse_constant=_Number, object_pairs_hook=_Object
    )
    start = _skip(text, 0)
    in_array = text.startswith("[", start)
    if in_array:
        start = _skip(text, start + 1)
    line = text.count("\n", 0, start) + 1
    while start < len(text):
        if in_array and text[start] == "]":
            if _skip(text, start + 1) < len(text):
                raise HaltwiseError(f"{path}:{line}: more follows the end of the array. {_LAYOUT}")
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise HaltwiseError(
                f"{path}:{line}: this row is not valid JSON ({error.msg}: line {error.lineno}, "
                f"column {error.colno}). {_LAYOUT}"
            ) from error
        yield line, value
        end = _skip(text, end)
        start, line = end, line + text.count("\n", start, end)
    if in_array:
        raise HaltwiseError(f"{path}:{line}: the array is not closed, so the file may be cut short. Export it again.")


def _skip(text: str, start: int) -> int:
    gap = _BETWEEN_ROWS.match(text, start)
    assert gap is not None
    return gap.end()


def _json_text(value: object) -> str:
    match value:
        case _Number(spelling):
            return spelling
        case _Object(pairs):
            return "{" + ", ".join(f"{_json_text(key)}: {_json_text(item)}" for key, item in pairs) + "}"
        case list():
            return "[" + ", ".join(map(_json_text, value)) + "]"
        case _:
            return json.dumps(value, ensure_ascii=False)
