"""One label for each input, and accuracy."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import numpy as np
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_classification.head import ClassHead
from haltwise_classification.labels import Classes, Pooled, as_label, as_list, as_mapping
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.pooled import LabelDecoder

_Answers = Sequence[Mapping[str, Any]]


@final
class Classification(haltwise.Task):
    """One label for each input, read from the mean of its tokens."""

    columns = ("label", "labels", "category", "class", "target", "intent", "sentiment")
    metric = "accuracy"

    class Options(Pooled):
        label_smoothing: float = Field(default=0.1, ge=0, lt=1)
        """In training only: the loss that `eval` reports is plain cross-entropy."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.class_weights:  # Or the threshold could give a rare class up for next to no accuracy.
            self.metric = "balanced_accuracy"

    def strata(self, targets: Sequence[Any]) -> list[str]:
        labels = [_label(target) for target in targets]
        if 2 * len(set(labels)) > len(labels) + 10:
            haltwise.notice("most labels occur only once. If they are transcripts, use the preset transcribe.")
        known = set(labels)
        for mark in ";|,#":
            parts = ([part.strip() for part in label.split(mark)] for label in known if mark in label)
            if any(known.issuperset(each) for each in parts):
                haltwise.notice(
                    f"some labels are others joined by {mark!r}. For several an input, see the preset multilabel."
                )
        return labels

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        counts = Counter(_label(example.target) for example in examples)
        if len(counts) < 2:
            raise haltwise.HaltwiseError(f"every training example is labelled {min(counts)!r}; two classes are needed.")
        return Classes.fit(counts)

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return Classes.adopt(ours, theirs)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._classes, self._decoder = Classes(state), LabelDecoder(self.options, state)

    def head(self, dim: int) -> ClassHead:
        options, classes = self.options, self._classes
        return ClassHead(
            dim,
            len(classes.labels),
            smoothing=options.label_smoothing,
            dropout=options.dropout,
            hidden=options.hidden,
            norm_eps=options.norm_eps,
            weights=classes.weights(options),
        )

    def encode(self, target: Any, sample: haltwise.Sample) -> int:
        return self._classes.id(_label(target))

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output], batch))

    def metrics(self, answers: _Answers, targets: Sequence[Any]) -> dict[str, float]:
        names = dict.fromkeys(("accuracy", self.metric))
        return {name: _scorer(name, answers, targets)(range(len(targets))) for name in names}

    def resampler(self, answers: _Answers, targets: Sequence[Any]) -> Callable[[Sequence[int]], float]:
        return _scorer(self.metric, answers, targets)

    def confusion_counts(self, answers: _Answers, targets: Sequence[Any]) -> Counter[tuple[str, str]]:
        return Counter((_label(target), answer["label"]) for answer, target in zip(answers, targets, strict=True))

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def count(self, target: Any) -> dict[str, int]:
        return {_label(target): 1}

    def as_answer(self, target: Any) -> dict[str, str]:
        return {"label": _label(target)}


def _scorer(metric: str, answers: _Answers, targets: Sequence[Any]) -> Callable[[Sequence[int]], float]:
    """Accuracy, or its mean over the classes, on any draw of the examples."""
    labels = [_label(target) for target in targets]
    is_right = np.array([answer["label"] == label for answer, label in zip(answers, labels, strict=True)])
    ids = np.zeros(len(labels), np.int64) if metric == "accuracy" else np.unique(labels, return_inverse=True)[1]

    def score(drawn: Sequence[int]) -> float:
        chosen = np.asarray(drawn)
        totals = np.bincount(ids[chosen])
        return float((np.bincount(ids[chosen], is_right[chosen])[totals > 0] / totals[totals > 0]).mean())

    return score


def _label(target: object) -> str:
    """Also from a list of one, or a one-hot row."""
    listed = as_list(target)
    if (flags := as_mapping(target)) is not None:
        listed = (
            [name for name, flag in flags.items() if flag == 1]
            if all(each in (0, 1) for each in flags.values())
            else []
        )
        if len(listed) != 1:
            raise haltwise.HaltwiseError(
                "this label is an object that marks no single class. See the preset multilabel, "
                "or name one of its fields, as in data.target_column=label.name."
            )
    if listed is None:
        return as_label(target)
    if len(listed) == 1:
        return as_label(listed[0])
    if listed.count(1) == 1 and listed.count(0) == len(listed) - 1:
        return str(listed.index(1))
    if isinstance(target, str) and not all(isinstance(each, str) and not each[:1].isdigit() for each in listed):
        return as_label(target)  # A bin, such as "[0, 10]".
    raise haltwise.HaltwiseError(
        "a label must be one string or whole number, but one is a list. "
        "For several labels an input use the preset multilabel, and for one a word or a place, tag."
    )
