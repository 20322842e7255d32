"""Finds the inputs and the targets among a table's columns."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, final

from haltwise.data.formats.delimited import find_header
from haltwise.data.formats.tables import (
    ID_COLUMNS,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    Row,
    Table,
    column_name,
    read_table,
)
from haltwise.data.formats.typed import Held
from haltwise.data.splitnames import GROUP_NAMES, are_shards, split_of, visible
from haltwise.errors import HaltwiseError, notice, suggest
from haltwise.interfaces import options as base
from haltwise.interfaces.examples import Example, Excerpt
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise.textfiles import Lines

_PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path")
_SOURCE_COLUMNS = ("source", "src", "prompt", "question", "instruction", "article", "document")  # Of a text to write.
_WORD_COLUMNS = ("word", "words", "token", "tokens", "text")
_SENTENCE_COLUMN = re.compile(
    r"(sent|sentence|doc|document|utterance|seq|sequence)\W*_?(id|idx|no|num|number|index)?|s?id"
)
_SEVERAL = re.compile(r"\S\s+\S|^\[[\"'\d].*[\"']\]$|^\[\d+,.*\]$")  # Words or tags in one cell.
_FILE_GROUP_COLUMNS = ("subject",)  # Beside text, a "subject" is a message's title rather than a person.
_SPLIT_COLUMN = "split"
_MANIFEST_NAMES = ("metadata", "manifest", "labels", "annotations", "data")
_FLAGS = frozenset({"", "0", "1", "0.0", "1.0", "0,0", "1,0", "true", "false", "yes", "no"})
_PROBED_ROWS = 100


@final
class TableReader(Reader):
    """CSV, TSV, JSON, Parquet and xlsx, perhaps gzipped or in shards: a row an example, with its text or its file."""

    priority = 10

    class Options(base.Options):
        sheet: str | None = None
        """Of a workbook. By default the one whose columns have known names."""

    options: Options

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self._earlier: dict[
            str, bool
        ] = {}  # Whether each column was used, which shows that a test table has no labels.

    def recognises(self, path: Path, request: ReadRequest) -> bool:
        if not (path.suffix.lower() == ".txt" and path.is_file()):
            return bool(tables_at(path))
        with suppress(HaltwiseError):
            expected = _expected(request)
            header = find_header(Lines(path), path, lambda cell: column_name(cell) in expected)
            is_table = header and header.record.width > 1 and (header.known_names or not split_of(path))
            return bool(is_table) or not request.needs_targets
        return False

    def read(self, path: Path, request: ReadRequest) -> Iterator[Example]:
        for file in tables_at(path) or [path]:
            table = read_table(file, _expected(request), is_lazy=not request.needs_targets, sheet=self.options.sheet)
            yield from self.examples(table, request, file.parent)

    def examples(self, table: Table, request: ReadRequest, folder: Path) -> Iterator[Example]:
        """Paths count from `folder`. A row that lacks a cell comes with an `error`."""
        if request.labels_places:
            table, request = _in_sentences(table, request)
        flags = _flag_columns(table, request, is_first=request.is_training and not self._earlier)
        parts = {
            _named(table, replace(request, is_training=True), name, "a part") or name: name for name in request.parts
        }
        others = replace(table, columns=tuple(name for name in table.columns if name not in (*flags, *list(parts)[1:])))
        wanted = replace(request, needs_targets=request.needs_targets and not flags)
        source_column, target_column = _choose_columns(
            others, replace(wanted, input_column=next(iter(parts))) if parts else wanted, self._earlier
        )
        inputs = {column: request.parts[name] for column, name in parts.items()} or {source_column: request}
        paths = {column: each for column, each in inputs.items() if _holds_paths(table, column, each)}
        group_column = _group_column(table, request, bool(paths), taken=(*inputs, target_column))
        excerpts = [name for each in paths.values() for name in each.excerpt_columns]
        unused = _unused(table, {*inputs, *flags, *excerpts, target_column, group_column, _SPLIT_COLUMN})
        self._earlier |= {name: name not in unused for name in table.columns}
        is_settled = request.is_inline is not None or parts or not paths  # Else it is read again, for one modality.
        if unused and request.is_training and is_settled:
            _name_unused(table, unused, list(inputs))

        required = [*inputs, *([] if target_column is None or request.allows_empty_targets else [target_column])]
        has_splits = _SPLIT_COLUMN in table.columns and request.needs_targets
        source: Any
        for where, cells, error in chain(table.rows, table.later_rows):
            if not (request.keeps_empty_rows or error or any(map(str.strip, cells.values()))):
                continue
            source = ""
            if wanted.needs_targets and target_column is None:
                where, error = (
                    table.name,
                    f"this needs labels, but there is no column for them beside {source_column!r}.",
                )
            elif empty := [column for column in required if not cells[column].strip()]:
                error = error or f"the {empty[0]!r} cell is empty. Fill it in, or remove the row."
            else:
                sources = [_source(cells, name, paths.get(name), folder) for name in inputs]
                source = dict(zip(parts.values(), sources, strict=True)) if parts else sources[0]
            target = None if target_column is None else cells[target_column].strip()
            yield Example(
                source,
                {table.headers[name]: cells[name].strip() for name in flags} or target,
                where,
                split=cells[_SPLIT_COLUMN].strip() if has_splits else None,
                group=None if group_column is None else cells[group_column].strip() or None,
                error=error,
            )


def _expected(request: ReadRequest) -> set[str]:
    chosen = filter(None, (request.input_column, request.target_column, *request.flag_columns, *request.parts))
    return {*map(column_name, chosen), *request.input_columns, *request.target_columns, *_PATH_COLUMNS}


def _unused(table: Table, used: set[str | None]) -> list[str]:
    """Without the index that pandas adds, and columns that hold nothing."""
    rest = (name for name in table.columns if name not in (*used, "column 1", "unnamed: 0", "__index_level_0__"))
    return [name for name in rest if any(row.cells[name].strip() for row in table.rows)]


def _name_unused(table: Table, unused: list[str], inputs: list[str]) -> None:
    listed = ", ".join(repr(table.headers[name][:40]) for name in unused[:20]) + ", ..." * (len(unused) > 20)
    other = max(unused, key=lambda name: sum(len(row.cells[name]) for row in table.rows[:_PROBED_ROWS]))
    notice(
        f"{len(unused):,} column(s) are not used: {listed}. To read one with the input, set "
        f"parts=[{','.join([*inputs, other])}]; in its place, data.input_column; for the labels, data.target_column; "
        f"and to keep groups in one split, data.group_column{'=group' * ('group' in unused)}.",
        where=table.name,
    )


def _in_sentences(table: Table, request: ReadRequest) -> tuple[Table, ReadRequest]:
    """A table with a word a row, as one with a sentence a row. A column numbers them, or empty rows part them."""
    names = [column_name(request.input_column)] if request.input_column else _WORD_COLUMNS
    word = next((name for name in names if name in table.columns), None)
    single = [
        name
        for name in table.columns
        if name in (word, *request.target_columns, column_name(request.target_column or ""))
    ]
    if word is None or any(_SEVERAL.search(row.cells[name]) for row in table.rows for name in single):
        return table, request
    keys = [name for name in table.columns if _SENTENCE_COLUMN.fullmatch(name) and name != word]
    keys = [name for name in keys if len({row.cells[name] for row in table.rows}) < len(table.rows)]
    if not keys and (request.keeps_empty_rows or all(any(row.cells.values()) for row in table.rows)):
        if request.needs_targets:
            notice("each row is one word, and so one example. Number the sentences in a column `sentence_id`.")
        return table, request
    sentences: list[list[Row]] = [[]]
    numbers: dict[str, str] = {}
    for row in chain(table.rows, table.later_rows):
        if row.error:
            raise HaltwiseError(f"{row.where}: {row.error}")
        given = {name: row.cells[name] for name in keys if row.cells[name]}  # Perhaps on a sentence's first row alone.
        is_empty = not any(row.cells.values())
        if (is_empty and not keys) or not given.items() <= numbers.items():
            sentences.append([])
        numbers |= given
        sentences[-1] += [] if is_empty else [row]
    columns, joined = tuple(name for name in table.columns if name not in keys), []
    for rows in filter(None, sentences):
        cells = defaultdict(str, rows[0].cells)
        for name in {*columns} - {_SPLIT_COLUMN, *GROUP_NAMES, column_name(request.group_column or "")}:
            listed = [row.cells[name].strip() for row in rows]
            cells[name] = json.dumps(listed, ensure_ascii=False) if all(listed) else ""
        cells[word] = " ".join(row.cells[word].strip() or "_" for row in rows)
        joined.append(Row(rows[0].where, cells))
    return Table(table.name, columns, table.headers, joined), replace(request, input_column=word)


def _source(cells: Mapping[str, str], column: str, of_file: ReadRequest | None, folder: Path) -> Any:
    if isinstance(cell := cells[column], Held):
        return cell.value
    if of_file is None:
        return cell
    file = _resolve(cell.strip(), folder)
    fields = {name: cells[name].strip() for name in of_file.excerpt_columns if cells[name]}
    starts = (cell for name, cell in fields.items() if name == of_file.excerpt_columns[0] or name.startswith("start"))
    return Excerpt(file, fields, next(starts, "")) if fields else file


def tables_at(path: Path) -> list[Path]:
    """The file itself, or the table or the shards that describe a folder. A stray one beside class folders does not."""
    children = [path] if path.is_file() else visible(path)
    tables = [each for each in children if Path(each.name.lower().removesuffix(".gz")).suffix in TABLE_SUFFIXES]
    tables = [each for each in tables if each.is_file()]
    plain = [each for each in tables if each.suffix.lower() in TEXT_SUFFIXES]
    has_classes = sum(child.is_dir() for child in children) > 1
    if not has_classes and are_shards(plain or tables):
        return plain or tables
    named = [each for each in plain if each.stem.lower() in _MANIFEST_NAMES and each.suffix != ".json"]
    return named if len(named) == 1 else []


def _flag_columns(table: Table, request: ReadRequest, *, is_first: bool) -> list[str]:
    """The columns that each say whether one label applies, if the table has its labels that way."""
    if not request.takes_flags:
        return []
    if request.flag_columns and (is_first or column_name(request.flag_columns[0]) in table.columns):
        return [found for name in request.flag_columns if (found := _named(table, request, name, "data.target_column"))]
    if not {column_name(request.target_column or ""), *request.target_columns}.isdisjoint(table.columns):
        return []
    spoken_for = (*ID_COLUMNS, *GROUP_NAMES, column_name(request.group_column or ""))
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


def _choose_columns(table: Table, request: ReadRequest, earlier: Mapping[str, bool]) -> tuple[str, str | None]:
    """The target is `None` where none is needed, and where no column is left for it."""
    source = _named(table, request, request.input_column, "data.input_column")
    lacks_target = column_name(request.target_column or "") in earlier.keys() - table.columns
    chosen = request.target_column if request.needs_targets and not lacks_target else None
    target = _named(table, request, chosen, "data.target_column")
    if target is None and request.needs_targets:
        target = _only(table, request.target_columns, "target", but=source)
    if source is None and not request.is_inline:
        with_files = [name for name in table.columns if _names_files(table, name, request.suffixes)]
        source = _only(table, {*with_files} & {*request.input_columns} or with_files, "input", but=target)
    if source is None:
        known = request.input_columns if request.is_inline else (*request.input_columns, *_PATH_COLUMNS)
        source = _only(table, known, "input", but=target)
    if source is None and request.target_kind == "text":
        source = _only(table, _SOURCE_COLUMNS, "input", but=target)

    unused = [name for name, was_used in earlier.items() if not was_used]
    spoken_for = (source, target, _SPLIT_COLUMN, *ID_COLUMNS, *GROUP_NAMES, *request.excerpt_columns, *unused)
    rest = [name for name in table.columns if {name, _joined(name)}.isdisjoint((*spoken_for, *request.target_columns))]
    needs_target = target is None and request.needs_targets
    if len(rest) == 1 and (source is None) != needs_target:
        if len(table.columns) > 2:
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


def _named(table: Table, request: ReadRequest, name: str | None, option: str) -> str | None:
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
    listed = ", ".join(repr(name[:40]) for name in candidates)
    options = " and ".join(f"data.{role}_column=NAME" for role in roles)
    return HaltwiseError(
        f"{table.name}: cannot tell which column holds the {' and which the '.join(roles)}, among {listed}. "
        f"The first row must name the columns; choose with {options} when you train, or rename the column."
    )


def _names_files(table: Table, column: str, suffixes: frozenset[str]) -> bool:
    cells = [cell for row in table.rows[:_PROBED_ROWS] if (cell := row.cells[column].strip())]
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
    return _named(table, request, request.group_column, "data.group_column") or next(found, None)


def _joined(column: str) -> str:
    return column.replace(" ", "_").replace("-", "_")


def _resolve(cell: str, folder: Path) -> Path:
    """Paths count from the table's folder, and may have been written on Windows. Common Voice leaves out `clips/`."""
    places = (folder / cell, folder / cell.replace("\\", "/"), folder / "clips" / cell)
    return next(filter(os.path.exists, places), places[1])
