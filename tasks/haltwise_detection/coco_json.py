"""Parses a COCO file record by record, which is the only way to learn each record's line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import haltwise
from haltwise_detection.layout import peek, report

_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()
_PEEK_BYTES = 65_536
# Polygons are most of a large file, so only these fields are held.
_FIELDS = {
    "images": ("id", "file_name", "coco_url", "width", "height"),
    "annotations": ("id", "image_id", "category_id", "bbox", "iscrowd"),
    "categories": ("id", "name"),
}


@final
@dataclass(frozen=True, slots=True)
class Record:
    where: str
    fields: dict[str, Any]


def looks_like_coco(file: Path) -> bool:
    """Judged by its two ends, since the file may be huge and its lists come in any order."""
    head = peek(file, _PEEK_BYTES)
    if head.startswith("["):
        return False
    try:
        if head[_DECODER.raw_decode(head)[1] :].lstrip().startswith("{"):
            return False  # JSON Lines.
    except (ValueError, RecursionError):
        pass  # Longer than the sample, or broken in a way that reading will report.
    ends = head + peek(file, _PEEK_BYTES, at_end=True)
    lists = set(re.findall(r'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]', ends))
    return (
        len(lists) > 1
        or ("images" in lists and '"file_name"' in ends)
        or ("annotations" in lists and '"image_id"' in ends)
    )


def parse(file: Path) -> dict[str, list[Record]] | None:
    """Those of the three lists that the file has; `None` once it has been reported as broken."""
    text = haltwise.read_text(file)
    try:
        lists = _Scanner(text).lists()
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        report(f"{file}:{error.lineno}", f"is not valid COCO JSON ({cause}). Mend it, or export it again.")
        return None
    except (ValueError, RecursionError) as error:
        report(str(file), f"is not valid COCO JSON ({error}). Export it again.")
        return None
    is_one_line = "\n" not in text.strip()
    return {name: _records(file, name, rows, is_one_line) for name, rows in lists.items()}


def _records(file: Path, name: str, rows: list[tuple[int, Any]], is_one_line: bool) -> list[Record]:
    shares_lines = is_one_line or len({line for line, _ in rows}) < len(rows)
    records, prefix = [], str(file)
    for index, (line, value) in enumerate(rows):
        where = f"{prefix}:{line}"
        if shares_lines:
            has_id = isinstance(value, dict) and isinstance(value.get("id"), int | str)
            where += f", {name}[{index}]" + (f" (id {value['id']!r})" if has_id else "")
        if isinstance(value, dict):
            records.append(Record(where, value))
        else:
            report(where, f"{name!r} holds {value!r:.40} where an object belongs. Mend or remove it.")
    return records


@final
class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._line, self._counted_to = 1, 0

    def lists(self) -> dict[str, list[tuple[int, Any]]]:
        lists = {}
        self._expect("{")
        has_more = not self._accept("}")
        while has_more:
            if self._next() != '"':
                raise self._error("Expecting a name in double quotes")
            name = self._value()
            self._expect(":")
            if name in lists:
                raise self._error(f"A second {name!r} list")
            if name in _FIELDS and self._next() != "n":  # Some tools write null for a list that they lack.
                lists[name] = self._rows(_FIELDS[name])
            else:
                self._value()
            has_more = self._expect(",}") == ","
        if self._next():
            raise self._error("Extra data")
        return lists

    def _rows(self, fields: tuple[str, ...]) -> list[tuple[int, Any]]:
        rows = []
        self._expect("[")
        has_more = not self._accept("]")
        while has_more:
            self._next()
            self._line += self._text.count("\n", self._counted_to, self._at)
            self._counted_to = self._at
            value = self._value()
            if isinstance(value, dict):
                value = {name: value[name] for name in fields if name in value}
            rows.append((self._line, value))
            has_more = self._expect(",]") == ","
        return rows

    def _next(self) -> str:
        space = _SPACE.match(self._text, self._at)
        assert space
        self._at = space.end()
        return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        self._next()
        value, self._at = _DECODER.raw_decode(self._text, self._at)
        return value

    def _accept(self, marks: str) -> str | None:
        mark = self._next()
        if not (mark and mark in marks):
            return None
        self._at += 1
        return mark

    def _expect(self, marks: str) -> str:
        if mark := self._accept(marks):
            return mark
        raise self._error(f"Expecting {' or '.join(map(repr, marks))}")

    def _error(self, cause: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(cause, self._text, self._at)
