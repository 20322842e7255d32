"""Reads a text, or a pair of them, into token ids."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, final

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer

from haltwise_runtime import options as base
from haltwise_runtime.cells import read_list
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.pairs import Pair, as_one_text, as_pair
from haltwise_runtime.preprocessing.base import Preprocessor
from haltwise_runtime.preprocessing.pairs import PairReader
from haltwise_runtime.preprocessing.pieces import PieceFinder, among_marks, encodable, head_of, leads
from haltwise_runtime.preprocessing.segmenting import SegmentKind, Span, segmented
from haltwise_runtime.samples import Pieces, Sample, Segments, Wording
from haltwise_runtime.textfiles import read_text

MAX_CHARACTERS = 10_000_000

_NOT_SPACE = re.compile(r"\S")


@final
class TextPreprocessor(Preprocessor):
    suffixes = (".txt",)
    is_inline = True
    adjustable = ("max_tokens",)

    class Options(base.Options):
        vocabulary: Literal["subwords", "bytes", "pretrained"] = "subwords"
        """Subwords are learned from the training split. A pretrained tokenizer comes with `--init`."""
        segment: SegmentKind = "word"
        """What halts together: a word or a mark, all between two spaces, a sentence, the input, or so many tokens."""
        max_tokens: int = Field(default=512, ge=1)
        """Longer text is cut here, with a notice. Words to tag and a question's context go in overlapping windows."""
        pairs: bool | None = None
        """Whether each input is two texts. Training sets it by the data; a converted model may take either."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.has_words = options.segment == "spaced" and not options.pairs
        self.takes_pairs = self.needs_pairs = bool(options.pairs)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.tokenizer = Tokenizer.from_str(json.dumps(state["tokenizer"]))
        marks = self.tokenizer.encode("").ids  # A pretrained tokenizer puts one before a text, and one after it.
        self.opening, self.closing = marks[:1], marks[1:]
        self._prompt: str = state.get("prompt", "")  # What a sentence encoder reads before every text.
        has_pieces = self.options.vocabulary == "pretrained" and self.options.segment != "input"
        self._pieces = PieceFinder(state["tokenizer"]["model"]) if has_pieces else None
        self.takes_pairs = bool(state.get("pairs")) and self.options.pairs is not False and not self.has_words
        if self.needs_pairs and not self.takes_pairs:
            raise HaltwiseError(
                "these inputs are pairs, but the model to start from has no way to tell two texts apart. "
                "Give --init a pretrained model's name, or read one text with data.input_column=NAME."
            )
        if self.takes_pairs:
            given = self.options.max_tokens, self.options.segment, self._prompt, has_pieces or self.needs_pairs
            self.pair_reader = PairReader(self.tokenizer, *given)

    def decode(self, source: Any) -> str | Pair:
        return self._pair(source) or self._texts(source)[0]

    def _pair(self, source: Any) -> Pair | None:
        """Where one text would do too, a list of two words is that text."""
        pair = as_pair(source) if self.takes_pairs else None
        if pair is None and self.needs_pairs:
            raise HaltwiseError(
                f"each input of this model is two texts, as in predict([(one, other)]), but got {repr(source)[:60]}."
            )
        if pair is None or (is_words(source) and not (self.needs_pairs or _is_several_texts(source))):
            return None
        if len(as_one_text(pair)) > MAX_CHARACTERS:
            raise _too_long()
        return pair

    def _texts(self, source: Any) -> tuple[str, str]:
        """As it is read, and as it is shown. They differ where one of a list of words has a space in it."""
        shown = None
        if isinstance(source, os.PathLike):
            path = Path(source)
            if path.is_file() and path.stat().st_size > 4 * MAX_CHARACTERS:  # No encoding takes more than 4 bytes.
                raise _too_long()
            source = read_text(path)
        if self.options.segment == "spaced" and isinstance(source, str) and len(source) <= MAX_CHARACTERS:
            source = words if is_words(words := read_list(source)) and words else source
        if is_words(source):
            if _is_several_texts(source, is_for_tags=self.options.segment == "spaced"):
                takes, got = ("one text or two", "a list") if self.takes_pairs else ("one text", "a pair or a list")
                raise HaltwiseError(
                    f"this model reads {takes}, or a list of words, but this is {got} of texts: {str(source)[:60]}. "
                    "Give each as an input of its own, or join them into one string."
                )
            source, shown = (" ".join(glue.join(word.split()) or "_" for word in source) for glue in "_ ")
        if not isinstance(source, str):
            raise HaltwiseError(f"a text model reads strings, but got {type(source).__name__}.")
        if len(source) > MAX_CHARACTERS:
            raise _too_long()
        return source, shown or source

    def read(self, source: Any) -> Sample:
        match self._pair(source):
            case (first, str(second)):
                return self.pair_reader.read(first, second)
            case (_, _):
                raise HaltwiseError("this is a text with a list of others, which only a reranker reads.")
        text, shown = self._texts(source)
        if self.has_words:
            wording = Wording(encodable(shown), len(text.split()))
            sample, resumes = self._window(text, 0, len(text.rstrip()), wording)
        else:
            sample, resumes = self._window(text, 0, len(text), Wording(self.cut(shown), 0))
        if resumes is not None:
            notice(f"text longer than {self.options.max_tokens} tokens is cut there. See modality.max_tokens.")
        return sample

    def read_windows(self, source: Any) -> Iterator[Sample]:
        match self._pair(source):
            case (question, str(context)):
                return self.pair_reader.windows(question, context)
            case (query, list(passages)):
                return self.pair_reader.passages(query, passages)
        return self._windows_of_words(source) if self.has_words else iter([self.read(source)])

    def _windows_of_words(self, source: Any) -> Iterator[Sample]:
        text, shown = self._texts(source)
        wording, start, end = Wording(encodable(shown), len(text.split())), 0, len(text.rstrip())
        while True:
            sample, resumes = self._window(text, start, end, wording)
            yield sample
            if resumes is None or not (following := _NOT_SPACE.search(text, resumes)):
                return
            passed = len(text[start : following.end()].split()) - 1
            wording, start = replace(wording, first=wording.first + passed), following.start()

    def _window(self, text: str, start: int, end: int, wording: Wording) -> tuple[Sample, int | None]:
        """As much as fits from `start` on. If that stops short of `end`, also where the next window should begin."""
        limit, segment, kept = self.options.max_tokens, self.options.segment, self.cut(text, start)
        encoding, shift = self.tokenizer.encode(self._prompt + kept, add_special_tokens=False), len(self._prompt)
        every, offsets = encoding.ids, encoding.offsets
        first = sum(end <= shift for _, end in offsets) if shift else 0
        opening = self.opening + every[:first]
        # A pretrained tokenizer drops invisible words, which must still get their tags.
        if len(every) == first and not (segment == "spaced" and opening and kept.strip()):
            raise HaltwiseError("the text is empty.")
        last = first + max(limit - len(opening + self.closing), 1)
        is_cut = len(every) > last or start + len(kept) < end
        tokens, spans = every[first:last], offsets[first:last]
        if shift:
            spans = [(max(start - shift, 0), end - shift) for start, end in spans]
        ids, places = segmented(segment, kept, spans, encoding.word_ids[first:] if segment == "word" else ())
        places = places[: max(ids, default=0) + 1] if is_cut else places
        pieces, resumes = None, start + _overlap_start(ids, spans, places, len(kept)) if is_cut else None
        if self._pieces:
            marks = len(opening), len(self.closing)
            begins = self._pieces.begins(kept, tokens, encoding.tokens[first:last], spans)
            pieces = Pieces(
                among_marks(np.array(spans, np.int32).reshape(-1, 2) + start, marks, -1),
                *(among_marks(np.array(each, bool), marks, 0) for each in (begins, leads(kept, ids, spans, places))),
            )
        wording = Wording(wording.text, wording.count or len(places), wording.first, pieces, is_cut or start > 0)
        ids = (ids[:1] or [0]) * len(opening) + ids + (ids[-1:] or [0]) * len(self.closing)
        segments = Segments(np.array(ids, np.int32), np.array(places, np.float32) + start, "character", wording)
        return Sample(np.array(opening + tokens + self.closing, np.int32), segments), resumes

    def cut(self, text: str, start: int = 0) -> str:
        return head_of(text, self.options.max_tokens, start)


def _overlap_start(ids: Sequence[int], spans: Sequence[Span], places: Sequence[Span], length: int) -> int:
    """Where about a quarter of a window's tokens are left: at the start of a word, unless that word is long."""
    if not spans:
        return length
    pivot = 3 * len(spans) // 4
    start = places[ids[pivot]][0] if ids.index(ids[pivot]) >= max(len(spans) // 2, 1) else spans[pivot][0]
    return start or max(spans[-1][1], 1)


def is_words(source: object) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(word, str) for word in source)


def _is_several_texts(items: Sequence[str], *, is_for_tags: bool = False) -> bool:
    """Rather than words, some of which may hold a space, as "New York" does. Among a tagger's, all may."""
    is_pair, phrases = isinstance(items, tuple) and len(items) == 2, sum(len(each.split()) > 1 for each in items)
    return is_pair and phrases == 2 if is_for_tags else is_pair or 2 * phrases >= len(items) > 0


def _too_long() -> HaltwiseError:
    return HaltwiseError(f"this text is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
