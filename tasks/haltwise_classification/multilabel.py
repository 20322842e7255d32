"""Any number of labels for each input, and AUROC."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from scipy.sparse import csr_array
from torch import Tensor

import haltwise
from haltwise_classification.labels import Classes, Pooled, as_label, as_list, as_mapping, rarest
from haltwise_classification.multilabel_head import MultiLabelHead
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.pooled import MultiLabelDecoder

_Answers = Sequence[Mapping[str, Any]]
_SEPARATORS = ";|,"
_ZEROS = re.compile(r"(?<=^[01])([.,]0+)?([eE]\+?0+)?$")  # NumPy saves 1 as 1.000000000000000000e+00.
_FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("", "0", "false", "no"), False)


@final
class MultiLabel(haltwise.Task):
    """Any number of labels for each input, each with a probability of its own."""

    columns = ("labels", "label", "tags", "categories", "classes", "targets", "target", "cats")
    metric = "auroc"
    target_kind = "labels"
    allows_empty_targets = True
    takes_flags = True
    adjustable = MultiLabelDecoder.adjustable

    class Options(MultiLabelDecoder.Options, Pooled):
        separator: str | None = Field(default=None, min_length=1)
        """Between the labels in one cell. By default the first of `;`, `|` and `,` that the training cells hold."""

    options: Options
    _form: Mapping[str, Any]

    def toy_target(self, index: int, sample: haltwise.Sample) -> list[str]:
        return [label for label, period in (("even", 2), ("third", 3)) if index % period == 0]

    def strata(self, targets: Sequence[Any]) -> list[str]:
        self._form = self._find_form(targets)
        return rarest(self._applying, targets)

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        self._form = self._find_form([example.target for example in examples])
        counts: Counter[str] = Counter()
        for example in examples:
            with haltwise.checking(example.where):
                counts.update({label: int(flag) for label, flag in self._flags(example.target).items()})
        if not counts.total():
            raise haltwise.HaltwiseError("no training example has a label. Check data.target_column.")
        if unused := [label for label, count in counts.items() if not count]:
            haltwise.notice(f"no training example has the label {unused[0]!r}, so it cannot be learned.")
        for mark in " #/+" + _SEPARATORS:
            split = {label: {*map(str.strip, label.split(mark))} for label in counts if mark in label}
            if joined := [label for label, parts in split.items() if parts <= counts.keys()]:
                haltwise.notice(f"{joined[0]!r} is taken for one label. If it is several, set task.separator={mark!r}.")
        if torn := [label for label in counts if any(label.count(a) != label.count(b) for a, b in ("()", "[]", "{}"))]:
            haltwise.notice(f"{torn[0]!r} is taken for a label. If it is only a part of one, set task.separator.")
        return {**Classes.fit(counts), "examples": len(examples), "form": self._form}

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        return {**super().named(labels), "examples": 2, "form": {"separator": _SEPARATORS[0], "flags": None}}

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return Classes.adopt(ours, theirs)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._classes, self._examples, self._form = Classes(state), state["examples"], state["form"]
        self._decoder = MultiLabelDecoder(self.options, state)

    def head(self, dim: int) -> MultiLabelHead:
        counts, total = self._classes.counts, self._examples
        weights = self._classes.weights(self.options, [max(total - count, 1) / max(count, 1) for count in counts])
        return MultiLabelHead(
            dim,
            [count / total for count in counts],
            dropout=self.options.dropout,
            hidden=self.options.hidden,
            norm_eps=self.options.norm_eps,
            weights=weights,
        )

    def check(self, target: Any, sample: haltwise.Sample) -> list[str]:
        return self._applying(target)

    def encode(self, target: list[str], sample: haltwise.Sample) -> Tensor:
        return torch.from_numpy(self._matrix([target])[0]).float()

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output], batch))

    def metrics(self, answers: _Answers, targets: Sequence[list[str]]) -> dict[str, float]:
        """AUROC is the mean over the labels that some examples have and some lack; F1 counts all decisions alike."""
        truth, given = self._matrix(targets), self._matrix([answer["labels"] for answer in answers])
        areas = _areas(answers, truth)(range(len(targets)))
        if np.isnan(areas).all():
            haltwise.notice("no label is both present and absent in these examples, so AUROC is given as 0.5.")
        return {
            "auroc": _mean(areas),
            "f1": float(2 * (truth & given).sum() / max(truth.sum() + given.sum(), 1)),
            "accuracy": float((truth == given).all(axis=1).mean()),
            **{f"auroc/{self._classes.labels[index]}": float(areas[index]) for index in np.flatnonzero(areas >= 0)},
        }

    def resampler(self, answers: _Answers, targets: Sequence[list[str]]) -> Callable[[Sequence[int]], float]:
        areas = _areas(answers, self._matrix(targets))
        return lambda drawn: _mean(areas(drawn))

    def precision_curves(self, answers: _Answers, targets: Sequence[list[str]]) -> dict[str, list[float]]:
        from sklearn.metrics import precision_recall_curve  # It takes a second to import.

        logits, curves = np.stack([each["_logits"] for each in answers]), {}
        for label, flags, scores in zip(self._classes.labels, self._matrix(targets).T, logits.T, strict=True):
            if flags.any():
                precisions, recalls, _ = precision_recall_curve(flags, scores)
                curves[label] = [float(precisions[:-1][recalls[:-1] >= each].max()) for each in np.linspace(0, 1, 101)]
        return curves

    def count(self, target: list[str]) -> dict[str, int]:
        return dict.fromkeys(target, 1)

    def as_answer(self, target: list[str]) -> dict[str, Any]:
        return {"labels": target}

    def as_target(self, answer: Mapping[str, Any]) -> dict[str, int]:
        return dict.fromkeys(answer["labels"], 1)

    def caption(self, answer: Mapping[str, Any]) -> str:
        return ", ".join(sorted(answer["labels"])) or "no label"

    def is_correct(self, answer: Mapping[str, Any], target: list[str]) -> bool:
        return set(answer["labels"]) == set(target)

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def _matrix(self, held: Sequence[Sequence[str]]) -> NDArray[np.bool_]:
        flags = np.zeros((len(held), len(self._classes.labels)), bool)
        for row, labels in zip(flags, held, strict=True):
            row[[self._classes.id(label) for label in labels]] = True
        return flags

    def _find_form(self, targets: Sequence[Any]) -> dict[str, Any]:
        """Whether lists are rows of flags, and what parts the labels in a cell. One target alone cannot tell."""
        lists = [as_list(target) for target in targets]
        cells = [each for each, listed in zip(targets, lists, strict=True) if isinstance(each, str) and listed is None]
        cells = [cell for cell in cells if cell and as_mapping(cell) is None]
        is_enclosed = all(cell[0] + cell[-1] in ("{}", "[]") for cell in cells) and any(
            "," in cell or cell[0] == "{" for cell in cells
        )
        marks = (mark for mark in _SEPARATORS if any(mark in cell for cell in cells))
        rows = [each for each in lists if each is not None]
        is_flags = len({len(row) for row in rows}) == 1 and all(
            each in (0, 1, "0.0", "1.0") for row in rows for each in row
        )
        form = {"separator": self.options.separator or next(marks, ";"), "flags": len(rows[0]) if is_flags else None}
        return {**form, "is_enclosed": True} if is_enclosed else form

    def _applying(self, target: Any) -> list[str]:
        return [label for label, flag in self._flags(target).items() if flag]

    def _flags(self, target: Any) -> dict[str, bool]:
        listed = as_list(target)
        if listed is not None and self._form["flags"]:
            if len(listed) != self._form["flags"]:
                raise haltwise.HaltwiseError(
                    f"this row has {len(listed)} flags; training's have {self._form['flags']}."
                )
            target = dict(enumerate(listed))
        if (flags := as_mapping(target)) is not None and [*flags] == ["choices"] and isinstance(flags["choices"], list):
            listed = flags["choices"]  # As Label Studio writes several.
        elif flags is not None:
            target = {name: "" if flag is None else _ZEROS.sub("", str(flag)) for name, flag in flags.items()}
            if odd := [name for name, flag in target.items() if flag.lower() not in _FLAGS]:
                raise haltwise.HaltwiseError(f"the label {odd[0]!r} is marked {target[odd[0]]!r}; it must be 0 or 1.")
            return {as_label(name): _FLAGS[flag.lower()] for name, flag in target.items()}
        if listed is None and self._form.get("is_enclosed") and str(target).startswith(("{", "[")):
            inside, separator = target[1:-1], self._form["separator"]  # As PostgreSQL and Spark print arrays.
            listed = (
                inside.split(separator)
                if separator != ","
                else next(csv.reader([inside.replace("\n", " ")], skipinitialspace=True))
            )
        if listed is None:
            listed = target.split(self._form["separator"]) if isinstance(target, str) else [target]
        return {label: True for each in listed if each is not None and (label := as_label(each).strip())}


def _areas(answers: _Answers, truth: NDArray[np.bool_]) -> Callable[[Sequence[int]], NDArray[np.float64]]:
    """Each label's AUROC on any draw of the examples, or NaN.

    A label's positive examples cut its scores into bins: below each, and level with each. The bins are found once,
    for all labels, so that a draw takes one sparse product to count the negative examples in each.
    """
    logits, (count, width) = np.stack([each["_logits"] for each in answers]), truth.shape
    bins, starts = np.empty((width, count), np.int32), np.zeros(width + 1, np.int64)
    for label, (scores, flags) in enumerate(zip(logits.T, truth.T, strict=True)):
        cuts = np.unique(scores[flags])
        bins[label] = starts[label] + cuts.searchsorted(scores, "left") + cuts.searchsorted(scores, "right")
        starts[label + 1] = starts[label] + 2 * len(cuts) + 1
    labels, examples = np.nonzero(~truth.T & truth.T.any(axis=1, keepdims=True))
    negatives = csr_array((np.ones(len(labels)), (bins[labels, examples], examples)), shape=(starts[-1], count))
    labels, examples = np.nonzero(truth.T)
    own = bins[labels, examples]

    def areas(drawn: Sequence[int]) -> NDArray[np.float64]:
        times = np.bincount(np.asarray(drawn), minlength=count).astype(np.float64)
        within = negatives @ times
        before = np.append(0, within.cumsum())
        beaten = before[own] - before[starts[labels]] + within[own] / 2
        pairs = np.bincount(labels, times[examples], width) * np.diff(before[starts])
        return np.bincount(labels, times[examples] * beaten, width) / np.where(pairs > 0, pairs, np.nan)

    return areas


def _mean(areas: NDArray[np.float64]) -> float:
    return 0.5 if np.isnan(areas).all() else float(np.nanmean(areas))
