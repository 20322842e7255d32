"""From tags to spans and entities, and from a document's windows to one row of tags."""

import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

SPAN_TAG = re.compile(r"O|[BIMESLUW]([-_].+)?")


class Tagged(NamedTuple):
    """Some characters of a text."""

    start: int
    end: int
    tag: str
    score: float


class Window(NamedTuple):
    first: int  # The number of its first word in the document.
    words: Sequence[Tagged]
    pieces: Sequence[Tagged]  # What entities are made of, if not of words.


def mark_spans(labels: Sequence[str]) -> bool:
    """Whether they are BIO, BIOES, BILOU or BMES. Letters alone, such as S, M and L, may be plain classes."""
    bare = {label for label in labels if len(label) == 1} - {"O"}
    is_scheme = not bare or {"B", "E", "S"} <= bare or ("O" in labels and (bare.isdisjoint("MW") or {"B", "E"} <= bare))
    return is_scheme and all(map(SPAN_TAG.fullmatch, labels))


def spans(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The kind, start and end of each span, as CoNLL's scorer reads them: an I- that continues nothing begins one."""
    found, kind, start = set(), None, 0
    for place, tag in enumerate([*tags, "O"]):
        if kind is not None and (tag[0] in "OBSUW" or tag[2:] != kind or tags[place - 1][0] in "ELSUW"):
            found.add((kind, start, place))
            kind = None
        if kind is None and tag != "O":
            kind, start = tag[2:], place
    return found


def entities(text: str, tagged: Sequence[Tagged]) -> list[dict[str, Any]]:
    """In order. An entity's score is the mean of its parts'."""
    found = []
    for kind, first, last in sorted(spans([each.tag for each in tagged]), key=lambda span: span[1]):
        start, end, score = tagged[first].start, tagged[last - 1].end, fmean(each.score for each in tagged[first:last])
        found.append({"label": kind, "text": text[start:end], "start": start, "end": end, "score": score})
    return found


def stitched(windows: Sequence[Window]) -> tuple[dict[int, Tagged], list[Tagged], list[int]]:
    """The words by number, the pieces, and which of all the windows' words, end to end, were taken."""
    words, pieces, taken, passed = dict[int, Tagged](), list[Tagged](), list[int](), 0
    seams = [0, *(_seam(*pair) for pair in pairwise(windows)), sys.maxsize]
    for window, (since, until) in zip(windows, pairwise(seams), strict=True):
        pieces += [each._replace(end=min(each.end, until)) for each in window.pieces if since <= each.start < until]
        for index, word in enumerate(window.words):
            if earlier := words.get(number := window.first + index):  # A long word may run on through this window.
                words[number] = earlier._replace(end=max(earlier.end, word.end))
            elif word.start < until:
                words[number] = word
                taken.append(passed + index)
        passed += len(window.words)
    return words, pieces, taken


def _seam(earlier: Window, later: Window) -> int:
    """The character at which the later takes over: near the middle of their overlap, and if it can, in no entity."""
    tags = {each.start: each.tag for each in earlier.pieces or earlier.words}
    shared = [each for each in later.pieces or later.words if each.start in tags]

    def cost(index: int) -> tuple[bool, bool, float]:
        start, _, tag, _ = shared[index]
        return tag != tags[start], tag != "O", abs(index - len(shared) / 2)

    middle = range(len(shared) // 4, len(shared) - len(shared) // 4)
    return shared[min(middle, key=cost)].start if shared else later.words[0].start
