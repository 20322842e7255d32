"""Finds the inputs, the targets and the groups among a table's columns."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from pathlib import Path

from haltwise.data.formats.tables import (
    ID_COLUMNS,
    Table,
    column_name,
)
from haltwise.data.splitnames import GROUP_NAMES, SPLIT_COLUMN
from haltwise.interfaces.reader import ReadRequest
from haltwise_runtime.errors import HaltwiseError, notice, suggest
from haltwise_runtime.examples import suffix_among

PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path")
SOURCE_COLUMNS = ("source", "src", "prompt", "question", "instruction", "article", "document")  # Of a text to write.
NESTED = re.compile(r'(?:\{"([^"]*)": |\[["{]).*[\]}]', re.DOTALL)
_FILE_GROUP_COLUMNS = ("subject",)  # Beside text, a "subject" is a message's title rather than a person.
_FLAG = re.compile(r"([01]([.,]0+)?(e\+?0+)?|true|false|yes|no)?")
PROBED_ROWS = 100


def find_flag_columns(table: Table, request: ReadRequest, *, is_first: bool) -> list[str]:
    """The columns that each say whether one label applies, if the table has its labels that way."""
    if not request.takes_flags:
        return []
    if request.flag_columns and (is_first or column_name(request.flag_columns[0]) in table.columns):
        return [
            found
            for name in request.flag_columns
            if (found := named_column(table, request, name, "data.target_column"))
        ]
    if not {column_name(request.target_column or ""), *request.target_columns}.isdisjoint(table.columns):
        return []
    spoken_for = (*ID_COLUMNS, *GROUP_NAMES, column_name(request.group_column or ""))
    if (request.target_column and request.is_training) or request.target_kind == "numbers":
        return []
    flags = []
    for name in (each for each in table.columns if each not in spoken_for):
        seen = {row.cells[name].strip().lower() for row in table.rows} - {""}
        if seen and not (odd := [*filterfalse(_FLAG.fullmatch, seen)]):
            flags.append(name)
        elif len(seen) > 1 and len(odd) == 1 and request.is_training:
            notice(f"the column {table.headers[name]!r} is not taken for a label, as it holds {odd[0][:20]!r}.")
    if len(flags) > 1 and request.is_training:
        listed = ", ".join(table.headers[name] for name in flags)
        notice(f"these columns were each taken for a label: {listed}. To choose, list them in data.target_column.")
    return flags if len(flags) > 1 else []


def choose_columns(table: Table, request: ReadRequest, earlier: Mapping[str, bool]) -> tuple[str, str | None]:
    """The target is `None` where none is needed, and where no column is left for it."""
    source = named_column(table, request, request.input_column, "data.input_column")
    lacks_target = column_name(request.target_column or "") in earlier.keys() - table.columns
    chosen = request.target_column if request.needs_targets and not lacks_target else None
    target = named_column(table, request, chosen, "data.target_column")
    if target is None and request.needs_targets:
        target = _only(table, request.target_columns, "target", but=source)
    if source is None and not request.is_inline:
        with_files = [name for name in table.columns if names_files(table, name, request.suffixes)]
        source = _only(table, {*with_files} & {*request.input_columns} or with_files, "input", but=target)
    if source is None:
        known = request.input_columns if request.is_inline else (*request.input_columns, *PATH_COLUMNS)
        source = _only(table, known, "input", but=target)
    if request.target_kind == "text" and not (source and any(row.cells[source] for row in table.rows)):
        source = _only(table, SOURCE_COLUMNS, "input", but=target) or source  # Instructions may come with no input.

    unused = [name for name, was_used in earlier.items() if not was_used]
    spoken_for = (source, target, SPLIT_COLUMN, *ID_COLUMNS, *GROUP_NAMES, *request.excerpt_columns, *unused)
    rest = [
        name for name in table.columns if {name, underscored(name)}.isdisjoint((*spoken_for, *request.target_columns))
    ]
    needs_target = target is None and request.needs_targets
    if len(rest) == 1 and (source is None) != needs_target:
        if len(table.columns) > 2 or (source is None and all(row.cells[rest[0]].isdecimal() for row in table.rows)):
            role = "input" if source is None else "target"
            notice(f"the column {rest[0]!r} was taken for the {role}, as no other was left. See data.{role}_column.")
        source, target = (rest[0], target) if source is None else (source, rest[0])
    elif source is None or (needs_target and rest):
        missing = [role for role, is_missing in (("input", source is None), ("target", needs_target)) if is_missing]
        raise _ambiguous(table, missing, table.columns)
    assert source is not None
    if source == target:
        raise HaltwiseError(f"{table.name}: the column {source!r} cannot be both the input and the target.")
    return source, target


def named_column(table: Table, request: ReadRequest, name: str | None, option: str) -> str | None:
    if name is None:
        return None
    if column_name(name) not in table.columns:
        if not request.is_training:
            notice(f"{table.name} lacks the column {name!r} that training used, so its columns are guessed.")
            return None
        way_out = suggest(column_name(name), table.columns, listed_as="Its columns")
        raise HaltwiseError(f"{table.name}: {option} is {name!r}, but there is no such column. {way_out}")
    return column_name(name)


def _only(table: Table, names: Iterable[str], role: str, *, but: str | None) -> str | None:
    found = [name for name in table.columns if name in names and name != but]
    if len(found) > 1:
        raise _ambiguous(table, [role], found)
    return found[0] if found else None


def _ambiguous(table: Table, roles: list[str], candidates: Iterable[str]) -> HaltwiseError:
    listed = ", ".join(repr(name[:40]) for name in candidates) or ", ".join(map(repr, table.headers))
    options = " and ".join(f"data.{role}_column=NAME" for role in roles)
    return HaltwiseError(
        f"{table.name}: cannot tell which column holds the {' and which the '.join(roles)}, among {listed}. "
        f"The first row must name the columns; choose with {options} when you train, or rename the column."
        + " A field inside JSON is named with dots, as in data.text or answers.0."
        * any(map(NESTED.fullmatch, table.rows[0].cells.values()))
    )


def names_files(table: Table, column: str, suffixes: frozenset[str]) -> bool:
    cells = [cell for row in table.rows[:PROBED_ROWS] if (cell := row.cells[column].strip())]
    return 2 * sum(suffix_among(cell, suffixes) is not None for cell in cells) > len(cells)


def is_path_column(table: Table, column: str, request: ReadRequest) -> bool:
    if request.is_inline is False or column in PATH_COLUMNS:
        return True
    return request.is_inline is None and names_files(table, column, request.suffixes)


def find_group_column(table: Table, request: ReadRequest, holds_paths: bool, taken: Iterable[str | None]) -> str | None:
    if request.group_column == "none" or not request.is_training:
        return None
    usual = (*GROUP_NAMES, *(_FILE_GROUP_COLUMNS if holds_paths else ()))
    spelt = {underscored(name): name for name in table.columns if name not in taken}
    found = (spelt[name] for name in usual if name in spelt)
    return named_column(table, request, request.group_column, "data.group_column") or next(found, None)


def underscored(column: str) -> str:
    return column.replace(" ", "_").replace("-", "_")


def resolve_path(cell: str, folder: Path) -> Path:
    """Paths count from the table's folder, and may have been copied on Windows. Common Voice leaves out `clips/`."""
    places = (folder / cell, folder / cell.strip('"').replace("\\", "/"), folder / "clips" / cell)
    return next(filter(os.path.exists, places), places[1])
