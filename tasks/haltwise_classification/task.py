"""Labels, answers and accuracy."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, final

from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_classification.head import ClassHead


@final
class Classification(haltwise.Task):
    """One label for each input, read from the mean of its tokens."""

    columns = ("label", "labels", "category", "class", "target", "intent", "sentiment")
    metric = "accuracy"

    class Options(haltwise.Options):
        label_smoothing: float = Field(default=0.1, ge=0, lt=1)
        """In training only: the loss that `eval` reports is plain cross-entropy."""
        dropout: float = Field(default=0.0, ge=0, lt=1)
        """On the pooled read-out."""

    options: Options

    def strata(self, targets: Sequence[Any]) -> list[str]:
        labels = [_label(target) for target in targets]
        if 2 * len(set(labels)) > len(labels) + 10:
            haltwise.notice("most labels occur only once. If they are transcripts, use the preset transcribe.")
        return labels

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        labels = sorted({_label(example.target) for example in examples})
        if len(labels) < 2:
            raise haltwise.HaltwiseError(f"every training example is labelled {labels[0]!r}; two classes are needed.")
        folded = {label.casefold(): label for label in labels}
        if twin := next((label for label in labels if folded[label.casefold()] != label), None):
            haltwise.notice(f"{twin!r} and {folded[twin.casefold()]!r} differ only in case, and stay two classes.")
        return {"labels": labels}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._labels: list[str] = state["labels"]
        self._ids = {label: index for index, label in enumerate(self._labels)}

    def head(self, dim: int) -> ClassHead:
        return ClassHead(dim, len(self._labels), smoothing=self.options.label_smoothing, dropout=self.options.dropout)

    def encode(self, target: Any, sample: haltwise.Sample) -> int:
        label = _label(target)
        if label not in self._ids:
            raise haltwise.HaltwiseError(
                f"the class {label!r} is not in the training split. Correct it, or train with examples of it."
            )
        return self._ids[label]

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        scores, ids = output.float().softmax(dim=1).max(dim=1)
        pairs = zip(ids.tolist(), scores.tolist(), strict=True)
        return [{"label": self._labels[index], "score": score} for index, score in pairs]

    def metrics(self, answers: Sequence[Mapping[str, Any]], targets: Sequence[Any]) -> dict[str, float]:
        right = sum(answer["label"] == _label(target) for answer, target in zip(answers, targets, strict=True))
        return {"accuracy": right / len(targets)}

    def count(self, target: Any) -> dict[str, int]:
        return {_label(target): 1}


def _label(target: object) -> str:
    """The user's own string. Only Unicode's two spellings of one letter are made alike."""
    if isinstance(target, str):
        return _composed(target)
    if isinstance(target, int):
        return str(target)
    if isinstance(target, float) and target.is_integer():
        return str(int(target))
    if isinstance(target, list) and len(target) == 1:
        return _label(target[0])
    raise haltwise.HaltwiseError(f"a label must be one string or whole number, but one is {str(target)[:60]}.")


_composed = functools.partial(unicodedata.normalize, "NFC")
