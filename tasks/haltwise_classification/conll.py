"""Reads tagged sentences in CoNLL's formats."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple, final

from pydantic import Field

import haltwise
from haltwise_runtime.decoding.entities import SPAN_TAG

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes", ".train", ".dev", ".test", ".testa", ".testb")
_PROBED_BYTES = 16_384
_CONLLU_COLUMNS, _CONLLU_TAGS = 10, 4
_WORD_HEADERS = frozenset({"word", "token", "form"})
_TEXT_HEADERS = frozenset({"words", "tokens", "text"})  # A table of whole sentences may have these too.
_TAG_HEADERS = frozenset({"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "entity", "pos", "upos"})
_NUMBERS = re.compile(r"[\d.:-]+")  # Running numbers, and offsets such as 4-7.
_SETTINGS = "data.reader=conll data.options.word_column=N data.options.tag_column=N"


@final
class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]


_Sentences = Sequence[Sequence[_Line]]


@final
class Conll(haltwise.Reader):
    """CoNLL or CoNLL-U: a word and its tag on each line, and an empty line between sentences."""

    target_kind = "tags"
    priority = 11  # Above the tables', for a .tsv.

    class Options(haltwise.Options):
        word_column: int | None = Field(default=None, ge=1)
        """Counted from 1. By default the first that holds neither numbers, nor ids, nor span tags."""
        tag_column: int | None = None
        """Likewise. By default the last, or else the one with span tags; in CoNLL-U, the part of speech."""

    options: Options

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        if not path.is_file() or (suffix := path.suffix.lower()) not in (".tsv", ".txt"):
            return path.is_file() and path.suffix.lower() in _SUFFIXES
        with path.open("rb") as file:  # Only its shape matters here, which any encoding shows once the zeros are gone.
            head = file.read(_PROBED_BYTES).replace(b"\0", b"").decode("utf-8-sig", "replace").lstrip("\ufffd")
        lines = re.split(r"\r\n?|\n", head.strip())
        rows = [_cells(line) for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
        names = {*request.target_columns, (request.target_column or "").lower()} - {""}
        has_gaps = len(rows) < len(lines)
        if rows and _is_header(rows[0], _WORD_HEADERS):
            return has_gaps
        if any(names.intersection(map(str.lower, row)) for row in rows[: 3 if suffix == ".tsv" else 1]):
            return False  # A table has a header, and no need for empty lines.
        if suffix == ".txt" and not request.needs_targets:  # Or it has a sentence on each line.
            is_even = len({len(row) for row in rows[:-1]}) == 1
            is_tagged = all(len(row) > 1 and row[-1] == row[-1].upper() for row in rows[:-1])
            return is_even and (is_tagged or (has_gaps and (len(rows[0]) == 1 or "\t" in head)))
        return suffix == ".txt" or has_gaps

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        sentences, header = _sentences(haltwise.read_text(path))
        if not sentences:
            return
        word, tag = self._columns(path, sentences, header, request)
        for sentence in sentences:
            width, sound = max(len(line.cells) for line in sentence), []
            needed = max(width, word + 1, 0 if tag is None else 2 if tag < 0 else tag + 1)
            with haltwise.checking(str(path)):
                for line in sentence:
                    if len(line.cells) < needed:
                        raise haltwise.HaltwiseError(f"{path}:{line.number}: this line has no tag, or lacks a column.")
                text = " ".join("_".join(line.cells[word].split()) or "_" for line in sentence)
                tags = [line.cells[tag] for line in sentence if tag is not None]
                where = f"{path}:{sentence[0].number}"
                sound.append(haltwise.Example(text, tags if request.needs_targets else None, where))
            yield from sound

    def _columns(
        self, path: Path, sentences: _Sentences, header: Sequence[str], request: haltwise.ReadRequest
    ) -> tuple[int, int | None]:
        """The places of the word and the tag in a line. A tag at -1 is the last, however many a sentence has."""
        width = _usual_width(sentences)
        rows = [line.cells for sentence in sentences for line in sentence if len(line.cells) == width]
        values = [Counter(row[column] for row in rows) for column in range(width)]
        numbers = [column for column in range(width - 1) if _counts_up(sentences, column)]
        spans = [column for column, seen in enumerate(values) if _are_spans(seen)]
        is_conllu = width == _CONLLU_COLUMNS and re.fullmatch(r"[\d.-]+", rows[0][0]) is not None

        named = [column for column, name in enumerate(header) if name.lower() in _WORD_HEADERS | _TEXT_HEADERS]
        first = 1 if numbers[:1] == [0] else 0
        while first < width - 2 and (all(map(_NUMBERS.fullmatch, values[first])) or _is_id(sentences, first)):
            first += 1
        skipped = {*numbers[:1], *range(0 if self.options.word_column else first)}
        if spans == [first] and first + 1 < width:
            first += 1
        word = named[0] if named else 1 if is_conllu else first
        word = self.options.word_column - 1 if self.options.word_column else word
        if not request.needs_targets:
            return word, None

        spans = [column for column in spans if column != word]
        if self.options.tag_column is not None or is_conllu:
            tag = (_CONLLU_TAGS if self.options.tag_column is None else self.options.tag_column) - 1
            if not 0 <= tag < width:
                raise haltwise.HaltwiseError(f"{path}: there is no tag in column {tag + 1}. See {_SETTINGS}.")
        elif not (others := [column for column in range(width) if column != word and column not in skipped]):
            if "test" in path.name.lower():
                return word, None
            raise haltwise.HaltwiseError(f"{path}: this needs tags, but there is only a column of words.")
        else:
            tag = _tag_column(path, word, others, spans, values, header)
        if self.options.word_column is None and not (named or is_conllu or tag in spans):
            _check_order(path, word, tag, values)
        unused = [
            each for each in range(width) if each not in (word, tag, *numbers[:1]) and {*values[each]} - {"_", "-"}
        ]
        if unused and request.is_training:
            haltwise.notice(
                f"the words come from column {word + 1} and the tags from column {tag + 1}. {len(unused)} column(s) "
                f"are not used: {', '.join(str(each + 1) for each in unused)}. To choose, set {_SETTINGS}.",
                where=str(path),
            )
        return word, -1 if tag == width - 1 and self.options.tag_column is None else tag


def _tag_column(
    path: Path,
    word: int,
    others: Sequence[int],
    spans: Sequence[int],
    values: Sequence[Counter[str]],
    header: Sequence[str],
) -> int:
    named = [column for column, name in enumerate(header) if name.lower() in _TAG_HEADERS and column in others]
    if len(named) == 1:
        return named[0]
    last = others[-1]
    if word == 0 and (last in spans or not spans or _are_capitals(values[last])):
        return last  # As in CoNLL's own files, where parts of speech and chunks come first.
    filled = [column for column in others if {*values[column]} - {"_", "-"}]
    if len(likely := spans or filled or others) > 1:
        listed = " and ".join(str(column + 1) for column in likely)
        raise haltwise.HaltwiseError(f"{path}: columns {listed} could each hold the tags. Choose with {_SETTINGS}.")
    return likely[0]


def _check_order(path: Path, word: int, tag: int, values: Sequence[Counter[str]]) -> None:
    if len(values[tag]) > len(values[word]):
        doubt = (
            f"column {tag + 1} is more varied than column {word + 1}, so either could hold the words. See {_SETTINGS}."
        )
        if _are_capitals(values[word]) and not _are_capitals(values[tag]) and len(values[tag]) > 2 * len(values[word]):
            raise haltwise.HaltwiseError(f"{path}: {doubt}")
        haltwise.notice(doubt, where=str(path))


def _sentences(text: str) -> tuple[list[list[_Line]], list[str]]:
    """Without comments and without the header, which is returned too, if there is one."""
    lines = [_Line(number, line, _cells(line)) for number, line in enumerate(text.split("\n"), start=1)]
    lines = [line for line in lines if not line.text.lstrip().startswith("-DOCSTART-")]
    plain = [line for line in lines if line.cells and not line.text.startswith("#")]
    header = plain[0].cells if plain and _is_header(plain[0].cells, _WORD_HEADERS | _TEXT_HEADERS) else []
    if not (plain := [line for line in plain if line.cells != header]):
        return [], header
    width = _usual_width([plain])
    is_numbered = width > 2 and all(re.fullmatch(r"[\d.-]+", line.cells[0]) for line in plain)
    has_spans = _are_spans(Counter(line.cells[-1] for line in plain))
    has_tabs, has_margin = all("\t" in line.text for line in plain), all(line.text[0] in " \t" for line in plain)

    def is_comment(line: _Line) -> bool:
        """`# text = ...` is one, but `# O` is the word # with its tag."""
        if not line.text.startswith("#") or is_numbered:
            return line.text.startswith("#")
        if "\t" not in line.text and (
            re.match(r"# ?(newdoc|newpar)\b|# .*[=:]", line.text) or (has_tabs and " " in line.text)
        ):
            return True
        is_unlike = len(line.cells) != width or (has_spans and not SPAN_TAG.fullmatch(line.cells[-1]))
        return line.text.startswith("# ") and is_unlike

    def words(group: Iterator[_Line]) -> list[_Line]:
        kept = [line for line in group if line.cells != header and not is_comment(line)]
        if is_numbered:  # Ranges and decimals are contractions and implied words, which the other lines spell out.
            kept = [line for line in kept if line.cells[0].isdigit() or width != _CONLLU_COLUMNS] or kept
        is_space = [len(line.cells) == width - 1 and line.text[0] in " \t" and not has_margin for line in kept]
        return [line._replace(cells=[" "] * its + line.cells) for line, its in zip(kept, is_space, strict=True)]

    found = (words(group) for is_sentence, group in groupby(lines, key=lambda line: bool(line.cells)) if is_sentence)
    sentences = list(filter(None, found))
    return _by_numbers(sentences[0]) if len(sentences) == 1 and is_numbered else sentences, header


