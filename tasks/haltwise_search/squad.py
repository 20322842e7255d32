"""Reads SQuAD's JSON, of either version."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, final

import haltwise

_PEEK_BYTES = 65_536
_LAYOUT = re.compile(rb'"(paragraphs|qas)"\s*:\s*\[')


@final
class Squad(haltwise.Reader):
    """SQuAD's JSON: articles, their paragraphs, and the questions about each."""

    target_kind = "span"
    priority = 20

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        if path.is_dir():
            files = [each for each in path.iterdir() if not each.name.startswith(".")]
            return len(files) == 1 and files[0].is_file() and self.recognises(files[0], request)
        if path.suffix.lower() != ".json":
            return False
        with path.open("rb") as file:
            return _LAYOUT.search(file.read(_PEEK_BYTES).replace(b"\0", b"")) is not None

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        path = next(path.glob("[!.]*")) if path.is_dir() else path
        try:
            whole = json.loads(haltwise.read_text(path))
        except (ValueError, RecursionError) as error:
            raise haltwise.HaltwiseError(f"{path}: is not valid JSON, or is cut short ({error}).") from error
        for at, article in _records({"data": whole} if isinstance(whole, list) else whole, "data", f"{path},"):
            for within, paragraph in _records(article, "paragraphs", at):
                for where, asked in _records(paragraph, "qas", within):
                    with haltwise.checking(where):
                        yield _example(asked, paragraph.get("context"), where, request.needs_targets)


def _records(parent: Any, key: str, where: str) -> list[tuple[str, dict[str, Any]]]:
    found = parent.get(key) if isinstance(parent, dict) else None
    if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
        raise haltwise.HaltwiseError(f"{where.rstrip(',')}: in SQuAD's layout this has a list of objects, {key!r}.")
    return [(f"{where} {key}[{index}]", each) for index, each in enumerate(found)]


def _example(asked: dict[str, Any], context: object, where: str, needs_answers: bool) -> haltwise.Example:
    """The questions about one paragraph stay in one split."""
    if not (isinstance(question := asked.get("question"), str) and isinstance(context, str)):
        raise haltwise.HaltwiseError("this needs a `question`, and its paragraph a `context`, each of them a string.")
    answers = [] if asked.get("is_impossible") else asked.get("answers")
    error = "this needs labels, but its questions have no `answers`." if needs_answers and answers is None else None
    return haltwise.Example((question, context), answers, where, group=context, id=asked.get("id"), error=error)
