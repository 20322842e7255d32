"""Reads a table's rows as examples."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, final

from haltwise.data.formats.columns import (
    NESTED,
    PATH_COLUMNS,
    PROBED_ROWS,
    SOURCE_COLUMNS,
    choose_columns,
    find_flag_columns,
    find_group_column,
    is_path_column,
    named_column,
    names_files,
    resolve_path,
    underscored,
)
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
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example, Excerpt
from haltwise_runtime.textfiles import Lines

_START_COLUMNS = ("start", "begin", "onset")
_LINK = re.compile(r"(https?|s3|gs)://\S+")
_MANIFEST_NAMES = ("metadata", "manifest", "labels", "annotations", "data")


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
        flags = find_flag_columns(table, request, is_first=request.is_training and not self._earlier)
        parts = {
            named_column(table, replace(request, is_training=True), name, "a part") or name: name
            for name in request.parts
        }
        may_be_text = request.is_inline or not any(names_files(table, e, request.suffixes) for e in table.columns)
        pair = pair_columns(table, request) if may_be_text or request.needs_pairs else ()
        several = [*parts, *pair]
        others = replace(table, columns=tuple(name for name in table.columns if name not in (*flags, *several[1:])))
        wanted = replace(request, needs_targets=request.needs_targets and not flags)
        source_column, target_column = choose_columns(
            others, replace(wanted, input_column=several[0]) if several else wanted, self._earlier
        )
        inputs = {column: request.parts[name] for column, name in parts.items()}
        inputs = inputs or dict.fromkeys(pair or [source_column], request)
        paths = {column: each for column, each in inputs.items() if not pair and is_path_column(table, column, each)}
        group_column = find_group_column(table, request, bool(paths), taken=(*inputs, target_column))
        timed = {name for each in paths.values() for name in each.excerpt_columns}
        excerpts = {name: underscored(name) for name in table.columns if underscored(name) in timed}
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
    return {*map(column_name, chain(chosen, paired)), *request.input_columns, *request.target_columns, *PATH_COLUMNS}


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
    cells = {name: [row.cells[name] for row in table.rows[:PROBED_ROWS]] for name in unused if name not in ID_COLUMNS}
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
    texts = {*request.input_columns, *SOURCE_COLUMNS, column_name(request.input_column or "")}
    if request.target_kind in ("text", "transcript"):
        texts |= {*request.target_columns, column_name(request.target_column or "")}
    for name in table.columns if len(table.columns) == 1 else sorted(texts.intersection(table.columns)):
        found = [NESTED.fullmatch(cell) for row in table.rows[:PROBED_ROWS] if (cell := row.cells[name])]
        if found and found[0] and all(found):
            notice(
                f"the column {name!r} holds JSON, which is read as text, brackets and all. To read one field, give "
                f"a name such as {name}.{found[0][1] or 0} in data.input_column or data.target_column.",
                where=table.name,
            )


def _name_links(table: Table, column: str) -> None:
    """Annotation tools export links in the place of pictures and recordings."""
    if all(_LINK.fullmatch(row.cells[column].strip()) for row in table.rows[:PROBED_ROWS]):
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
    file = resolve_path(cell.strip(), folder)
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
