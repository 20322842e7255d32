"""Finds the inputs and the targets among a table's columns."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any, final

from haltwise.data.formats.delimited import find_header
from haltwise.data.formats.pairs import by_query, graded, pair_columns, pair_in
from haltwise.data.formats.tables import (
    ID_COLUMNS,
    TEXT_SUFFIXES,
    Table,
    as_table,
    column_name,
    is_table_file,
    read_table,
)
from haltwise.data.formats.typed import Held, Rows
from haltwise.data.formats.wordrows import in_sentences
from haltwise.data.splitnames import GROUP_NAMES, SPLIT_COLUMN, SPLIT_NAMES, are_shards, split_of, visible
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise_runtime import options as base
from haltwise_runtime.errors import HaltwiseError, notice, suggest
from haltwise_runtime.examples import Example, Excerpt, suffix_among
from haltwise_runtime.textfiles import Lines

_PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path")
_SOURCE_COLUMNS = ("source", "src", "prompt", "question", "instruction", "article", "document")  # Of a text to write.
_START_COLUMNS = ("start", "begin", "onset")
_NESTED = re.compile(r'(?:\{"([^"]*)": |\[["{]).*[\]}]', re.DOTALL)
_LINK = re.compile(r"(https?|s3|gs)://\S+")
_FILE_GROUP_COLUMNS = ("subject",)  # Beside text, a "subject" is a message's title rather than a person.
_MANIFEST_NAMES = ("metadata", "manifest", "labels", "annotations", "data")
_FLAG = re.compile(r"([01]([.,]0+)?(e\+?0+)?|true|false|yes|no)?")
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
        self._earlier: dict[str, bool] = {}  # Whether each column was used. A test table may lack the labels'.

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
            yield from by_query(self._examples(table, request, file.parent), request)

    def read_rows(self, rows: Rows, name: str, request: ReadRequest) -> Iterator[Example]:
        """Those of a table in memory."""
        table = as_table(rows, name, _expected(request), is_lazy=not request.needs_targets)
        return by_query(self._examples(table, request, Path()), request)

    def _examples(self, table: Table, request: ReadRequest, folder: Path) -> Iterator[Example]:
        """Paths count from `folder`. A row that lacks a cell comes with an `error`."""
        if request.labels_places:
            table, request = in_sentences(table, request)
        elif request.is_training:
            _name_nested(table, request)
        flags = _flag_columns(table, request, is_first=request.is_training and not self._earlier)
        parts = {
            _named(table, replace(request, is_training=True), name, "a part") or name: name for name in request.parts
        }
        may_be_text = request.is_inline or not any(_names_files(table, e, request.suffixes) for e in table.columns)
        pair = pair_columns(table, request) if may_be_text or request.needs_pairs else ()
        several = [*parts, *pair]
        others = replace(table, columns=tuple(name for name in table.columns if name not in (*flags, *several[1:])))
        wanted = replace(request, needs_targets=request.needs_targets and not flags)
        source_column, target_column = _choose_columns(
            others, replace(wanted, input_column=several[0]) if several else wanted, self._earlier
        )
        inputs = {column: request.parts[name] for column, name in parts.items()}
        inputs = inputs or dict.fromkeys(pair or [source_column], request)
        paths = {column: each for column, each in inputs.items() if not pair and _holds_paths(table, column, each)}
        group_column = _group_column(table, request, bool(paths), taken=(*inputs, target_column))
        timed = {name for each in paths.values() for name in each.excerpt_columns}
        excerpts = {name: _joined(name) for name in table.columns if _joined(name) in timed}
        unused = _unused(table, {*inputs, *flags, *excerpts, target_column, group_column, SPLIT_COLUMN})
        self._earlier |= {name: name not in unused for name in table.columns}
        is_settled = request.is_inline is not None or parts or not paths  # Else it is read again, for one modality.
        if is_settled:
            _name_unused(table, unused, list(inputs), request)
        if request.is_training and not paths:
            _name_links(table, source_column)

        required = [*(pair[:1] if pair and (request.target_kind == "ranking" or not request.needs_targets) else inputs)]
        required += [] if target_column is None or request.allows_empty_targets else [target_column]
        has_splits = SPLIT_COLUMN in table.columns and (request.needs_targets or request.skips_test)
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
            elif pair:
                source = pair_in(cells, pair, request)
            else:
                sources = [_source(cells, name, paths.get(name), excerpts, folder) for name in inputs]
                source = dict(zip(parts.values(), sources, strict=True)) if parts else sources[0]
            target = None if target_column is None else cells[target_column].strip()
            try:
                target = graded(source, target, target_column) if pair else target
            except HaltwiseError as fault:
                error = str(fault)
            yield Example(
                source,
                {table.headers[name]: cells[name].strip() for name in flags} or target,
                where,
                split=cells[SPLIT_COLUMN].strip() if has_splits else None,
                group=None if group_column is None else cells[group_column].strip() or None,
                error=error,
            )


def _expected(request: ReadRequest) -> set[str]:
    chosen = filter(None, (request.input_column, request.target_column, *request.flag_columns, *request.parts))
    paired = (name for names in request.pair_columns for name in names)
    return {*map(column_name, chain(chosen, paired)), *request.input_columns, *request.target_columns, *_PATH_COLUMNS}


def _unused(table: Table, used: set[str | None]) -> list[str]:
    """Without the index that pandas adds, and columns that hold nothing."""
    rest = (name for name in table.columns if name not in (*used, "column 1", "unnamed: 0", "__index_level_0__"))
    return [name for name in rest if any(row.cells[name].strip() for row in table.rows)]


def _name_unused(table: Table, unused: list[str], inputs: list[str], request: ReadRequest) -> None:
    if not request.is_training:  # No setting would make a trained model read these.
        usual = (*ID_COLUMNS, *GROUP_NAMES, *request.target_columns, request.target_column, request.group_column)
        unused = [name for name in unused if name not in map(column_name, filter(None, usual))]
    if not unused:
        return
    listed = ", ".join(repr(table.headers[name][:40]) for name in unused[:20]) + ", ..." * (len(unused) > 20)
    cells = {name: [row.cells[name] for row in table.rows[:_PROBED_ROWS]] for name in unused if name not in ID_COLUMNS}
    if request.is_training:
        advice = (
            "For the input, set data.input_column; for the labels, data.target_column; "
            f"and to keep groups in one split, data.group_column{'=group' * ('group' in unused)}."
        )
        if splits := [name for name in cells if {*map(column_name, cells[name])} <= SPLIT_NAMES.keys()]:
            advice += f" To split by {splits[0]!r}, call it {SPLIT_COLUMN!r}."
        elif cells and not request.labels_places and request.target_kind != "transcript":
            longest = max(cells, key=lambda name: sum(map(len, cells[name])))
            advice = f"To read one with the input, set parts=[{','.join([*inputs, longest])}]. {advice}"
    else:
        advice = f"The model reads {' and '.join(map(repr, inputs))}."
    if request.is_inline is False and {"start", "end"} <= {*request.excerpt_columns}:
        advice += " A part of a file is picked by columns called start and end."
    notice(f"{len(unused):,} column(s) are not used: {listed}. {advice}", where=table.name)


def _name_nested(table: Table, request: ReadRequest) -> None:
    """JSON may be the very text that is meant, or hold it."""
    texts = {*request.input_columns, *_SOURCE_COLUMNS, column_name(request.input_column or "")}
    if request.target_kind in ("text", "transcript"):
        texts |= {*request.target_columns, column_name(request.target_column or "")}
    for name in table.columns if len(table.columns) == 1 else sorted(texts.intersection(table.columns)):
        found = [_NESTED.fullmatch(cell) for row in table.rows[:_PROBED_ROWS] if (cell := row.cells[name])]
        if found and found[0] and all(found):
            notice(
                f"the column {name!r} holds JSON, which is read as text, brackets and all. To read one field, give "
                f"a name such as {name}.{found[0][1] or 0} in data.input_column or data.target_column.",
                where=table.name,
            )


def _name_links(table: Table, column: str) -> None:
    """Annotation tools export links in the place of pictures and recordings."""
    if all(_LINK.fullmatch(row.cells[column].strip()) for row in table.rows[:_PROBED_ROWS]):
        notice(
            f"the column {column!r} holds links, which are read as text and not followed. "
            "To learn from the files, download them and list their paths.",
            where=table.name,
        )


def _source(
    cells: Mapping[str, str], column: str, of_file: ReadRequest | None, excerpts: Mapping[str, str], folder: Path
) -> Any:
    """`excerpts` has the modality's name for each column that picks a part of a file."""
    if isinstance(cell := cells[column], Held):
        return cell.value
    if of_file is None:
        return cell
    file = _resolve(cell.strip(), folder)
    given = {name: cells[its].strip() for its, name in excerpts.items() if cells[its]}
    fields = {name: given[name] for name in of_file.excerpt_columns if name in given}
    starts = (cell for name, cell in fields.items() if name.startswith((of_file.excerpt_columns[0], *_START_COLUMNS)))
    return Excerpt(file, fields, next(starts, "")) if fields else file


