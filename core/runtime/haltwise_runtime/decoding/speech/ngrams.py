"""Word n-gram models in the ARPA format: one estimated from the transcripts, and the words of a user's own."""

import gzip
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from haltwise_runtime.errors import HaltwiseError

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_ORDER = 3
_DISCOUNT = 0.75
_NEVER = -99.0

_Gram = tuple[str, ...]


def estimate_arpa(transcripts: Iterable[str]) -> str:
    """Trigrams, by interpolated absolute discounting. KenLM's own estimator is not on PyPI."""
    followers: dict[_Gram, Counter[str]] = defaultdict(Counter)
    for transcript in transcripts:
        words = (START, *(word for word in transcript.split() if word not in (START, END, UNKNOWN)), END)
        for place in range(1, len(words)):
            for first in range(max(0, place - _ORDER + 1), place + 1):
                followers[words[first:place]][words[place]] += 1

    chances: dict[_Gram, float] = {}
    backoffs: dict[_Gram, float] = {}
    for context in sorted(followers, key=len):
        counts, total = followers[context], followers[context].total()
        backoffs[context] = _DISCOUNT * len(counts) / total if context else 0.0
        for word, count in counts.items():
            lower = backoffs[context] * chances[*context[1:], word] if context else 0.0
            chances[*context, word] = (count - _DISCOUNT * bool(context)) / total + lower

    logs = {(START,): _NEVER, (UNKNOWN,): _NEVER} | {gram: math.log10(chance) for gram, chance in chances.items()}
    sections: dict[int, list[str]] = {order: [] for order in range(1, _ORDER + 1)}
    for gram, log in logs.items():
        backoff = f"\t{math.log10(backoffs[gram]):.5f}" if gram in backoffs else ""
        sections[len(gram)].append(f"{log:.5f}\t{' '.join(gram)}{backoff}\n")
    header = "".join(f"ngram {order}={len(lines)}\n" for order, lines in sections.items())
    body = "".join(f"\n\\{order}-grams:\n{''.join(lines)}" for order, lines in sections.items())
    return f"\\data\\\n{header}{body}\n\\end\\\n"


def arpa_words(path: Path) -> list[str]:
    """The words of an ARPA file, gzipped or not. Reads no further than its unigrams."""
    words: list[str] = []
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
            if "\\1-grams:" not in map(str.strip, lines):
                raise HaltwiseError(f"{path}: is not an ARPA language model: it has no \\1-grams: section.")
            for line in lines:
                if line.startswith("\\"):
                    break
                words += line.split()[1:2]
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise HaltwiseError(f"{path}: cannot be read as an ARPA model in UTF-8: {cause}.") from error
    return [word for word in words if word not in (START, END, UNKNOWN)]
