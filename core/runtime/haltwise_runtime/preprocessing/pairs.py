"""Reads two texts into one row of ids. From the second text on, each id is held as its complement, below zero."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, final

import numpy as np
from tokenizers import Tokenizer

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.pairs import BETWEEN, as_one_text
from haltwise_runtime.preprocessing.pieces import among_marks, encodable, head_of
from haltwise_runtime.preprocessing.segmenting import SegmentKind, Span, segmented
from haltwise_runtime.samples import Pieces, Sample, Segments, Wording

_OVERLAP = 128  # In tokens, as in SQuAD's usual recipe.
_LEAST_ROOM = 32


class _Tokens(NamedTuple):
    ids: list[int]
    spans: list[Span]
    words: Sequence[int | None]

    def part(self, start: int, end: int) -> "_Tokens":
        return _Tokens(self.ids[start:end], self.spans[start:end], self.words[start:end])


@final
class PairReader:
    """The first text is one segment, and the second is cut into others. With segments of `input`, a pair is one."""

    def __init__(self, tokenizer: Tokenizer, limit: int, segment: SegmentKind, prompt: str, has_pieces: bool) -> None:
        self._tokenizer, self._limit, self._prompt, self._has_pieces = tokenizer, limit, prompt, has_pieces
        self._segment: SegmentKind = "word" if segment == "spaced" else segment
        sides = (template := tokenizer.encode("a", "a")).sequence_ids
        starts, ends = ([sides.index(n) + is_end * sides.count(n) for n in (0, 1)] for is_end in (False, True))
        self._opening, self._middle = template.ids[: starts[0]], template.ids[ends[0] : starts[1]]
        self._closing = template.ids[ends[1] :]
        self._room = limit - len(self._opening + self._middle + self._closing)

    @property
    def marks(self) -> set[int]:
        """Those that stand between the texts, and after them."""
        return {*self._middle, *(~each for each in self._closing)}

    def read(self, first: str, second: str) -> Sample:
        first, second = head_of(first, self._limit), head_of(second, self._limit)
        wording = Wording(as_one_text((first, second)), 0, second=len(first + BETWEEN))
        return self._sample(*self._cut(self._first(first), second), wording, self._segment, self._has_pieces)

    def passages(self, query: str, passages: Sequence[str]) -> Iterator[Sample]:
        """A pair for each, which is one segment."""
        if not passages:
            raise HaltwiseError("this query has no passages to rank.")
        asked, text = self._first(head_of(query, self._limit)), encodable(as_one_text((query, list(passages))))
        start = len(query + BETWEEN)
        for index, passage in enumerate(passages):
            wording = Wording(text, len(passages), index, is_window=True, second=start)
            sample = self._sample(*self._cut(asked, head_of(passage, self._limit)), wording, "input", False)
            places = np.array([[start, start := start + len(passage + BETWEEN)]], np.float32)
            yield replace(sample, segments=replace(sample.segments, places=places))

    def windows(self, question: str, context: str) -> Iterator[Sample]:
        """The whole question, with each of the context's overlapping stretches."""
        asked, tokens = self._first(head_of(question, self._limit)), self._encoded(context := encodable(context))
        if not tokens.ids:
            raise HaltwiseError("the context is empty.")
        room, count = self._room - len(asked), len(tokens.ids)
        if room < min(_LEAST_ROOM, count, self._room // 2) or room < 1:
            raise HaltwiseError(
                f"the question is too long: of the model's {self._limit} tokens it leaves {max(room, 0)} for the "
                "context. Shorten it, or see whether the two are swapped."
            )
        overlap, text = min(_OVERLAP, room // 2), as_one_text((encodable(question), context))
        wording = Wording(text, 0, is_window=count > room, second=len(question + BETWEEN))
        for start in range(0, max(count - overlap, 1), room - overlap):
            yield self._sample(asked, tokens.part(start, start + room), wording, self._segment, True)

    def _encoded(self, text: str) -> _Tokens:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return _Tokens(encoding.ids, encoding.offsets, encoding.word_ids)

    def _first(self, text: str) -> list[int]:
        if not text.strip():
            raise HaltwiseError("the query, which is the first text of a pair, is empty.")
        return self._encoded(self._prompt + text).ids

    def _cut(self, first: list[int], second: str) -> tuple[list[int], _Tokens]:
        """The longer text gives way, down to half of the room: `longest_first`, as transformers calls it."""
        tokens, room = self._encoded(second), max(self._room, 2)
        if len(first) + len(tokens.ids) <= room:
            return first, tokens
        notice(f"a pair longer than {self._limit} tokens is cut there, the longer text first. See modality.max_tokens.")
        shorter = min(len(first), len(tokens.ids), room // 2)
        kept = room - shorter if len(first) > len(tokens.ids) else shorter
        return first[:kept], tokens.part(0, room - kept)

    def _sample(
        self, first: list[int], second: _Tokens, wording: Wording, segment: SegmentKind, has_pieces: bool
    ) -> Sample:
        before, after, shift = self._opening + first + self._middle, len(self._closing), wording.second
        values = np.array(before + second.ids + self._closing, np.int32)
        values[len(before) :] = ~values[len(before) :]
        ids, places = np.zeros(len(values), np.int32), [(0, len(wording.text))]
        is_segmented = segment != "input" and bool(second.ids)
        spans = [(start + shift, end + shift) for start, end in second.spans] if is_segmented or has_pieces else []
        if is_segmented:
            own, places = segmented(segment, wording.text, spans, second.words)
            ids[len(before) :], places = np.array(own + own[-1:] * after) + 1, [(0, shift - len(BETWEEN)), *places]
        if has_pieces:
            marks, words = (len(before), after), np.array(second.words, np.int64)
            placed = among_marks(np.array(spans, np.int32).reshape(-1, 2), marks, -1)
            pieces = Pieces(placed, among_marks(np.diff(words, prepend=-1) != 0, marks, 0), placed[:, 0] >= 0)
            wording = replace(wording, pieces=pieces)
        wording = replace(wording, count=wording.count or len(places))
        return Sample(values, Segments(ids, np.array(places, np.float32), "character", wording))
