"""Text as a modality: its vocabulary, and its variations in training."""

import random
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

import haltwise
from haltwise_runtime.pairs import PAIR_COLUMNS, as_one_text, as_pair
from haltwise_runtime.preprocessing.text import TextPreprocessor, is_words
from haltwise_text.vocabulary import BYTE_COUNT, halves, train_vocabulary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FITTED_TEXTS = 100_000


@final
class Text(haltwise.NumpyModality):
    """Strings, pairs of them, or .txt files in class folders."""

    Preprocessor = TextPreprocessor
    default_encoder = "text_embedding"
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
    pair_columns = PAIR_COLUMNS
    augment_moves = False

    class Options(TextPreprocessor.Options):
        vocabulary_size: int = Field(default=2000, ge=BYTE_COUNT)
        """The most subwords to learn, the 256 bytes included."""
        lowercase: bool = True
        """Fold case before tokenising. A pretrained tokenizer does as it always did."""
        split_rate: float = Field(default=0.1, ge=0, lt=1)
        """In training, the chance that a subword is split in two, and again for its halves."""
        drop_rate: float = Field(default=0.1, ge=0, lt=1)
        """In training, the chance that a token is left out."""

    options: Options
    preprocessor: TextPreprocessor

    @classmethod
    def recognises(cls, source: object) -> bool:
        return is_words(source) or as_pair(source) is not None or super().recognises(source)

    def toy_sources(self) -> list[Any]:
        words = ["one", "small", "step,", "then", "another;", "über", "halt", "猫"]
        texts = [" ".join(words[start : start + 1 + start % 4]) for start in range(len(words))]
        pairs = [(texts[index - 2], f"{text}. And {texts[index - 1]}") for index, text in enumerate(texts)]
        return pairs if self.options.pairs else [*texts[:2], *pairs[:1] * self.takes_pairs, *texts[2:]]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        if self.options.vocabulary == "pretrained":
            raise haltwise.HaltwiseError("a pretrained vocabulary comes from a text model. Name one with --init.")
        size = self.options.vocabulary_size if self.options.vocabulary == "subwords" else BYTE_COUNT
        texts = map(self._as_text, sources[:: 1 + len(sources) // _FITTED_TEXTS])
        tokenizer = train_vocabulary(texts, size, lowercase=self.options.lowercase)
        return {"tokenizer": tokenizer} | ({"pairs": True} if self.options.pairs else {})

    def _as_text(self, source: Any) -> str:
        decoded = self.decode(source)
        return self.preprocessor.cut(decoded if isinstance(decoded, str) else as_one_text(decoded))

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._halves = {} if self.options.vocabulary == "pretrained" else halves(state["tokenizer"])
        self._halves |= {~whole: (~left, ~right) for whole, (left, right) in self._halves.items()}
        self._marks = self.preprocessor.pair_reader.marks if self.options.pairs else set()

    def encoder_options(self) -> dict[str, Any]:
        return {"token_count": self.preprocessor.tokenizer.get_vocab_size(), "pairs": self.takes_pairs}

    def finest_segments(self, stride: int) -> dict[str, Any]:
        return {"segment": "word"} if self.options.segment == "input" else {}

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        """Splitting subwords teaches the pieces that a misspelt or unseen word will arrive in."""
        split = [(part, place) for place, token in enumerate(sample.values.tolist()) for part in self._split(token)]
        first, last, marks = len(self.preprocessor.opening), len(split) - len(self.preprocessor.closing), self._marks
        kept = [part for part in split[first:last] if random.random() >= self.options.drop_rate or part[0] in marks]
        tokens, places = map(list, zip(*split[:first], *kept or split[first:last], *split[last:], strict=True))
        segments = replace(sample.segments, ids=_tensor(sample.segments.ids.numpy()[places]))
        if (wording := segments.wording) and wording.pieces:
            pieces = haltwise.Pieces._make(each[places] for each in wording.pieces)
            segments = replace(segments, wording=replace(wording, pieces=pieces))
        return haltwise.Sample(_tensor(tokens), segments)

    def draw(self, source: Any, axes: "Axes") -> None:
        shown = textwrap.fill(self._as_text(source), 50, max_lines=10)
        axes.text(0, 1, shown, va="top", parse_math=False)
        axes.set_axis_off()

    def _split(self, token: int) -> list[int]:
        if token in self._halves and random.random() < self.options.split_rate:
            return [piece for half in self._halves[token] for piece in self._split(half)]
        return [token]


def _tensor(numbers: Sequence[int] | NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int32))  # Several times faster than torch.tensor.
