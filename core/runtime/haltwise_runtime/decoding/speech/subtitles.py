"""Timed words as segments that fit a screen, and those as the files that players read."""

import html
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from haltwise_runtime.decoding.speech.transcript import Emitted

FORMATS = ("srt", "vtt", "txt")
_LINE, _LONGEST_S = 42, 7.0  # As broadcasters ask: two such lines, for no longer than this.
_PAUSE_S, _SHORTEST_S = 1.0, 0.8
_STOPS, _COMMAS = tuple(".?!\u3002\uff1f\uff01\u0964\u061f"), tuple(",;:\u3001\uff0c\u060c")
_TITLES = ("Mr.", "Mrs.", "Ms.", "Dr.", "St.")


def segments_of(words: Sequence[Emitted]) -> list[dict[str, Any]]:
    """A sentence each, unless it is too long or has a long pause. Each word brings the space before it."""
    cuts = [n for n, (one, other) in enumerate(pairwise(words), 1) if _is_break(one, other)]
    runs = (run for start, end in pairwise([0, *cuts, len(words)]) if end for run in _fitting(words[start:end]))
    found: list[dict[str, Any]] = [
        {"text": text_of(run), "start": round(run[0].start, 3), "end": round(run[-1].end, 3)} for run in runs
    ]
    for one, other in pairwise(found):
        one["end"] = max(one["end"], round(min(one["start"] + _SHORTEST_S, other["start"]), 3))
    return found


def text_of(words: Sequence[Emitted]) -> str:
    return "".join(each.text for each in words).strip()


def _is_break(one: Emitted, other: Emitted) -> bool:
    word = one.text.strip().rstrip("\"')\u201d\u00bb")
    is_initial = len(word) == 2 and word[0].isupper()
    ends_sentence = word.endswith(_STOPS) and not (is_initial or word in _TITLES or other.text.lstrip()[:1].islower())
    return ends_sentence or other.start - one.end > _PAUSE_S


def _fitting(words: Sequence[Emitted]) -> Iterator[Sequence[Emitted]]:
    """Halved until each part fits: near the middle, and by choice at a comma or a pause, but not after a small word."""
    if len(words) == 1 or (_width(text_of(words)) <= 2 * _LINE - 6 and words[-1].end - words[0].start <= _LONGEST_S):
        yield words
        return

    def merit(cut: int) -> float:
        word, pause_s = words[cut - 1].text.strip(), min(words[cut].start - words[cut - 1].end, 0.3)
        return (0.3 if word.endswith(_COMMAS) else -0.15 * (len(word) <= 3)) + pause_s - abs(cut / len(words) - 0.5)

    cut = max(range(1, len(words)), key=merit)
    yield from _fitting(words[:cut])
    yield from _fitting(words[cut:])


def as_file(format: str, answer: Mapping[str, Any]) -> str:
    """Without its last line break. As a transcript grows, this only grows at its end."""
    if format == "txt":
        return " ".join(answer["text"].split())
    cues = []
    for number, each in enumerate(timed_segments(answer), start=1):
        times, lines = f"{_clock(each['start'])} --> {_clock(each['end'])}", _in_lines(" ".join(each["text"].split()))
        if format == "srt":
            cues.append(f"{number}\n{times.replace('.', ',')}\n{lines.replace('-->', '->')}\n")
        else:
            cues.append(f"{times}\n{html.escape(lines, quote=False)}\n")
    return "\n".join(cues if format == "srt" else ["WEBVTT\n", *cues])


def timed_segments(answer: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Its own, or else those of its words."""
    if "segments" in answer:
        return list(answer["segments"])
    return segments_of([Emitted(f" {each['word']}", each["start"], each["end"]) for each in answer["words"]])


def _in_lines(text: str) -> str:
    cuts = [n for n, each in enumerate(text) if n and (each == " " or (_width(each) == 2 and each.isalpha()))]
    if _width(text) <= _LINE or not cuts:
        return text
    cut = min(cuts, key=lambda index: abs(2 * index - len(text)))
    return f"{text[:cut].rstrip()}\n{text[cut:].lstrip()}"


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _clock(seconds: float) -> str:
    minutes, ms = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}.{ms % 1000:03}"
