"""Reads tagged sentences in CoNLL's formats."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import final

import haltwise

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt", ".train", ".dev", ".test", ".testa", ".testb")
_PROBED_BYTES = 16_384
_CONLLU_COLUMNS = 10


@final
class Conll(haltwise.Reader):
    """CoNLL or CoNLL-U: a word and its tag on each line, and an empty line between sentences."""

    target_kind = "tags"
    priority = 11  # Above the tables', for a .tsv.

    class Options(haltwise.Options):
        tag_column: int | None = None
        """Counted from 1. By default the last, or in CoNLL-U the fourth, which is the part of speech."""

    options: Options

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        if path.is_file() and path.suffix.lower() == ".tsv":  # A table has a header, and no need for empty lines.
            with path.open("rb") as file:
                lines = file.read(_PROBED_BYTES).decode("utf-8-sig", "replace").strip().lower().splitlines()
            names = {*request.target_columns, (request.target_column or "").lower()} - {""}
            return "" in lines and all(names.isdisjoint(_cells(line)) for line in lines[:3])
        return path.is_file() and path.suffix.lower() in _SUFFIXES

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        lines = enumerate(map(str.strip, haltwise.read_text(path).split("\n")), start=1)
        for is_sentence, group in groupby(lines, key=lambda line: bool(line[1])):
            rows = [(number, _cells(line)) for number, line in group if is_sentence and not _is_remark(line)]
            if rows:
                sound = []
                with haltwise.checking(str(path)):
                    sound.append(self._sentence(path, rows, request.needs_targets))
                yield from sound

    def _sentence(self, path: Path, rows: list[tuple[int, list[str]]], needs_tags: bool) -> haltwise.Example:
        width = max(len(cells) for _, cells in rows)
        is_conllu = width == _CONLLU_COLUMNS and re.fullmatch(r"[\d.-]+", rows[0][1][0]) is not None
        column = self.options.tag_column or (4 if is_conllu else max(width, 2))
        if is_conllu:  # Ranges and decimals are contractions and implied words, which the other lines spell out.
            rows = [(number, cells) for number, cells in rows if cells[0].isdigit()] or rows
        for number, cells in rows:
            if len(cells) < width or (needs_tags and not 1 <= column <= len(cells)):
                raise haltwise.HaltwiseError(f"{path}:{number}: this line has no tag in column {column}. Add it.")
        text = " ".join("_".join(cells[is_conllu].split()) for _, cells in rows)
        tags = [cells[column - 1] for _, cells in rows] if needs_tags else None
        return haltwise.Example(text, tags, f"{path}:{rows[0][0]}")


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("\t") if cell.strip()] if "\t" in line else line.split()


def _is_remark(line: str) -> bool:
    """`# text = ...` is one, but `# O` is the word # with its tag."""
    return line.startswith("-DOCSTART-") or bool(re.match(r"# ?(newdoc|newpar)\b|# .*[=:]", line) and "\t" not in line)
