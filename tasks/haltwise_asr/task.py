"""Transcripts, their decoding, and error rates."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, final

import numpy as np
from pydantic import Field
from rapidfuzz.distance import Levenshtein

import haltwise
from haltwise_asr.head import CtcHead, Emissions, frames_needed
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.ctc import CtcDecoder, spelt
from haltwise_runtime.decoding.speech.ngrams import estimate_arpa
from haltwise_runtime.decoding.speech.normalisation import Spelling, spelling_of
from haltwise_runtime.decoding.speech.vocabulary import learn_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Answers = Sequence[Mapping[str, Any]]
_NAMED_CHARACTERS = 3
_MOST_WORDS = 200_000
_COLLAPSED_CER = 0.95


@final
class Transcription(haltwise.Task):
    """Text from speech, by CTC, with a time for each word."""

    metric = "wer"
    default_agreement = 0.95
    higher_is_better = False
    target_kind = "transcript"
    columns = ("text", "sentence", "transcript", "transcription")
    allows_empty_targets = True
    adjustable = CtcDecoder.adjustable
    joins = True
    risk_meaning = "the word edits between its two transcripts, over the length of the longer"
    counted = "characters"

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
        if target and sample.is_blank:
            return "the clip is silence or one steady sound, such as a hum or a tone, but its transcript has words."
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

    def metrics(self, answers: _Answers, targets: Sequence[str]) -> dict[str, float]:
        heard = self._scored(answers)
        return {name: _rate(_tallies(heard, targets, split)) for name, split in (("wer", str.split), ("cer", str))}

    def resampler(self, answers: _Answers, targets: Sequence[str]) -> Callable[[Sequence[int]], float]:
        tallies = _tallies(self._scored(answers), targets, str.split)
        return lambda drawn: _rate(tallies[list(drawn)])

    def is_correct(self, answer: Mapping[str, Any], target: str) -> bool:
        return self._scored([answer]) == [target]

    def _scored(self, answers: _Answers) -> list[str]:
        """Spelt as the references are: a model may emit what they have lost, such as a closing apostrophe."""
        return [self._normalise(answer["text"]) for answer in answers]

    def diagnose(self, metrics: Mapping[str, float]) -> str | None:
        if _COLLAPSED_CER <= metrics["cer"] <= 1:
            return "CTC emits almost only blanks. Train for longer (trainer.max_time), or on shorter clips first."
        return None

    def count(self, target: str) -> Mapping[str, int]:
        return Counter(target.replace(" ", ""))

    def as_answer(self, target: str) -> Mapping[str, Any]:
        return {"text": target}

    def as_target(self, answer: Mapping[str, Any]) -> str:
        return str(answer["text"])

    def risk(self, answer: Mapping[str, Any], full: Mapping[str, Any]) -> float:
        return float(Levenshtein.normalized_distance(answer["text"].split(), full["text"].split()))

    def segment_labels(self, answer: Mapping[str, Any], target: str, segments: haltwise.Segments) -> list[str] | None:
        """References have no times, so this goes by where the model emits."""
        if segments.ids.dim() != 1:
            return None
        words = np.array([(word["start"], word["end"]) for word in answer["words"]]).reshape(-1, 2)
        starts, ends = segments.places.numpy().T[..., None]
        has_word = ((words[:, 0] < ends - 1e-3) & (words[:, 1] > starts + 1e-3)).any(axis=1)
        return ["a word emitted" if each else "nothing emitted" for each in has_word]

    def draw(self, answer: Mapping[str, Any], axes: "Axes") -> None:
        axes.set_title(textwrap.fill(answer["text"][:200], 50, max_lines=3), fontsize="small", parse_math=False)
        shown_to = axes.get_xlim()[1]  # Of a long recording, only the start is drawn.
        for word in (word for word in answer.get("words", ()) if word["start"] < shown_to):
            axes.axvline(word["start"], color="#d55e00", linewidth=0.8)
            plate = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
            axes.text(word["start"], 0.97, word["word"][:30], rotation=90, va="top", bbox=plate, parse_math=False)

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def sample_row(self, answer: Mapping[str, Any], target: str) -> Mapping[str, str]:
        return {"reference": target[:1000], "transcript": answer["text"][:1000]}


def _tallies(texts: Sequence[str], targets: Sequence[str], split: Callable[[str], Sequence[str]]) -> Any:
    """Each example's edits, and the length of its reference."""
    pairs = zip(map(split, texts), map(split, targets), strict=True)
    return np.array([(Levenshtein.distance(heard, said), len(said)) for heard, said in pairs])


def _rate(tallies: Any) -> float:
    """Over the corpus, not the mean of each clip's. With nothing said it is the number of insertions, as in jiwer."""
    edits, length = tallies.sum(axis=0).tolist()
    return float(edits / max(length, 1))