def tables_at(path: Path) -> list[Path]:
    """The file itself, or the table or the shards that describe a folder. A stray one beside class folders does not."""
    children = [path] if path.is_file() else visible(path)
    tables = list(filter(is_table_file, children))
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
    if request.target_kind == "text" and not (source and any(row.cells[source] for row in table.rows)):
        source = _only(table, _SOURCE_COLUMNS, "input", but=target) or source  # Instructions may come with no input.

    unused = [name for name, was_used in earlier.items() if not was_used]
    spoken_for = (source, target, SPLIT_COLUMN, *ID_COLUMNS, *GROUP_NAMES, *request.excerpt_columns, *unused)
    rest = [name for name in table.columns if {name, _joined(name)}.isdisjoint((*spoken_for, *request.target_columns))]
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
    listed = ", ".join(repr(name[:40]) for name in candidates) or ", ".join(map(repr, table.headers))
    options = " and ".join(f"data.{role}_column=NAME" for role in roles)
    return HaltwiseError(
        f"{table.name}: cannot tell which column holds the {' and which the '.join(roles)}, among {listed}. "
        f"The first row must name the columns; choose with {options} when you train, or rename the column."
        + " A field inside JSON is named with dots, as in data.text or answers.0."
        * any(map(_NESTED.fullmatch, table.rows[0].cells.values()))
    )


def _names_files(table: Table, column: str, suffixes: frozenset[str]) -> bool:
    cells = [cell for row in table.rows[:_PROBED_ROWS] if (cell := row.cells[column].strip())]
    return 2 * sum(suffix_among(cell, suffixes) is not None for cell in cells) > len(cells)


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
    """Paths count from the table's folder, and may have been copied on Windows. Common Voice leaves out `clips/`."""
    places = (folder / cell, folder / cell.strip('"').replace("\\", "/"), folder / "clips" / cell)
    return next(filter(os.path.exists, places), places[1])