def _by_numbers(lines: list[_Line]) -> list[list[_Line]]:
    """With no empty lines, the first column may number the sentences, or the words of each."""
    if not all(line.cells[0].isdecimal() and len(line.cells[0]) < 20 for line in lines):
        return [lines]
    steps = [int(second.cells[0]) - int(first.cells[0]) for first, second in pairwise(lines)]
    are_sentences = 2 * steps.count(0) > len(steps)
    starts = [index for index, step in enumerate(steps, start=1) if (step != 0 if are_sentences else step <= 0)]
    return [lines[start:end] for start, end in pairwise([0, *starts, len(lines)])]


def _cells(line: str) -> list[str]:
    """A word may be a wide or unbreakable space, so those part cells only where nothing else does."""
    if not line.strip():
        return []
    gap = "\t" if "\t" in line.strip(" \t") else " "
    cells = [cell.strip() for cell in line.rstrip().split(gap) if cell.strip(" ")]
    return cells if len(cells) > 1 else line.split()


def _is_header(cells: Sequence[str], of_words: frozenset[str]) -> bool:
    names = {cell.lower() for cell in cells}
    return bool(names & of_words and names & _TAG_HEADERS)


def _usual_width(sentences: _Sentences) -> int:
    widths = Counter(len(line.cells) for sentence in sentences for line in sentence)
    return max(widths, key=lambda width: (widths[width], width))


def _counts_up(sentences: _Sentences, column: int) -> bool:
    """Whether a column numbers the words."""
    cells = [[line.cells[column] for line in sentence if line.cells[column:]] for sentence in sentences]
    if not all(cell.isdecimal() and len(cell) < 20 for each in cells for cell in each):
        return False
    rises = [int(second) - int(first) == 1 for each in cells for first, second in pairwise(each)]
    return sum(rises) > 0.9 * len(rises)


def _is_id(sentences: _Sentences, column: int) -> bool:
    """Whether a column only names the document or the sentence, as OntoNotes' first do."""
    is_alike = all(len({tuple(line.cells[column : column + 1]) for line in each}) == 1 for each in sentences)
    return is_alike and any(each[1:] for each in sentences)


def _are_spans(seen: Counter[str]) -> bool:
    is_marked = "O" in seen or any(value[1:2] == "-" for value in seen)
    return is_marked and sum(count for value, count in seen.items() if SPAN_TAG.fullmatch(value)) > 0.95 * seen.total()


def _are_capitals(seen: Counter[str]) -> bool:
    return 2 * sum(count for value, count in seen.items() if value.isupper()) > seen.total()
