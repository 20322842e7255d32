"""Read a table of any format into rows of the user's own strings."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple, final

from haltwise.data.formats.archives import COMPRESSED, check_zip, unpacked
from haltwise.data.formats.delimited import (
    NO_DELIMITER,
    SAMPLE_ROWS,
    Header,
    Record,
    find_header,
    header_among,
    read_records,
)
from haltwise.data.formats.jsonrows import json_rows
from haltwise.data.formats.typed import Rows, as_cell, parquet_rows
from haltwise.data.splitnames import SPLIT_COLUMN, SPLIT_NAMES
from haltwise_runtime.errors import HaltwiseError, notice, suggest
from haltwise_runtime.textfiles import Lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TEXT_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)
_PARQUET_SUFFIXES = (".parquet", ".pq", ".parquet.gzip")  # The last is pandas' name for one compressed inside.
_SUFFIXES = (*TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, *_PARQUET_SUFFIXES, ".xls", ".ods")
ID_COLUMNS = ("", "id", "idx", "index", "unnamed: 0", "__index_level_0__")
_NO_HEADER = Record(0, ["line"])
_REPEATED = "the header is repeated, as in joined files. Its {:,} repeat(s) were passed over."
_SHORT = "this row has fewer cells than the header ({:,} in all do). The missing cells were read as empty."


@final
class Row(NamedTuple):
    """Its place, such as "a.csv:12", and its cells by column. A cell that it lacks is empty."""

    where: str
    cells: Mapping[str, str]
    error: str | None = None  # Of a malformed row among inputs, after which the others are still read.


@final
@dataclass(frozen=True)
class Table:
    """At least one row, under columns that are spelt as `column_name` spells them."""

    name: str
    columns: tuple[str, ...]
    headers: Mapping[str, str]  # Each column as the user spelt it.
    rows: list[Row]
    later_rows: Iterable[Row] = ()  # Of a lazy table, which has not read them yet.


def is_table_file(path: Path) -> bool:
    name = path.stem if path.suffix.lower() in COMPRESSED else path.name
    return name.lower().endswith(_SUFFIXES) and path.is_file()


def read_table(path: Path, expected: Collection[str] = (), *, is_lazy: bool = False, sheet: str | None = None) -> Table:
    """`expected` holds likely column names, which help to find the header.

    A table of inputs alone `is_lazy`. It may also lack a header.
    """

    def is_expected(cell: str) -> bool:
        return column_name(cell) in expected

    file = unpacked(path) if path.suffix.lower() in COMPRESSED else path
    rows: Rows
    if (suffix := file.suffix.lower()) in (".xls", ".ods"):
        raise HaltwiseError(f"{path}: this kind of spreadsheet cannot be read. Save it as .xlsx or as 'CSV UTF-8'.")
    if file.name.lower().endswith(_PARQUET_SUFFIXES):
        rows = parquet_rows(file, str(path))
    elif suffix in _WORKBOOK_SUFFIXES:
        rows = _sheet_rows(file, is_expected, is_lazy, sheet)
    elif suffix in _JSON_SUFFIXES:
        rows = json_rows(_unfenced(Lines(file)), path, is_expected, is_lazy)
    else:
        rows = _delimited_rows(Lines(file), path, suffix == ".txt", is_expected, is_lazy)
    return as_table(rows, str(path), expected, is_lazy=is_lazy)


def as_table(found: Rows, name: str, expected: Collection[str], *, is_lazy: bool) -> Table:
    headers: dict[str, str] = {}
    dotted = [each for each in expected if "." in each]

    @lru_cache(maxsize=64)
    def columns(*given: str) -> list[str]:
        names = list(map(column_name, given))
        if len(set(names)) < len(names):
            twice = next(each for each in names if names.count(each) > 1)
            raise HaltwiseError(f"{name}: two columns are named {twice!r}, case aside. Rename or remove one.")
        headers.update(zip(names, map(str.strip, given), strict=True))
        return names

    def row(where: str, keys: list[str], cells: list[str] | str) -> Row:
        if isinstance(cells, list):
            if dotted:
                pairs = [each for pair in zip(keys, cells, strict=False) for each in _fields(*pair, dotted)]
                keys, cells = [key for key, _ in pairs], [cell for _, cell in pairs]
            return Row(where, defaultdict(str, zip(columns(*keys), cells, strict=False)))
        if not (is_lazy and headers):
            raise HaltwiseError(f"{where}: {cells}")
        return Row(where, defaultdict(str), cells)

    rows = starmap(row, found)
    if not (held := list(islice(rows, 10 * SAMPLE_ROWS if is_lazy else None))):
        raise HaltwiseError(f"{name}: the table has no rows. Add some, or export it again.")
    return Table(name, tuple(headers), headers, held, rows)


def _fields(key: str, cell: str, dotted: Collection[str]) -> list[tuple[str, str]]:
    """Where a name such as `translation.en` is expected, each field of the JSON in that column is a column."""
    if cell.startswith(("{", "[")) and any(name.startswith(f"{column_name(key)}.") for name in dotted):
        with suppress(ValueError, RecursionError):
            whole = json.loads(cell, parse_float=str)
            items = whole.items() if isinstance(whole, dict) else enumerate(whole)
            return [each for inner, value in items for each in _fields(f"{key}.{inner}", as_cell(value), dotted)]
    return [(key, cell)]


def column_name(header: str) -> str:
    """The spelling under which a column is known, whatever its case and the spaces around it."""
    return header.strip().casefold()


def _unfenced(lines: Iterable[str]) -> Iterator[str]:
    """Without Markdown's fence, and the byte-order marks of joined files. Lines keep their numbers."""
    is_fenced = False
    for number, line in enumerate(lines):
        is_fence = (is_fenced or number == 0) and re.fullmatch(r"```\w*\s*", line) is not None
        is_fenced |= is_fence
        yield "\n" if is_fence else line.removeprefix("\ufeff")


