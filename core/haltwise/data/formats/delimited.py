"""Split CSV and TSV text into records, having worked out its delimiter, header and quoting.

The `csv` module is no help here: it limits a cell's length through a process-wide setting, and it cannot say whether
a quote was bare, which is what tells the two kinds of TSV apart.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, final

from haltwise.errors import HaltwiseError, notice

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\n"  # No line holds it, so each is one cell.
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)
_MAX_TITLE_ROWS = 30
_SAMPLE_ROWS = 100


@final
@dataclass(frozen=True, slots=True)
class Record:
    """The cells of one row, which a quoted line break spreads from `line` to `last_line`."""

    line: int
    last_line: int
    cells: list[str]
    has_bare_quote: bool = False
    has_unclosed_quote: bool = False

    @property
    def width(self) -> int:
        """The number of cells, up to the last that holds something."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


@final
class Header(NamedTuple):
    """The record that names the columns, and the delimiter that splits it."""

    record: Record
    delimiter: str


def find_header(text: str, path: Path, *, is_expected: Callable[[str], bool]) -> Header | None:
    """Try each delimiter on the first rows, and keep the likeliest header. None means that the text has no cells."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiters = usual + _DELIMITERS.replace(usual, "")
    if declared := _DECLARED_DELIMITER.match(text):
        delimiters, text = declared[1], text[declared.end() :]
    if not text.strip(delimiters + " \n"):
        return None

    readings = []
    for delimiter in delimiters:
        sample = list(islice(_split(text, delimiter), _SAMPLE_ROWS))
        if not sample:
            return None
        hits = [sum(map(is_expected, record.cells)) for record in sample[: _MAX_TITLE_ROWS + 1]]
        candidates = [index for index, count in enumerate(hits) if _may_be_header(sample, index, count)]
        index = max(candidates, key=lambda index: (hits[index], sample[index].width > 1))
        top = sample[index]
        score = (hits[index], top.width > 1, len(top.cells) > 1, _regularity(sample[index:]), -index, top.width)
        readings.append((score, Header(top, delimiter), sample[:index]))
    _, header, titles = max(readings, key=lambda reading: reading[0])

    if titles:
        notice(f"{path}:{header.record.line}: this line was taken for the header, and those above it for a title.")
    if len(header.record.cells) == 1 and header.delimiter != "\t":
        return Header(header.record, _NO_DELIMITER)
    return header


def read_records(text: str, path: Path, header: Header) -> list[Record]:
    """The header and the records below it, without the empty ones."""
    top, delimiter = header
    records = [record for record in _split(text, delimiter) if record.line >= top.line]
    if any(record.has_unclosed_quote or record.has_bare_quote or record.last_line > record.line for record in records):
        records = _settle_quotes(records, text, path, header)
    if top.width > 1 and all(cell.startswith(" ") for cell in top.cells[1 : top.width]):
        # The header shows that a space belongs to the delimiter.
        for record in records:
            record.cells[1:] = [cell.removeprefix(" ") for cell in record.cells[1:]]
    return records


def _may_be_header(sample: Sequence[Record], index: int, hits: int) -> bool:
    """Rows above the header are dropped, so a lower row needs evidence that they are no part of the table."""
    if index == 0 or hits > 1:
        return True
    top, above = sample[index], sample[:index]
    follows_gap = top.line > above[-1].last_line + 1
    widest_title = max(record.width for record in above)
    if hits:
        return follows_gap or widest_title < top.width
    if widest_title >= top.width or index == len(sample) - 1 or _regularity(sample[index:]) < 0.9:
        return False
    # A comma and then a space is prose, as in a one-column table of sentences.
    return follows_gap or (widest_title == 1 and not top.cells[1].startswith(" "))


def _regularity(records: Sequence[Record]) -> float:
    return sum(len(record.cells) == len(records[0].cells) for record in records) / len(records)


def _settle_quotes(quoted: list[Record], text: str, path: Path, header: Header) -> list[Record]:
    """Choose between quotes that enclose cells, as Excel's do, and quotes that are plain text, as in Common Voice."""
    top, delimiter = header
    lines = text.split("\n")
    unclosed = next((record for record in quoted if record.has_unclosed_quote), None)
    joined = [record for record in quoted if record.last_line > record.line]
    joins_whole_rows = bool(joined) and all(
        line.count(delimiter) + 1 == len(top.cells)
        for record in joined
        for line in lines[record.line - 1 : record.last_line]
    )

    if delimiter == "\t" and '"' not in lines[top.line - 1]:
        bare = [Record(number, number, line.split("\t")) for number, line in enumerate(lines, start=1) if line.strip()]
        bare = [record for record in bare if record.line >= top.line]
        fits = _regularity(bare) == 1
        if unclosed and (fits or all(len(record.cells) > 1 for record in bare)):
            return bare
        if fits and any(record.has_bare_quote for record in quoted):
            return bare
        if fits and joins_whole_rows and top.width > 1:
            notice(f"{path}:{joined[0].line}: this line is a whole row, so quotes in this file were read as text.")
            return bare

    if unclosed:
        raise HaltwiseError(
            f"{path}:{unclosed.line}: a cell opens with a double quote that is not closed at the cell's end. "
            'Close it, and write each quote inside the cell twice ("").'
        )
    if joins_whole_rows:
        notice(
            f"{path}:{joined[0].line}: quotes join lines {joined[0].line} to {joined[0].last_line} into one row. "
            'If they are separate rows, quote each cell and write the quotes inside it twice ("").'
        )
    return quoted


def _split(text: str, delimiter: str) -> Iterator[Record]:
    """Records that hold something. A faulty quote is flagged, not raised, since the delimiter may be a wrong guess."""
    stop = re.escape(delimiter) + r"\n"
    cell_pattern = re.compile(rf' *+"((?:[^"]++|"")*+)" *(?=[{stop}]|\Z)|[^{stop}]*')
    text += "\n"
    start, line = 0, 1
    while start < len(text):
        end = text.index("\n", start)
        if text.find('"', start, end) < 0:
            record = Record(line, line, text[start:end].split(delimiter))
        else:
            cells, has_bare_quote, has_unclosed_quote = [], False, False
            end = start - 1
            while end < start or text[end] != "\n":
                cell = cell_pattern.match(text, end + 1)
                assert cell is not None
                end = cell.end()
                if cell[1] is not None:
                    cells.append(cell[1].replace('""', '"'))
                    continue
                cells.append(cell[0])
                has_bare_quote |= '"' in cell[0]
                has_unclosed_quote |= cell[0].lstrip(" ").startswith('"') and cell[0].count('"') % 2 == 1
            record = Record(line, line + text.count("\n", start, end), cells, has_bare_quote, has_unclosed_quote)
        if record.width:
            yield record
        start, line = end + 1, record.last_line + 1
