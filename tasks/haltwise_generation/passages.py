"""Cuts plain text into passages for a language model."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import final

from pydantic import Field

import haltwise
from haltwise_generation.prompt import LONGEST_PROMPT
from haltwise_generation.vocabulary import as_text

_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
_NOTES = ("readme", "license", "licence")
_MOST_BYTES = 200_000_000
_MOST_HELD_OUT = 2000
_FEWEST_PASSAGES = 5
_PROBED_LINES = 100


@final
class Passages(haltwise.Reader):
    """Plain text, in a .txt or .md file or a folder of them. Its end is the test split, and validation lies before."""

    target_kind = "text"

    class Options(haltwise.Options):
        characters: int = Field(default=256, ge=2, le=LONGEST_PROMPT)
        """In a passage."""
        validation_share: float = Field(default=0.05, gt=0, lt=0.5)
        """Of the passages, up to 2,000 of them."""
        test_share: float = Field(default=0.1, gt=0, lt=0.5)
        """Likewise."""

    options: Options

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        may_be_prompt = request.is_inline is None or (request.is_inline and not request.input_columns)
        if not (may_be_prompt and _files(path)):
            return False
        if path.is_dir():  # A lone folder inside is the one round a download, and may hold splits.
            inside = [each for each in path.iterdir() if _is_wanted(each, path)]
            return not (len(inside) == 1 and inside[0].is_dir())
        with path.open("rb") as file:
            first = file.readline(1000).replace(b"\0", b"").decode(errors="ignore").lower().strip().split("\t")
        is_table = len(first) > 1 and not {*request.target_columns, (request.target_column or "\t").lower()}.isdisjoint(
            first
        )
        return path.suffix.lower() != ".txt" or not (is_table or request.keeps_empty_rows)

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        files, options = _files(path), self.options
        if sum(each.stat().st_size for each in files) > _MOST_BYTES:
            raise haltwise.HaltwiseError(f"{path}: this is over the limit of {_MOST_BYTES // 10**6} MB of text.")
        others = [each for each in sorted(path.rglob("*")) if each.suffix.lower() not in _SUFFIXES]
        if request.is_training and (others := [each for each in others if each.is_file() and _is_wanted(each, path)]):
            haltwise.notice(
                f"{len(others):,} file(s) are not used, such as {others[0]}. Text ends in {', '.join(_SUFFIXES)}."
            )
        if request.is_training and (tabular := next(filter(_has_columns, files), None)):
            haltwise.notice(
                "every line has columns parted by tabs, but no header names them, so this is read as plain text, for a "
                "language model. To learn one column from another, add a first line that names them input and target.",
                where=str(tabular),
            )
        passages = [each for file in files for each in self._cut(file)]
        tested, validated = (
            min(max(1, round(share * len(passages))), _MOST_HELD_OUT)
            for share in (options.test_share, options.validation_share)
        )
        trained = len(passages) - tested - validated
        has_splits = request.is_training and len(passages) >= _FEWEST_PASSAGES and trained > 0
        for index, (text, where) in enumerate(passages):
            split = "train" if index < trained else "validation" if index < trained + validated else "test"
            # Later, the model's own record finds the splits, so that a new text is scored whole.
            yield haltwise.Example(text.encode(), text, where, split if has_splits else None)

    def _cut(self, file: Path) -> Iterator[tuple[str, str]]:
        text, size, line = as_text(haltwise.read_text(file)), self.options.characters, 1
        for start in range(0, len(text), size):
            if (passage := text[start : start + size]).strip():
                yield passage, f"{file}:{line}"
            line += passage.count("\n")


def _has_columns(file: Path) -> bool:
    with file.open("rb") as opened:
        lines = [line.replace(b"\0", b"").strip() for line in islice(opened, _PROBED_LINES)]
    return {b"\t" in line for line in lines if line} == {True}


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in _SUFFIXES else []
    files = (file for file in sorted(path.rglob("*")) if file.is_file() and file.suffix.lower() in _SUFFIXES)
    return [file for file in files if _is_wanted(file, path)]


def _is_wanted(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in file.relative_to(folder).parts)
    return not (is_hidden or file.stem.lower() in _NOTES)
