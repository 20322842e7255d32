"""Finds the inputs and the targets among a table's columns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import final

from haltwise.data.formats.tables import TABLE_SUFFIXES, Table, column_name, read_table
from haltwise.data.problems import checking
from haltwise.data.splitnames import GROUP_NAMES
from haltwise.errors import HaltwiseError, notice, suggest
from haltwise.interfaces.examples import Example, Excerpt
from haltwise.interfaces.reader import Reader, ReadRequest

_PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path")
_FILE_GROUP_COLUMNS = ("subject",)  # Beside text, a "subject" is a message's title rather than a person.
_ID_COLUMNS = ("", "id", "idx", "index", "unnamed: 0")
_SPLIT_COLUMN = "split"
_MANIFEST_NAMES = ("metadata", "manifest", "labels", "annotations", "data")
_FLAGS = frozenset({"", "0", "1", "0.0", "1.0", "0,0", "1,0", "true", "false", "yes", "no"})
_SECOND_INPUTS = ("question", "caption", "prompt", "query")
_PROBED_ROWS = 100


@final
class TableReader(Reader):
    """CSV, TSV and JSONL: a row an example, holding its text or the path of its file."""

    priority = 10

    def recognises(self, path: Path, request: ReadRequest) -> bool:
        return _table_at(path) is not None

    def read(self, path: Path, request: ReadRequest) -> Iterator[Example]:
        chosen = [
            column_name(name)
            for name in (request.input_column, request.target_column, *request.flag_columns, *request.parts)
            if name
        ]
        expected = {*chosen, *request.input_columns, *request.target_columns, *_PATH_COLUMNS}
        table = read_table(_table_at(path) or path, expected=expected)
        flags = _flag_columns(table, request)
        parts = {
            _named(table, replace(request, is_training=True), name, "a part") or name: name for name in request.parts
        }
        others = replace(table, columns=tuple(name for name in table.columns if name not in (*flags, *list(parts)[1:])))
        wanted = replace(request, needs_targets=request.needs_targets and not flags)
        source_column, target_column = _choose_columns(
            others, replace(wanted, input_column=next(iter(parts))) if parts else wanted
        )
        inputs = {column: request.parts[name] for column, name in parts.items()} or {source_column: request}
        paths = {column: each for column, each in inputs.items() if _holds_paths(table, column, each)}
        group_column = _group_column(table, request, bool(paths), taken=(*inputs, target_column))
        unused = [name for name in table.columns if name in _SECOND_INPUTS and name not in (*inputs, target_column)]
        if paths and unused and request.is_training and not (parts or request.input_column):
            notice(f"the column {unused[0]!r} is not used. To read both, set parts=[{source_column},{unused[0]}].")
        for row in table.rows:
            where, cells = f"{table.path}:{row.line}", row.cells
            required = (*inputs, None if request.allows_empty_targets else target_column)
            if empty := [column for column in required if column is not None and not cells[column].strip()]:
                with checking(where):
                    raise HaltwiseError(f"the {empty[0]!r} cell is empty. Fill it in, or remove the row.")
                continue
            sources = [_file(cells, name, paths[name], table) if name in paths else cells[name] for name in inputs]
            target = None if target_column is None else cells[target_column].strip()
            yield Example(
                dict(zip(parts.values(), sources, strict=True)) if parts else sources[0],
                {table.headers[name]: cells[name].strip() for name in flags} or target,
                where,
                split=cells[_SPLIT_COLUMN].strip() if _SPLIT_COLUMN in cells and request.needs_targets else None,
                group=None if group_column is None else cells[group_column].strip() or None,
            )


def _file(cells: Mapping[str, str], column: str, request: ReadRequest, table: Table) -> Path | Excerpt:
    file = _resolve(cells[column].strip(), table.path.parent)
    fields = {name: cells[name].strip() for name in request.excerpt_columns if cells.get(name)}
    return Excerpt(file, fields, fields.get(request.excerpt_columns[0], "")) if fields else file


def _table_at(path: Path) -> Path | None:
    """The file itself, or the one table that describes a folder. A stray table beside class folders does not."""
    if path.is_file():
        return path if path.suffix.lower() in (*TABLE_SUFFIXES, ".xlsx", ".xls") else None
    visible = [child for child in path.iterdir() if not child.name.startswith(".")]
    tables = [child for child in visible if child.is_file() and child.suffix.lower() in TABLE_SUFFIXES]
    if len(tables) > 1 or sum(child.is_dir() for child in visible) > 1:
        tables = [table for table in tables if table.stem.lower() in _MANIFEST_NAMES and table.suffix != ".json"]
    return tables[0] if len(tables) == 1 else None


def _flag_columns(table: Table, request: ReadRequest) -> list[str]:
    """The columns that each say whether one label applies, if the table has its labels that way."""
    if not request.takes_flags:
        return []
    if request.flag_columns and (request.is_training or column_name(request.flag_columns[0]) in table.columns):
        return [found for name in request.flag_columns if (found := _named(table, request, name, "data.target_column"))]
    if not {column_name(request.target_column or ""), *request.target_columns}.isdisjoint(table.columns):
        return []
    spoken_for = (*_ID_COLUMNS, *GROUP_NAMES, column_name(request.group_column or ""))
    values = {name: {row.cells[name].strip().lower() for row in table.rows} for name in table.columns}
    flags = [name for name, seen in values.items() if seen <= _FLAGS and seen != {""} and name not in spoken_for]
    if len(flags) < 2 or (request.target_column and request.is_training):
        return []
    if request.is_training:
        listed = ", ".join(table.headers[name] for name in flags)
        notice(f"these columns were each taken for a label: {listed}. To choose, list them in data.target_column.")
        for name, seen in values.items():
            if name not in spoken_for and len(odd := seen - _FLAGS) == 1 and (seen - odd - {""}):
                notice(f"the column {table.headers[name]!r} is not taken for a label, as it holds {odd.pop()[:20]!r}.")
    return flags


def _choose_columns(table: Table, request: ReadRequest) -> tuple[str, str | None]:
    source = _named(table, request, request.input_column, "data.input_column")
    target = _named(table, request, request.target_column, "data.target_column") if request.needs_targets else None
    if target is None and request.needs_targets:
        target = _only(table, request.target_columns, "target", but=source)
    if source is None and not request.is_inline:
        with_files = [name for name in table.columns if _names_files(table, name, request.suffixes)]
        source = _only(table, with_files, "input", but=target)
    if source is None:
        known = request.input_columns if request.is_inline else (*request.input_columns, *_PATH_COLUMNS)
        source = _only(table, known, "input", but=target)

    spoken_for = (source, target, _SPLIT_COLUMN, *_ID_COLUMNS, *GROUP_NAMES, *request.excerpt_columns)
    rest = [name for name in table.columns if {name, _joined(name)}.isdisjoint((*spoken_for, *request.target_columns))]
    needs_target = target is None and request.needs_targets
    if len(rest) == 1 and (source is None) != needs_target:
        if len(table.columns) > 2:
            role = "input" if source is None else "target"
            notice(f"the column {rest[0]!r} was taken for the {role}, as no other was left. See data.{role}_column.")
        source, target = (rest[0], target) if source is None else (source, rest[0])
    elif source is None or needs_target:
        missing = [role for role, is_missing in (("input", source is None), ("target", needs_target)) if is_missing]
        if source is not None and not rest:
            raise HaltwiseError(f"{table.path}: this needs labels, but there is no column for them beside {source!r}.")
        raise _ambiguous(table, missing, table.columns)
    assert source is not None
    if source == target:
        raise HaltwiseError(f"{table.path}: the column {source!r} cannot be both the input and the target.")
    return source, target


def _named(table: Table, request: ReadRequest, name: str | None, option: str) -> str | None:
    if name is None:
        return None
    if column_name(name) not in table.columns:
        if not request.is_training:
            notice(f"{table.path} lacks the column {name!r} that training used, so its columns are guessed.")
            return None
        way_out = suggest(column_name(name), table.columns, listed_as="Its columns")
        raise HaltwiseError(f"{table.path}: {option} is {name!r}, but there is no such column. {way_out}")
    return column_name(name)


def _only(table: Table, names: Iterable[str], role: str, *, but: str | None) -> str | None:
    found = [name for name in table.columns if name in names and name != but]
    if len(found) > 1:
        raise _ambiguous(table, [role], found)
    return found[0] if found else None


def _ambiguous(table: Table, roles: list[str], candidates: Iterable[str]) -> HaltwiseError:
    listed = ", ".join(repr(name[:40]) for name in candidates)
    options = " and ".join(f"data.{role}_column=NAME" for role in roles)
    return HaltwiseError(
        f"{table.path}: cannot tell which column holds the {' and which the '.join(roles)}, among {listed}. "
        f"The first row must name the columns; choose with {options} when you train, or rename the column."
    )


def _names_files(table: Table, column: str, suffixes: frozenset[str]) -> bool:
    cells = [row.cells[column].strip() for row in table.rows[:_PROBED_ROWS]]
    return 2 * sum(PurePath(cell).suffix.lower() in suffixes for cell in cells) > len(cells)


def _holds_paths(table: Table, column: str, request: ReadRequest) -> bool:
    if request.is_inline is False or column in _PATH_COLUMNS:
        return True
    return request.is_inline is None and _names_files(table, column, request.suffixes)


def _group_column(table: Table, request: ReadRequest, holds_paths: bool, taken: Iterable[str | None]) -> str | None:
    if request.group_column == "none" or not request.is_training:
        return None
    usual = (*GROUP_NAMES, *(_FILE_GROUP_COLUMNS if holds_paths else ()))
    spelt = {_joined(name): name for name in table.columns if name not in taken}
    found = (spelt[name] for name in usual if name in spelt)
    column = _named(table, request, request.group_column, "data.group_column") or next(found, None)
    if column is None and "group" in spelt:  # It may as well mean a treatment, which must be in every split.
        notice("the column 'group' is not used. To keep each group in one split, set data.group_column=group.")
    return column


def _joined(column: str) -> str:
    return column.replace(" ", "_").replace("-", "_")


def _resolve(cell: str, folder: Path) -> Path:
    """Paths count from the table's folder, and may have been written on Windows. Common Voice leaves out `clips/`."""
    places = (folder / cell, folder / cell.replace("\\", "/"), folder / "clips" / cell)
    return next(filter(os.path.exists, places), places[1])