def _delimited_rows(lines: Lines, path: Path, is_text: bool, is_expected: Callable[[str], bool], is_lazy: bool) -> Rows:
    if (header := find_header(_unfenced(lines), path, is_expected, of_inputs=is_lazy)) is None:
        return ()
    if is_lazy and is_text and not (header.known_names and header.record.width > 1 and not header.is_prose):
        return _under(_NO_HEADER, (Record(at, [line.removesuffix("\n")]) for at, line in enumerate(lines, 1)), path)
    if is_lazy and _is_headless(header, path):
        return _under(_NO_HEADER, read_records(lambda: lines, path, Record(1, [""]), NO_DELIMITER), path)
    records = read_records(lambda: _unfenced(lines), path, header.record, header.delimiter)
    if is_lazy and header.record.width > 1:  # Unlike a row of empty cells, a blank line is no input.
        records = (each for each in records if len(each.cells) > 1 or each.width)
    return _under(next(records), records, path, header.titles)


def _is_headless(header: Header, path: Path) -> bool:
    """Whether the first row of inputs is one of them, rather than the name of their column."""
    first = header.record.cells[0]
    if header.known_names or (header.record.width > 1 and column_name(first) in ID_COLUMNS):
        return False
    if header.record.width > 1 and header.regularity > 0.9 and not header.is_prose:
        return False
    if header.record.width == 1 and first.strip().isidentifier():
        notice(f"{first!r} was taken for the header. If it is an input, put a row `input` above it.", where=str(path))
        return False
    notice("no column is named here, so every row, the first too, was taken whole for an input.", where=str(path))
    return True


