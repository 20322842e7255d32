"""Transcription by CTC."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, final

from pydantic import Field

import haltwise
from haltwise_asr.head import CtcHead, Emissions, frames_needed
from haltwise_asr.speech import SpeechTask
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.ctc import CtcDecoder, spelt
from haltwise_runtime.decoding.speech.ngrams import estimate_arpa
from haltwise_runtime.decoding.speech.normalisation import Spelling, spelling_of
from haltwise_runtime.decoding.speech.vocabulary import learn_units

_Answers = Sequence[Mapping[str, Any]]
_NAMED_CHARACTERS = 3
_MOST_WORDS = 200_000
_COLLAPSED_CER = 0.95


@final
class Transcription(SpeechTask):
    """Text from speech, by CTC, with a time for each word."""

    adjustable = CtcDecoder.adjustable

    class Options(CtcDecoder.Options):
        units: Literal["subwords", "characters"] = "subwords"
        """What CTC emits. Subwords are learned from the training transcripts."""
        vocabulary_size: int = Field(default=128, ge=1)
        """The most units, unless the transcripts have more characters than that."""
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """On the read-out."""

    options: Options
    _spelling: Spelling = "typed"

    def toy_target(self, index: int, sample: haltwise.Sample) -> str:
        return ("ab", "ba", "a b")[index % 3]

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        texts, self._spelling = [], spelling_of(example.target for example in examples)
        for example in examples:
            with haltwise.checking(example.where):
                texts.append(self._normalise(example.target))
        if not any(texts):
            raise haltwise.HaltwiseError("every training transcript is empty. Check data.target_column.")
        words = Counter(word for text in texts for word in text.split())
        return {
            **learn_units(texts, self.options.vocabulary_size if self.options.units == "subwords" else 0),
            "words": [word for word, _ in words.most_common(_MOST_WORDS)],
            "ngrams": estimate_arpa(texts) if self.options.language_model == "train" else None,
            "spelling": self._spelling,
        }

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        """The first is the blank. Other libraries' heads emit a space after each word, where ours do so before it."""
        units = {"units": list(labels[1:]), "merges": [], "space_after": True}
        return {**units, "words": [], "ngrams": None, "spelling": "typed"}

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """A head that can spell every training transcript keeps its units."""
        if not {unit for unit in ours["units"] if len(unit) == 1} <= set(theirs["units"]):
            return None
        return {**theirs, **{key: ours[key] for key in ("words", "ngrams", "spelling")}}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._decoder = CtcDecoder(self.options, state)
        self._vocabulary, self._spelling = self._decoder.vocabulary, self._decoder.spelling

    def _normalise(self, text: object) -> str:
        return spelt(self.options, self._spelling, text)

    def head(self, dim: int) -> CtcHead:
        return CtcHead(dim, len(self._vocabulary.units), dropout=self.options.dropout)

    def check(self, target: Any, sample: haltwise.Sample) -> str:
        text = self._normalise(target)
        if not text:
            haltwise.notice("a transcript is empty, so its clip is taken to hold no speech.")
        for character in sorted(set(text) - self._vocabulary.characters)[:_NAMED_CHARACTERS]:
            haltwise.notice(f"training lacks the character {character!r}, so it counts as an error.")
        return text

    def obstacle(self, target: str, sample: haltwise.Sample, stride: int) -> str | None:
        if cause := super().obstacle(target, sample, stride):
            return cause
        if frames_needed(self._vocabulary.encode(target)) > math.ceil(sample.segments.ids.shape[-1] / stride):
            return (
                "the clip is too short for its transcript: CTC needs a token for each unit, and one between repeats. "
                "Check that they match, or use smaller encoder.strides or a larger task.vocabulary_size."
            )
        return None

    def encode(self, target: str, sample: haltwise.Sample) -> list[int]:
        return self._vocabulary.encode(target)

    def decode(self, output: Emissions, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output.log_probabilities, output.lengths], batch, output.stride))

    def join(self, answers: _Answers, spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        return self._decoder.join(answers, spans)

    def _scored(self, answer: Mapping[str, Any], target: str) -> tuple[str, str]:
        """A model may emit what the references have lost, such as a closing apostrophe."""
        return self._normalise(answer["text"]), target

    def diagnose(self, metrics: Mapping[str, float]) -> str | None:
        if _COLLAPSED_CER <= metrics["cer"] <= 1:
            return "CTC emits almost only blanks. Train for longer (trainer.max_time), or on shorter clips first."
        return None
