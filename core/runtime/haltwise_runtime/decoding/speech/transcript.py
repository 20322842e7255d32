"""From emitted units to timed words, and from overlapping windows to one transcript."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple, final

from haltwise_runtime.decoding.speech.vocabulary import BLANK

_SAME_MOMENT = 0.075  # As a share of the overlap: 150 ms in 2 s.


@final
class Emitted(NamedTuple):
    """A unit's text, which starts with a space if it starts a word, and the stretch in which it was emitted."""

    text: str
    start: float
    end: float

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


def collapse(path: Sequence[int], units: Sequence[str]) -> list[Emitted]:
    """CTC's rule: merge repeats, then drop blanks. Stretches are in frames."""
    emitted, start = [], 0
    for unit, run in groupby(path):
        end = start + len(list(run))
        if unit != BLANK:
            emitted.append(Emitted(units[unit], start, end))
        start = end
    return emitted


def as_answer(emitted: Sequence[Emitted]) -> dict[str, Any]:
    words: list[dict[str, Any]] = []
    is_open = False
    for text, start, end in emitted:
        is_open = is_open and not text.startswith(" ")
        if letters := text.lstrip(" "):
            if not is_open:
                words.append({"word": "", "start": round(start, 3)})
            words[-1].update(word=words[-1]["word"] + letters, end=round(end, 3))
            is_open = True
    return {"text": " ".join(word["word"] for word in words), "words": words, "_emitted": list(emitted)}


def join(windows: Sequence[Sequence[Emitted]], spans: Sequence[tuple[float, float]]) -> list[Emitted]:
    """Change from each window to the next at one place in their overlap, away from both edges."""
    joined: list[Emitted] = []
    left = list(windows[0])
    for right, ((_, end), (start, _)) in zip(windows[1:], pairwise(spans), strict=True):
        kept, skipped = _at_shared_unit(left, right, start, end) or _in_pause(left, right, start, end)
        joined += left[:kept]
        left = list(right[skipped:])
    return joined + left


def _at_shared_unit(
    left: Sequence[Emitted], right: Sequence[Emitted], start: float, end: float
) -> tuple[int, int] | None:
    """Just before a unit that both heard at one moment. Cutting by time would double or lose one that lies astride."""
    middle, length = (start + end) / 2, end - start
    near_left, near_right = (
        [(index, each) for index, each in enumerate(side) if abs(each.middle - middle) < length / 4]
        for side in (left, right)
    )
    shared = [
        (not ours.text.startswith(" "), 4 * abs(ours.middle - theirs.middle) + abs(ours.middle - middle), kept, skipped)
        for kept, ours in near_left
        for skipped, theirs in near_right
        if ours.text == theirs.text and abs(ours.middle - theirs.middle) < _SAME_MOMENT * length
    ]
    return min(shared)[2:] if shared else None


def _in_pause(left: Sequence[Emitted], right: Sequence[Emitted], start: float, end: float) -> tuple[int, int]:
    """In the middle of the longest stretch in which neither heard anything."""
    low, high = start + (end - start) / 4, end - (end - start) / 4
    moments = sorted([low, high, *(each.middle for each in (*left, *right) if low < each.middle < high)])
    cut = sum(max(pairwise(moments), key=lambda pause: pause[1] - pause[0])) / 2
    return sum(each.middle < cut for each in left), sum(each.middle < cut for each in right)
