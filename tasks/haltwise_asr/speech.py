"""What every task that transcribes has: error rates, and ways to show a transcript."""

import textwrap
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rapidfuzz.distance import Levenshtein

import haltwise

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Answers = Sequence[Mapping[str, Any]]


class SpeechTask(haltwise.Task):
    metric = "wer"
    default_agreement = 0.95
    higher_is_better = False
    target_kind = "transcript"
    columns = ("text", "sentence", "transcript", "transcription")
    allows_empty_targets = True
    joins = True
    risk_meaning = "the word edits between its two transcripts, over the length of the longer"
    counted = "characters"
    _transcribes = True
    _words: Callable[[str], list[str]] = staticmethod(str.split)

    @abstractmethod
    def _scored(self, answer: Mapping[str, Any], target: str) -> tuple[str, str]:
        """What was heard and what was said, in one spelling."""

    def obstacle(self, target: str, sample: haltwise.Sample, stride: int) -> str | None:
        if target and sample.is_blank:
            return "the clip is silence or one steady sound, such as a hum or a tone, but its transcript has words."
        return None

    def metrics(self, answers: _Answers, targets: Sequence[str]) -> dict[str, float]:
        pairs = list(map(self._scored, answers, targets))
        return {name: _rate(_tallies(pairs, split)) for name, split in (("wer", self._words), ("cer", str))}

    def resampler(self, answers: _Answers, targets: Sequence[str]) -> Callable[[Sequence[int]], float]:
        tallies = _tallies(list(map(self._scored, answers, targets)), self._words)
        return lambda drawn: _rate(tallies[list(drawn)])

    def is_correct(self, answer: Mapping[str, Any], target: str) -> bool:
        heard, said = self._scored(answer, target)
        return heard == said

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

    def find_regions(
        self, answer: Mapping[str, Any], target: str | None, segments: haltwise.Segments
    ) -> list[tuple[str, Sequence[float]]]:
        """Where the model hears words."""
        words = answer.get("words", ()) if segments.ids.dim() == 1 else ()
        return [("speech", (word["start"], word["end"])) for word in words]

    def draw(self, answer: Mapping[str, Any], axes: "Axes") -> None:
        axes.set_title(textwrap.fill(answer["text"][:200], 50, max_lines=3), fontsize="small", parse_math=False)
        shown_to = axes.get_xlim()[1]  # Of a long recording, only the start is drawn.
        for word in (word for word in answer.get("words", ()) if word["start"] < shown_to):
            axes.axvline(word["start"], color="#d55e00", linewidth=0.8)
            plate = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
            axes.text(word["start"], 0.97, word["word"][:30], rotation=90, va="top", bbox=plate, parse_math=False)

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return [answer["text"]]

    def sample_row(self, answer: Mapping[str, Any], target: str) -> Mapping[str, str]:
        return {"reference": target[:1000], "transcript": answer["text"][:1000]}


def _tallies(pairs: Sequence[tuple[str, str]], split: Callable[[str], Sequence[str]]) -> Any:
    """Each example's edits, and the length of its reference."""
    units = (map(split, each) for each in pairs)
    return np.array([(Levenshtein.distance(heard, said), len(said)) for heard, said in units])


def _rate(tallies: Any) -> float:
    """Over the corpus, not the mean of each clip's. With nothing said it is the number of insertions, as in jiwer."""
    edits, length = tallies.sum(axis=0).tolist()
    return float(edits / max(length, 1))
