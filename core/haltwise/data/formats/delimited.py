"""Works out the delimiter, the header and the quoting of CSV and TSV text, which `csv` then splits."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, final

from haltwise_runtime.errors import HaltwiseError, notice

NO_DELIMITER = "\uffff"  # No text holds it, so each line is one cell.
SAMPLE_ROWS = 100
_DELIMITERS = ",\t;|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_MAX_TITLE_ROWS = 30

# Quotes that are not plainly CSV's: inside a cell that is not quoted, not doubled, or round several lines or rows.
_Quotes = Literal["", "bare", "single", "unclosed", "lines", "rows"]


@final
class Record(NamedTuple):
    """The cells of the row that starts on `line`, and the text that they came from."""

    line: int
    cells: list[str]
    text: str = ""
    quotes: _Quotes = ""

    @property
    def width(self) -> int:
        """The number of cells, up to the last that holds something."""
        return next((count for count in range(len(self.cells), 0, -1) if self.cells[count - 1].strip()), 0)


@final
class Header(NamedTuple):
    """The record that names the columns. The fields before it say how likely that is, the weightiest first."""

    known_names: int
    has_columns: tuple[bool, bool]
    regularity: float
    titles: int  # Negated, as fewer are likelier.
    record: Record
    delimiter: str = ""

    @property
    def is_prose(self) -> bool:
        """A sentence, whose commas are followed by spaces."""
        return self.known_names < 2 and any(cell.startswith(" ") for cell in self.record.cells[1:])


def find_header(
    lines: Iterable[str], path: Path, is_expected: Callable[[str], bool], *, of_inputs: bool = False
) -> Header | None:
    """Try each delimiter on the first rows, and keep the likeliest header. None means that the text has no cells."""
    usual, head = "," if ".csv" in path.name.lower() else "\t", list(islice(lines, 10 * SAMPLE_ROWS))
    delimiters = usual + _DELIMITERS.replace(usual, "")
    if head and (declared := _DECLARED_DELIMITER.match(head[0])):
        delimiters, head[0] = declared[1], "\n"
    found = []
    for delimiter in delimiters:
        if (header := header_among(_split(head, delimiter), is_expected, of_inputs)) is None:
            return None
        is_single = len(header.record.cells) == 1 and delimiter != "\t"
        found.append(header._replace(delimiter=NO_DELIMITER if is_single else delimiter))
    return max(found, key=lambda header: (*header[:4], header.record.width))


def header_among(records: Iterable[Record], is_expected: Callable[[str], bool], of_inputs: bool) -> Header | None:
    if not (sample := list(islice((record for record in records if record.width), SAMPLE_ROWS))):
        return None
    hits = [sum(map(is_expected, record.cells)) for record in sample[: _MAX_TITLE_ROWS + 1]]
    candidates = [index for index, count in enumerate(hits) if _may_be_header(sample, index, count)]
    candidates = [index for index in candidates if not (of_inputs and index and _may_be_input(sample, index, hits))]
    index = max(candidates, key=lambda index: (hits[index], sample[index].width > 1))
    top = sample[index]
    return Header(hits[index], (top.width > 1, len(top.cells) > 1), _regularity(sample[index:]), -index, top)


def _may_be_header(sample: Sequence[Record], index: int, hits: int) -> bool:
    """Rows above the header are dropped, so a lower row needs evidence that they are no part of the table."""
    if index == 0 or hits > 1:
        return True
    top, above = sample[index], sample[:index]
    follows_gap = top.line > above[-1].line + max(1, above[-1].text.count("\n"))
    widest_title = max(record.width for record in above)
    if hits:
        return follows_gap or widest_title < top.width
    if widest_title >= top.width or index == len(sample) - 1 or _regularity(sample[index:]) < 0.9:
        return False
    # A comma and then a space is prose, as in a one-column table of sentences.
    return follows_gap or (widest_title == 1 and not top.cells[1].startswith(" "))


def _may_be_input(sample: Sequence[Record], index: int, hits: Sequence[int]) -> bool:
    """Every input needs its answer, so a title is dropped only from above what is plainly a table of named columns."""
    top, below = sample[index], sample[index:]
    if not hits[index] or top.width < 2 or len(below) < 2 or _regularity(below) < 0.9:
        return True
    is_wider = all(record.width < top.width for record in sample[:index])
    if hits[index] == 1:
        return not is_wider or top.cells[1].startswith(" ")
    return not is_wider and hits[0] > 0


def _regularity(records: Sequence[Record]) -> float:
    return sum(len(record.cells) == len(records[0].cells) for record in records) / len(records)


def read_records(lines: Callable[[], Iterable[str]], path: Path, top: Record, delimiter: str) -> Iterator[Record]:
    """From `top` on. Quotes may enclose cells, as Excel's do, or as Spark's do, or be text, as in Common Voice."""

    is_spaced = top.width > 1 and all(each.startswith(" ") for each in top.text.split(delimiter)[1 : top.width])
    records = partial(_split, delimiter=delimiter, line=top.line, width=len(top.cells), is_spaced=is_spaced)

    def body() -> Iterator[str]:
        return islice(lines(), top.line - 1, None)

    def unescaped() -> Iterator[str]:
        return (re.sub(r'\\(["\\])', lambda match: match[1].replace('"', '""'), line) for line in body())

    def oddities(text: Iterable[str]) -> dict[_Quotes, int]:
        first: dict[_Quotes, int] = {}
        for record in records(text):
            first.setdefault(record.quotes, record.line)
        return first

    odd, faults = oddities(body()), {"single", "unclosed"}
    if faults & odd.keys() and not {"bare", *faults} & oddities(unescaped()).keys():
        return records(unescaped())
    joins_rows = "rows" in odd and "lines" not in odd
    if delimiter == "\t" and '"' not in top.text and any(odd):
        tabs = {line.count("\t") for line in body() if line.strip()}
        is_text = (len(tabs) == 1 and bool({"bare", *faults} & odd.keys())) or ("unclosed" in odd and 0 not in tabs)
        if not is_text and (is_text := len(tabs) == 1 and joins_rows and top.width > 1):
            notice("this line is a whole row, so quotes in this file were read as text.", where=f"{path}:{odd['rows']}")
        if is_text:
            return (Record(number, line.rstrip("\n").split("\t")) for number, line in enumerate(body(), top.line))
    advice = 'Quote the whole cell, and write each quote inside it twice ("").'
    if "unclosed" in odd:
        raise HaltwiseError(f"{path}:{odd['unclosed']}: a cell opens with a quote that is not closed. {advice}")
    if joins_rows:
        notice(
            f"quotes join this line and the next into one row. If they are two, mend the quotes. {advice}",
            where=f"{path}:{odd['rows']}",
        )
    if "single" in odd:
        notice(f"a cell's outer quotes were kept as text. {advice}", where=f"{path}:{odd['single']}")
    return records(body())


def _split(
    lines: Iterable[str], delimiter: str, line: int = 1, width: int = 0, is_spaced: bool = False
) -> Iterator[Record]:
    """A faulty quote is flagged, not raised, since the delimiter may be a wrong guess."""
    csv.field_size_limit(2**31 - 1)
    taken: list[str] = []

    def take(text: str) -> str:
        taken.append(text)
        return text

    reader = csv.reader(map(take, lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = []
        if not taken:
            return
        record = Record(line, cells or [], "".join(taken))
        yield _with_quotes(record, delimiter, width) if '"' in record.text else record
        line += len(taken)
        taken.clear()


def _with_quotes(record: Record, delimiter: str, width: int) -> Record:
    text, cells = record.text.removesuffix("\n"), record.cells
    pieces = text.split(delimiter)
    bare = {cell for cell in cells if '"' in cell}.intersection(pieces)
    if not cells or any(cell.lstrip(" ").startswith('"') for cell in bare):  # Spaces round quotes, or a fault.
        cells, unpadded = [], re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text)
        with suppress(csv.Error):
            cells = next(csv.reader([unpadded], delimiter=delimiter, strict=True, skipinitialspace=True))
    if not cells:
        if "\n" in text or any(each.lstrip(" ").startswith('"') and each.count('"') % 2 for each in pieces):
            return record._replace(cells=pieces, quotes="unclosed")
        cells = [re.sub(r'^ *"([^"]*)" *$', r"\1", each) for each in pieces]
        return record._replace(cells=cells, quotes="single" if any(re.fullmatch('".*"', c) for c in cells) else "bare")
    if "\n" in text:
        are_rows = all(line.count(delimiter) + 1 == width for line in text.split("\n"))
        return record._replace(cells=cells, quotes="rows" if are_rows else "lines")
    return record._replace(cells=cells, quotes="bare" if bare.intersection(cells) else "")
