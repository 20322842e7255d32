"""Reads text into token ids, and cuts it into words or windows."""

import json
import os
import random
import re
import textwrap
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, final

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from tokenizers import Tokenizer

import haltwise
from haltwise_text.pieces import PieceFinder, leads
from haltwise_text.vocabulary import BYTE_COUNT, halves, train_vocabulary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CHARACTERS = 10_000_000

_FITTED_TEXTS = 100_000
_NOT_SPACE = re.compile(r"\S")
_Span = tuple[int, int]
_MOST_CHARACTERS_A_TOKEN = 32  # Lets a huge text be cut before it is tokenised.


@final
class Text(haltwise.Modality):
    """Strings, or .txt files in class folders."""

    default_encoder = "text_embedding"
    suffixes = (".txt",)
    is_inline = True
    adjustable = ("max_tokens",)
    columns = (
        "text",
        "sentence",
        "review",
        "message",
        "comment",
        "utterance",
        "tweet",
        "content",
        "body",
        "input",
        "tokens",
        "words",
    )
    augment_moves = False

    class Options(haltwise.Options):
        vocabulary: Literal["subwords", "bytes", "pretrained"] = "subwords"
        """Subwords are learned from the training split. A pretrained tokenizer comes with `--init`."""
        vocabulary_size: int = Field(default=2000, ge=BYTE_COUNT)
        """The most subwords to learn, the 256 bytes included."""
        lowercase: bool = True
        """Fold case before tokenising. A pretrained tokenizer does as it always did."""
        segment: Literal["word", "spaced", "input"] | Annotated[int, Field(ge=1)] = "word"
        """What halts together: a word or a mark, all between two spaces, the whole input, or this many tokens."""
        max_tokens: int = Field(default=512, ge=1)
        """Longer text is cut here, with a notice. A tagger of words takes it in overlapping windows of this length."""
        split_rate: float = Field(default=0.1, ge=0, lt=1)
        """In training, the chance that a subword is split in two, and again for its halves."""
        drop_rate: float = Field(default=0.1, ge=0, lt=1)
        """In training, the chance that a token is left out."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.has_words = options.segment == "spaced"

    @classmethod
    def recognises(cls, source: object) -> bool:
        return _is_words(source) or super().recognises(source)

    def toy_sources(self) -> list[str]:
        words = ["one", "small", "step,", "then", "another;", "über", "halt", "猫"]
        return [" ".join(words[start : start + 1 + start % 4]) for start in range(len(words))]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        if self.options.vocabulary == "pretrained":
            raise haltwise.HaltwiseError("a pretrained vocabulary comes from a text model. Name one with --init.")
        size = self.options.vocabulary_size if self.options.vocabulary == "subwords" else BYTE_COUNT
        texts = (self._cut(self.decode(source)) for source in sources[:: 1 + len(sources) // _FITTED_TEXTS])
        return {"tokenizer": train_vocabulary(texts, size, lowercase=self.options.lowercase)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._tokenizer = Tokenizer.from_str(json.dumps(state["tokenizer"]))
        self._halves = {} if self.options.vocabulary == "pretrained" else halves(state["tokenizer"])
        marks = self._tokenizer.encode("").ids  # A pretrained tokenizer puts one before a text, and one after it.
        self._opening, self._closing = marks[:1], marks[1:]
        self._prompt: str = state.get("prompt", "")  # What a sentence encoder reads before every text.
        has_pieces = self.options.vocabulary == "pretrained" and self.options.segment != "input"
        self._pieces = PieceFinder(state["tokenizer"]["model"]) if has_pieces else None

    def encoder_options(self) -> dict[str, Any]:
        return {"token_count": self._tokenizer.get_vocab_size()}

    def finest_segments(self, stride: int) -> dict[str, Any]:
        return {"segment": "word"} if self.options.segment == "input" else {}

    def decode(self, source: Any) -> str:
        return self._texts(source)[0]

    def _texts(self, source: Any) -> tuple[str, str]:
        """As it is read, and as it is shown. They differ where one of a list of words has a space in it."""
        shown = None
        if isinstance(source, os.PathLike):
            path = Path(source)
            if path.is_file() and path.stat().st_size > 4 * MAX_CHARACTERS:  # No encoding takes more than 4 bytes.
                raise _too_long()
            source = haltwise.read_text(path)
        if self.options.segment == "spaced" and isinstance(source, str) and len(source) <= MAX_CHARACTERS:
            source = words if _is_words(words := haltwise.read_list(source)) and words else source
        if _is_words(source):
            if _is_several_texts(source, is_for_tags=self.options.segment == "spaced"):
                raise haltwise.HaltwiseError(
                    "a text model reads one text, or a list of its words, but this is a pair or a list of texts: "
                    f"{str(source)[:60]}. Give each as an input of its own, or join them into one string."
                )
            source, shown = (" ".join(glue.join(word.split()) or "_" for word in source) for glue in "_ ")
        if not isinstance(source, str):
            raise haltwise.HaltwiseError(f"a text model reads strings, but got {type(source).__name__}.")
        if len(source) > MAX_CHARACTERS:
            raise _too_long()
        return source, shown or source

    def read(self, source: Any) -> haltwise.Sample:
        text, shown = self._texts(source)
        if self.has_words:
            wording = haltwise.Wording(_encodable(shown), len(text.split()))
            sample, resumes = self._window(text, 0, len(text.rstrip()), wording)
        else:
            sample, resumes = self._window(text, 0, len(text), haltwise.Wording(self._cut(shown), 0))
        if resumes is not None:
            haltwise.notice(f"text longer than {self.options.max_tokens} tokens is cut there. See modality.max_tokens.")
        return sample

    def read_windows(self, source: Any) -> Iterator[haltwise.Sample]:
        if not self.has_words:
            yield self.read(source)
            return
        text, shown = self._texts(source)
        wording, start, end = haltwise.Wording(_encodable(shown), len(text.split())), 0, len(text.rstrip())
        while True:
            sample, resumes = self._window(text, start, end, wording)
            yield sample
            if resumes is None or not (following := _NOT_SPACE.search(text, resumes)):
                return
            passed = len(text[start : following.end()].split()) - 1
            wording, start = replace(wording, first=wording.first + passed), following.start()

    def _window(self, text: str, start: int, end: int, wording: haltwise.Wording) -> tuple[haltwise.Sample, int | None]:
        """As much as fits from `start` on. If that stops short of `end`, also where the next window should begin."""
        limit, segment, kept = self.options.max_tokens, self.options.segment, self._cut(text, start)
        encoding, shift = self._tokenizer.encode(self._prompt + kept, add_special_tokens=False), len(self._prompt)
        every, offsets = encoding.ids, encoding.offsets
        first = sum(end <= shift for _, end in offsets) if shift else 0
        opening = self._opening + every[:first]
        # A pretrained tokenizer drops invisible words, which must still get their tags.
        if len(every) == first and not (segment == "spaced" and opening and kept.strip()):
            raise haltwise.HaltwiseError("the text is empty.")
        last = first + max(limit - len(opening + self._closing), 1)
        is_cut = len(every) > last or start + len(kept) < end
        tokens, spans = every[first:last], offsets[first:last]
        if shift:
            spans = [(max(start - shift, 0), end - shift) for start, end in spans]
        if segment == "spaced":
            ids, places = _between_spaces(kept, spans)
            places = places[: max(ids, default=0) + 1] if is_cut else places
        elif segment == "input":
            ids, places = [0] * len(tokens), [(spans[0][0], spans[-1][1])]
        else:
            words = encoding.word_ids[first:] if segment == "word" else (n // segment for n in range(len(tokens)))
            ids, places = _runs(words, spans)
        pieces, resumes = None, start + _overlap_start(ids, spans, places, len(kept)) if is_cut else None
        if self._pieces:
            marks = len(opening), len(self._closing)
            begins = self._pieces.begins(kept, tokens, encoding.tokens[first:last], spans)
            pieces = haltwise.Pieces(
                _among_marks(np.array(spans, np.int32).reshape(-1, 2) + start, marks, -1),
                *(_among_marks(np.array(each, bool), marks, 0) for each in (begins, leads(kept, ids, spans, places))),
            )
        wording = haltwise.Wording(
            wording.text, wording.count or len(places), wording.first, pieces, is_cut or start > 0
        )
        ids = (ids[:1] or [0]) * len(opening) + ids + (ids[-1:] or [0]) * len(self._closing)
        segments = haltwise.Segments(
            _tensor(ids), torch.from_numpy(np.array(places, np.float32) + start), "character", wording
        )
        return haltwise.Sample(_tensor(opening + tokens + self._closing), segments), resumes

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        """Splitting subwords teaches the pieces that a misspelt or unseen word will arrive in."""
        split = [(part, place) for place, token in enumerate(sample.values.tolist()) for part in self._split(token)]
        first, last = len(self._opening), len(split) - len(self._closing)
        kept = [part for part in split[first:last] if random.random() >= self.options.drop_rate]
        tokens, places = map(list, zip(*split[:first], *kept or split[first:last], *split[last:], strict=True))
        segments = replace(sample.segments, ids=_tensor(sample.segments.ids.numpy()[places]))
        if (wording := segments.wording) and wording.pieces:
            pieces = haltwise.Pieces(*(each[places] for each in wording.pieces))
            segments = replace(segments, wording=replace(wording, pieces=pieces))
        return haltwise.Sample(_tensor(tokens), segments)

    def draw(self, source: Any, axes: "Axes") -> None:
        shown = textwrap.fill(self._cut(self.decode(source)), 50, max_lines=10)
        axes.text(0, 1, shown, va="top", parse_math=False)
        axes.set_axis_off()

    def _split(self, token: int) -> list[int]:
        if token in self._halves and random.random() < self.options.split_rate:
            return [piece for half in self._halves[token] for piece in self._split(half)]
        return [token]

    def _cut(self, text: str, start: int = 0) -> str:
        return _encodable(text[start : start + self.options.max_tokens * _MOST_CHARACTERS_A_TOKEN])


def _encodable(text: str) -> str:
    """With a question mark for each lone surrogate, which the tokenizer refuses."""
    return text.encode(errors="replace").decode()


def _overlap_start(ids: Sequence[int], spans: Sequence[_Span], places: Sequence[_Span], length: int) -> int:
    """Where about a quarter of a window's tokens are left: at the start of a word, unless that word is long."""
    if not spans:
        return length
    pivot = 3 * len(spans) // 4
    start = places[ids[pivot]][0] if ids.index(ids[pivot]) >= max(len(spans) // 2, 1) else spans[pivot][0]
    return start or max(spans[-1][1], 1)


def _among_marks(values: NDArray[Any], marks: tuple[int, int], fill: int) -> NDArray[Any]:
    """With so many rows before them, and after. Several times faster than np.pad."""
    padded = np.full((sum(marks) + len(values), *values.shape[1:]), fill, values.dtype)
    padded[marks[0] : marks[0] + len(values)] = values
    return padded


def _between_spaces(text: str, spans: Sequence[_Span]) -> tuple[list[int], list[_Span]]:
    """Each token's segment, and each segment's characters. A token that is only space joins the next word."""
    words = [match.span() for match in re.finditer(r"\S+", text)] or [(0, len(text))]
    ends = [end for _, end in words]
    return [min(bisect_right(ends, start), len(words) - 1) for start, _ in spans], words


def _runs(keys: Iterable[object], spans: Sequence[_Span]) -> tuple[list[int], list[_Span]]:
    """Likewise, with a segment for each run of tokens that have one key."""
    ids, places, last = [], list[_Span](), None
    for key, (start, end) in zip(keys, spans, strict=False):
        places.append((places.pop()[0] if places and key == last else start, end))
        ids.append(len(places) - 1)
        last = key
    return ids, places


def _is_words(source: object) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(word, str) for word in source)


def _is_several_texts(items: Sequence[str], *, is_for_tags: bool) -> bool:
    """Rather than words, some of which may hold a space, as "New York" does. Among a tagger's, all may."""
    is_pair, phrases = isinstance(items, tuple) and len(items) == 2, sum(len(each.split()) > 1 for each in items)
    return is_pair and phrases == 2 if is_for_tags else is_pair or 2 * phrases >= len(items) > 0


def _too_long() -> haltwise.HaltwiseError:
    return haltwise.HaltwiseError(f"this text is over the limit of {MAX_CHARACTERS:,} characters. Split it.")


def _tensor(numbers: Sequence[int] | NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int32))  # Several times faster than torch.tensor.