def _sheet_rows(path: Path, is_expected: Callable[[str], bool], is_lazy: bool, chosen: str | None) -> Rows:
    import openpyxl

    def cell(value: Any) -> str:
        """Excel escapes control characters, as in `_x000D_` for a carriage return, and openpyxl leaves them so."""
        text = re.sub("_x(00[01][0-9A-Fa-f])_", lambda match: chr(int(match[1], 16)), as_cell(value))
        return re.sub("\r\n?", "\n", text)

    def records(sheet: Any) -> Iterator[Record]:
        sheet.reset_dimensions()  # Some writers declare them wrongly.
        return (Record(number, [*map(cell, row)] or [""]) for number, row in enumerate(sheet.values, start=1))

    try:
        check_zip(path)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            headers = {each.title: header_among(records(each), is_expected, is_lazy) for each in book.worksheets}
            found = {title: header for title, header in headers.items() if header}
            if chosen is not None and chosen not in found:
                raise HaltwiseError(f"{path}: no sheet {chosen!r} has cells. {suggest(chosen, found)}")
            most = max((each.known_names for each in found.values()), default=0)
            titles = [chosen] if chosen else [title for title, each in found.items() if each.known_names == most]
            setting = "Choose with data.reader=table data.options.sheet=NAME."
            are_splits = len(titles) > 1 and all(column_name(title) in SPLIT_NAMES for title in titles)
            if len(titles) > 1 and not are_splits:
                raise HaltwiseError(
                    f"{path}: the sheets {' and '.join(map(repr, titles))} each hold a table. {setting}"
                )
            if others := [repr(title) for title in found if title not in titles and not chosen]:
                notice(f"{len(others)} sheet(s) are not used: {', '.join(others)}. {setting}", where=str(path))
            for title, header in ((title, found[title]) for title in titles):
                is_headless = is_lazy and header.record.width == 1 and _is_headless(header, path)
                top = _NO_HEADER if is_headless else header.record
                body = islice(records(book[title]), top.line, None)
                even = (
                    each._replace(cells=each.cells[: each.width] + [""] * (top.width - each.width)) for each in body
                )
                rows = _under(top, even, f"{path}, {title}" if are_splits else path, header.titles)
                yield from _in_split(rows, title) if are_splits else rows
    except HaltwiseError:
        raise
    except Exception as error:  # openpyxl has no error class for bad bytes.
        raise HaltwiseError(f"{path}: cannot be read as a workbook ({error}). Save it again as .xlsx.") from error


def _in_split(rows: Rows, split: str) -> Rows:
    for where, names, cells in rows:
        yield where, [SPLIT_COLUMN, *names], [split, *cells] if cells and isinstance(cells, list) else cells


def _under(top: Record, body: Iterator[Record], path: Path | str, titles: int = 0) -> Rows:
    """The rows below a header, up to the last that holds something."""
    if titles:
        cause = f"this line was taken for the header, and those above it for a title: {-titles} row(s) are not used."
        notice(cause, where=f"{path}:{top.line}")
    width, head = top.width, list(islice(body, SAMPLE_ROWS))
    # pandas leaves its index column unnamed.
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(top.cells[:width], start=1)]
    # Spare empty cells are harmless on every row. On one row alone, they betray cells that have shifted right.
    most_cells = max(len(top.cells), min((len(each.cells) for each in head if each.width), default=0))
    spelt = [column_name(cell) for cell in top.cells[:width]]
    empty: list[int] = []
    firsts, counts = dict[str, str](), Counter[str]()
    for record in chain(head, body):
        where, cells = f"{path}:{record.line}", record.cells
        if not record.width and '"' not in record.text:
            empty.append(record.line)
            continue
        yield from ((f"{path}:{line}", names, []) for line in empty)
        empty.clear()
        if record.width > width or (record.width and len(cells) > most_cells):
            cause = f"this row has {len(cells)} cells, but the header on line {top.line} names {width}."
            yield (
                where,
                names,
                f"{cause} Put double quotes around a cell that holds the delimiter, or name every column.",
            )
            continue
        is_repeat = width > 1 and column_name(cells[0]) in spelt and {*map(column_name, cells[:width])} == {*spelt}
        if is_repeat and [*map(column_name, cells[:width])] != spelt:
            raise HaltwiseError(f"{where}: the header is repeated in another order. Put joined files' columns alike.")
        if is_repeat or len(cells) < width:
            cause = _REPEATED if is_repeat else _SHORT
            firsts.setdefault(cause, where)
            counts[cause] += 1
        if not is_repeat:
            yield where, names, cells
    for cause, where in firsts.items():
        notice(cause.format(counts[cause]), where=where)
