"""Reads text into token ids, and cuts it into words or windows."""

import json
import os
import random
import re
import textwrap
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, final

import numpy as np
import torch
from pydantic import Field
from tokenizers import Tokenizer

import haltwise
from haltwise_text.vocabulary import BYTE_COUNT, halves, train_vocabulary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CHARACTERS = 10_000_000

_FITTED_TEXTS = 100_000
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
        """Longer text is cut here, with a notice."""
        split_rate: float = Field(default=0.1, ge=0, lt=1)
        """In training, the chance that a subword is split in two, and again for its halves."""
        drop_rate: float = Field(default=0.1, ge=0, lt=1)
        """In training, the chance that a token is left out."""

    options: Options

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

    def encoder_options(self) -> dict[str, Any]:
        return {"token_count": self._tokenizer.get_vocab_size()}

    def decode(self, source: Any) -> str:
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
            source = " ".join("_".join(word.split()) or "_" for word in source)
        if not isinstance(source, str):
            raise haltwise.HaltwiseError(f"a text model reads strings, but got {type(source).__name__}.")
        if len(source) > MAX_CHARACTERS:
            raise _too_long()
        return source

    def read(self, source: Any) -> haltwise.Sample:
        text, limit, segment = self.decode(source), self.options.max_tokens, self.options.segment
        kept = self._cut(text)
        encoding, shift = self._tokenizer.encode(self._prompt + kept, add_special_tokens=False), len(self._prompt)
        every, offsets = encoding.ids, encoding.offsets
        first = sum(end <= shift for _, end in offsets) if shift else 0
        opening = self._opening + every[:first]
        # A pretrained tokenizer drops invisible words, which must still get their tags.
        if len(every) == first and not (segment == "spaced" and opening and kept.strip()):
            raise haltwise.HaltwiseError("the text is empty.")
        last = first + max(limit - len(opening + self._closing), 1)
        if is_cut := len(every) > last or len(kept) < len(text):
            haltwise.notice(f"text longer than {limit} tokens is cut there. See modality.max_tokens.")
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
        ids = (ids[:1] or [0]) * len(opening) + ids + (ids[-1:] or [0]) * len(self._closing)
        segments = haltwise.Segments(_tensor(ids), torch.from_numpy(np.array(places, np.float32)), "character")
        return haltwise.Sample(_tensor(opening + tokens + self._closing), segments)

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        """Splitting subwords teaches the pieces that a misspelt or unseen word will arrive in."""
        pairs = zip(sample.values.tolist(), sample.segments.ids.tolist(), strict=True)
        pieces = [(piece, segment) for token, segment in pairs for piece in self._split(token)]
        first, last = len(self._opening), len(pieces) - len(self._closing)
        kept = [piece for piece in pieces[first:last] if random.random() >= self.options.drop_rate]
        tokens, ids = zip(*pieces[:first], *kept or pieces[first:last], *pieces[last:], strict=True)
        return haltwise.Sample(_tensor(tokens), replace(sample.segments, ids=_tensor(ids)))

    def draw(self, source: Any, axes: "Axes") -> None:
        shown = textwrap.fill(self._cut(self.decode(source)), 50, max_lines=10)
        axes.text(0, 1, shown, va="top", parse_math=False)
        axes.set_axis_off()

    def _split(self, token: int) -> list[int]:
        if token in self._halves and random.random() < self.options.split_rate:
            return [piece for half in self._halves[token] for piece in self._split(half)]
        return [token]

    def _cut(self, text: str) -> str:
        """Also replaces lone surrogates, which the tokenizer refuses."""
        return text[: self.options.max_tokens * _MOST_CHARACTERS_A_TOKEN].encode(errors="replace").decode()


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


def _tensor(numbers: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int32))  # Several times faster than torch.tensor.
