"""Groups a text's tokens into the segments that halt together."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field

Span = tuple[int, int]
SegmentKind = Literal["word", "spaced", "sentence", "input"] | Annotated[int, Field(ge=1)]

_WORD = re.compile(r"\S+")
# A stop after an initial, or before a small letter or a digit, is likely to be an abbreviation's.
_SENTENCE_END = re.compile(r"""(?<!\b[A-Z])[.!?]["'”)\]]{0,3}\s++(?![a-z\d])|[。\uff01\uff1f\n]""")


def segmented(
    kind: SegmentKind, text: str, spans: Sequence[Span], words: Iterable[object]
) -> tuple[list[int], list[Span]]:
    """Each token's segment, and each segment's characters. `words` has each token's word, as its tokenizer sees it."""
    if kind == "spaced":
        return _between_spaces(text, spans)
    if kind == "input":
        return [0] * len(spans), [(spans[0][0], spans[-1][1])]
    if kind == "sentence":
        first, ends = spans[0][0], [each.end() for each in _SENTENCE_END.finditer(text, spans[0][0], spans[-1][1])]
        return _runs((bisect_right(ends, max(end - 1, first)) for _, end in spans), spans)
    return _runs(words if kind == "word" else (index // kind for index in range(len(spans))), spans)


def _between_spaces(text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
    """A token that is only space joins the next word."""
    words = [match.span() for match in _WORD.finditer(text)] or [(0, len(text))]
    ends = [end for _, end in words]
    return [min(bisect_right(ends, start), len(words) - 1) for start, _ in spans], words


def _runs(keys: Iterable[object], spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
    """A segment for each run of tokens that have one key."""
    ids, places, last = [], list[Span](), None
    for key, (start, end) in zip(keys, spans, strict=False):
        places.append((places.pop()[0] if places and key == last else start, end))
        ids.append(len(places) - 1)
        last = key
    return ids, places
