"""Joins a table with a word a row into one with a sentence a row."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from haltwise.data.formats.tables import Row, Table, column_name
from haltwise.data.splitnames import GROUP_NAMES, SPLIT_COLUMN
from haltwise.interfaces.reader import ReadRequest
from haltwise_runtime.errors import HaltwiseError, notice

_WORD_COLUMNS = ("word", "words", "token", "tokens", "text")
_NUMBER = r"\W*_?(id|idx|no|num|number|index)"
_SENTENCE_COLUMN = re.compile(rf"(sent|sentence|doc|document|utterance|seq|sequence)({_NUMBER}|\W*)|s?id")
_POSITION_COLUMN = re.compile(rf"(word|token)?{_NUMBER}|position")
_SEVERAL = re.compile(r"\S\s+\S|^\[[\"'\d].*[\"']\]$|^\[\d+,.*\]$")  # Words or tags in one cell.


def in_sentences(table: Table, request: ReadRequest) -> tuple[Table, ReadRequest]:
    """A column numbers the sentences, or the words of each, or else empty rows part them. Any other table stays."""
    names = [column_name(request.input_column)] if request.input_column else _WORD_COLUMNS
    word = next((name for name in names if name in table.columns), None)
    tags = {*request.target_columns, column_name(request.target_column or "")}.intersection(table.columns)
    if word is None or any(_share_of_several(table, name) for name in tags):
        return table, request
    if _share_of_several(table, word) > (0.5 if tags else 0.1):  # A few words have a space, as "New York" has.
        return table, request
    positions = [name for name in table.columns if _POSITION_COLUMN.fullmatch(name) and _restarts(table, name)]
    keys = [name for name in table.columns if _SENTENCE_COLUMN.fullmatch(name) and name not in (word, *positions)]
    keys = [name for name in keys if len({row.cells[name] for row in table.rows}) < len(table.rows)]
    if not (keys or positions) and (request.keeps_empty_rows or all(any(row.cells.values()) for row in table.rows)):
        if request.needs_targets:
            notice("each row is one word, and so one example. Number the sentences in a column `sentence_id`.")
        return table, request
    columns, joined = tuple(name for name in table.columns if name not in (*keys, *positions)), []
    for rows in filter(None, _sentences(table, keys, positions)):
        cells = defaultdict(str, rows[0].cells)
        for name in {*columns} - {SPLIT_COLUMN, *GROUP_NAMES, column_name(request.group_column or "")}:
            listed = [row.cells[name].strip() for row in rows]
            cells[name] = json.dumps(listed, ensure_ascii=False) if all(listed) else ""
        cells[word] = " ".join("_".join(row.cells[word].split()) or "_" for row in rows)
        joined.append(Row(rows[0].where, cells))
    return Table(table.name, columns, table.headers, joined), replace(request, input_column=word)


def _share_of_several(table: Table, column: str) -> float:
    return sum(bool(_SEVERAL.search(row.cells[column])) for row in table.rows) / len(table.rows)


def _restarts(table: Table, column: str) -> bool:
    """Whether it counts up, and now and then begins again."""
    cells = [cell for row in table.rows if (cell := row.cells[column].strip())]
    if not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    steps = list(pairwise(map(int, cells)))
    breaks = [second for first, second in steps if second != first + 1]
    return {*breaks} in ({0}, {1}) and len(breaks) < len(steps)


def _sentences(table: Table, keys: Sequence[str], positions: Sequence[str]) -> Iterator[list[Row]]:
    sentence: list[Row] = []
    numbers: dict[str, str] = {}
    seen = set[tuple[str, ...]]()
    for row in chain(table.rows, table.later_rows):
        if row.error:
            raise HaltwiseError(f"{row.where}: {row.error}")
        given = {name: row.cells[name] for name in keys if row.cells[name]}  # Perhaps on a sentence's first row alone.
        is_empty, is_new = not any(row.cells.values()), not given.items() <= numbers.items()
        numbers |= given
        if is_new and (*numbers.values(),) in seen:
            cause = "a sentence's number comes back, and begins another sentence. If it is the same, sort the rows."
            notice(cause, where=table.name)
        seen.add((*numbers.values(),))
        is_first = any(_is_at_most(row, sentence[-1], name) for name in positions if sentence)
        if is_new or is_first or (is_empty and not keys):
            yield sentence
            sentence = []
        sentence += [] if is_empty else [row]
    yield sentence


def _is_at_most(row: Row, other: Row, column: str) -> bool:
    ours, theirs = row.cells[column].strip(), other.cells[column].strip()
    return ours.isdecimal() and theirs.isdecimal() and int(ours) <= int(theirs)
