"""The right answers to a question, and how SQuAD's script scores against them (Rajpurkar et al. 2016)."""

import ast
import json
import re
import string
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import haltwise

_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=\S+?)?\)(?=[,}])", re.DOTALL)
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Span(NamedTuple):
    text: str
    start: int
    end: int


def listed_answers(target: Any) -> list[tuple[str, Any]]:
    """Each one's text, and its start if that is given. An unanswerable question has none."""
    if isinstance(target, str) and target.startswith(("[", "{")):
        target = _parsed(target)
    match target:
        case {"text": [*texts]}:  # As Hugging Face's data sets have it.
            starts = target.get("answer_start")
            is_placed = isinstance(starts, list) and len(starts) == len(texts)
            return list(zip(map(str, texts), starts if is_placed else [None] * len(texts), strict=True))
        case {"text": str(text)} | str(text):
            start = target.get("answer_start") if isinstance(target, Mapping) else None
            return [(text, start)] if text.strip() else []
        case [*several]:
            return [each for one in several for each in listed_answers({"text": one} if isinstance(one, str) else one)]
    raise haltwise.HaltwiseError(
        f'the answers are {str(target)[:40]!r}. Give a text, or a list such as [{{"text": "Ada", "answer_start": 0}}].'
    )


def _parsed(cell: str) -> Any:
    """As JSON has it, or as pandas prints lists, dicts and arrays. Anything else, such as [1], is the answer itself."""
    for parse in (json.loads, lambda text: ast.literal_eval(_ARRAY.sub(r"\1", text))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = parse(cell)
            if isinstance(found, dict) or (isinstance(found, list) and all(isinstance(e, str | dict) for e in found)):
                return found
    return cell


def found_in(context: str, text: str, start: Any) -> Span:
    """Where it stands nearest to its given start, which an editor's line endings may have moved.

    With no start, it is the first that is a whole word, if any is.
    """
    hint, wanted = int(start) if str(start).isdecimal() else 0, text.strip()
    pattern = r"\s+".join(map(re.escape, wanted.split()))
    tries = [rf"(?<!\w){pattern}(?!\w)"] * (start is None) + [pattern, f"(?i){pattern}"]
    places = next(filter(None, ([*re.finditer(each, context)] for each in tries)), [])
    if not (places and wanted):
        raise haltwise.HaltwiseError(f"the answer {text[:60]!r} is not in its context. It must be a part of that text.")
    return Span(wanted, *min(places, key=lambda each: abs(each.start() - hint)).span())


def normalised(text: str) -> list[str]:
    """Its words, without case, punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def word_f1(ours: str, theirs: str) -> float:
    one, other = Counter(normalised(ours)), Counter(normalised(theirs))
    return 2 * (one & other).total() / (one + other).total() if one and other else float(one == other)
