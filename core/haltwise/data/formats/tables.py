"""Read a CSV, TSV or JSON table into rows of the user's own strings."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import final

from haltwise.data.formats.delimited import Record, find_header, read_records
from haltwise.data.formats.jsonrows import read_objects
from haltwise.errors import HaltwiseError, notice
from haltwise.textfiles import read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)


@final
@dataclass(frozen=True)
class Row:
    """A cell for every column of the table, and the line of the file on which the row starts, counted from 1."""

    line: int
    cells: dict[str, str]


@final
@dataclass(frozen=True)
class Table:
    """At least one row, under columns that are spelt as `column_name` spells them."""

    path: Path
    columns: tuple[str, ...]
    rows: list[Row]
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)  # Each column as the user spelt it.


def read_table(path: Path, *, expected: Collection[str] = ()) -> Table:
    """Read a table. `expected` holds likely column names, which help to find the header and the delimiter."""
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEET_SUFFIXES:
        raise HaltwiseError(f"{path}: spreadsheets cannot be read. Save the sheet as 'CSV UTF-8' and give that file.")
    if suffix not in TABLE_SUFFIXES:
        raise HaltwiseError(f"{path}: is not named like a table. Give a file ending in {', '.join(TABLE_SUFFIXES)}.")
    text = _without_code_fence(read_text(path))
    table = _json_table(text, path) if suffix in _JSON_SUFFIXES else _delimited_table(text, path, expected)
    if not table.rows:
        raise HaltwiseError(f"{path}:1: the table has no rows. Add some, or export it again.")
    return table


def column_name(header: str) -> str:
    """The spelling under which a column is known, whatever its case and the spaces around it."""
    return header.strip().casefold()


def _json_table(text: str, path: Path) -> Table:
    rows: list[Row] = []
    headers: dict[str, str] = {}
    for line, keys, values in read_objects(text, path):
        columns = _distinct_names(keys, path, line)
        headers.update(zip(columns, map(str.strip, keys), strict=True))
        rows.append(Row(line, dict(zip(columns, values, strict=True))))
    blank = dict.fromkeys(headers, "")
    return Table(path, tuple(blank), [Row(row.line, blank | row.cells) for row in rows], headers)


def _delimited_table(text: str, path: Path, expected: Collection[str]) -> Table:
    header = find_header(text, path, is_expected=lambda cell: column_name(cell) in expected)
    if header is None:
        return Table(path, (), [])
    top, *body = read_records(text, path, header)
    # pandas leaves its index column unnamed.
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(top.cells[: top.width], start=1)]
    columns = _distinct_names(names, path, top.line)
    if len(columns) > 1 and (repeats := [record for record in body if record.cells == top.cells]):
        notice(f"{path}:{repeats[0].line}: the header is repeated, as in joined files. Its repeats were passed over.")
        body = [record for record in body if record.cells != top.cells]
    _check_widths(top, body, path)
    padding = [""] * len(columns)
    rows = [Row(record.line, dict(zip(columns, record.cells + padding, strict=False))) for record in body]
    return Table(path, columns, rows, dict(zip(columns, names, strict=True)))


def _check_widths(top: Record, body: Sequence[Record], path: Path) -> None:
    # Spare empty cells are harmless on every row. On one row alone, they betray cells that have shifted right.
    most_cells = max(len(top.cells), min((len(record.cells) for record in body), default=0))
    for record in body:
        if record.width > top.width or len(record.cells) > most_cells:
            raise HaltwiseError(
                f"{path}:{record.line}: this row has {len(record.cells)} cells, but the header on line {top.line} "
                f"names {top.width}. Put double quotes around a cell that holds the delimiter, or name every column."
            )
    if short := [record for record in body if len(record.cells) < top.width]:
        notice(
            f"{path}:{short[0].line}: this row has fewer cells than the header ({len(short)} in all do). "
            "The missing cells were read as empty."
        )


def _distinct_names(headers: Sequence[str], path: Path, line: int) -> tuple[str, ...]:
    names = tuple(map(column_name, headers))
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise HaltwiseError(f"{path}:{line}: two columns are named {twice!r}, case aside. Rename or remove one.")
    return names


def _without_code_fence(text: str) -> str:
    """Blank the fence around a table that was copied from Markdown. Lines keep their numbers."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text
