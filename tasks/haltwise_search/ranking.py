"""A score for a query with a passage, the order of its passages, and MRR and nDCG."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field
from torch import Tensor, nn

import haltwise
from haltwise_runtime.cells import read_number
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.ranks import RankDecoder

_Answer = Mapping[str, Any]
Grades = dict[int, float]
"""How relevant each passage is, by its index. Those that are left out have 0."""
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NEEDS_LIST = "each input must be a query with a list of its passages, or there is nothing to rank."


@final
class ScoreHead(haltwise.Head):
    is_pooled = reads_pooled_only = True
    signal_count = 1

    def __init__(self, dim: int, hidden: bool | str, dropout: float) -> None:
        super().__init__()
        activation = nn.ReLU() if hidden == "relu" else nn.Tanh()
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Sequential(nn.Linear(dim, dim), activation) if hidden else nn.Identity()
        self.project = nn.Linear(dim, 1)

    def forward(self, readout: haltwise.Readout) -> Float[Tensor, "batch 1"]:
        return self.signals(self.dropout(readout.pooled()))

    def signals(self, pooled: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch 1"]:
        """The logit itself, by which passages halt."""
        logits: Tensor = self.project(self.hidden(pooled))
        return logits.float()

    def loss(self, output: Float[Tensor, "batch 1"], targets: Sequence[float]) -> Float[Tensor, " batch"]:
        return F.binary_cross_entropy_with_logits(output[:, 0], output.new_tensor(targets), reduction="none")

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        alike = torch.exp((self.signals(early.pooled()) - self.signals(final.pooled()))[:, 0].square() / -2)
        return haltwise.Adequacy(alike[:, None].expand_as(final.sizes), alike)


@final
class Ranking(haltwise.Task):
    """Puts a query's passages in order, as a cross-encoder does. A target lists the relevant ones, counted from 0."""

    target_kind = "ranking"
    columns = ("relevant", "relevance", "label", "labels")
    only_modality = "text"
    needs_pairs = learns_from_windows = _ranks = True
    adjustable = RankDecoder.adjustable
    metric = "mrr"
    default_agreement = 0.95
    risk_meaning = "the share of full depth's top passages that it lacks, or has in another place"

    class Options(RankDecoder.Options):
        hidden: bool | Literal["relu"] = False
        """A hidden layer with tanh, as BERT's head has, or with ReLU."""
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """On the read-out."""

    options: Options

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._decoder = RankDecoder(self.options, state)

    def head(self, dim: int) -> ScoreHead:
        return ScoreHead(dim, self.options.hidden, self.options.dropout)

    def check(self, target: Any, sample: haltwise.Sample) -> Grades:
        wording, grades = sample.segments.wording, _grades(target)
        if not (wording and wording.is_window):
            raise haltwise.HaltwiseError(_NEEDS_LIST)
        if beyond := [index for index in grades if not 0 <= index < wording.count]:
            raise haltwise.HaltwiseError(
                f"passage {beyond[0]} is called relevant, but this query's are numbered 0 to {wording.count - 1}."
            )
        return {index: grade for index, grade in grades.items() if grade > 0}

    def encode(self, target: Grades, sample: haltwise.Sample) -> float:
        assert sample.segments.wording
        return min(target.get(sample.segments.wording.first, 0.0), 1.0)

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output], batch))

    def join(self, answers: Sequence[_Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        return self._decoder.join(answers, spans)

    def metrics(self, answers: Sequence[_Answer], targets: Sequence[Grades]) -> dict[str, float]:
        orders = list(map(_order, answers))
        gains = (_ndcg(order, grades, self.options.top_k) for order, grades in zip(orders, targets, strict=True))
        return {"mrr": fmean(map(_reciprocal_rank, orders, targets)), "ndcg": fmean(gains)}

    def resampler(self, answers: Sequence[_Answer], targets: Sequence[Grades]) -> Callable[[Sequence[int]], float]:
        each = np.array(list(map(_reciprocal_rank, map(_order, answers), targets)))
        return lambda drawn: float(each[list(drawn)].mean())

    def risk(self, answer: _Answer, full: _Answer) -> float:
        """By the overlap of the two lists, or by the mean overlap of their beginnings if that is less."""
        ours, theirs = _order(answer), _order(full)
        overlaps = [len({*ours[:depth]} & {*theirs[:depth]}) / depth for depth in range(1, len(theirs) + 1)]
        return 1 - min(overlaps[-1], fmean(overlaps))

    def is_correct(self, answer: _Answer, target: Grades) -> bool:
        return _order(answer)[0] in target

    def count(self, target: Grades) -> dict[str, int]:
        return {"relevant": len(target)}

    def as_answer(self, target: Grades) -> dict[str, Any]:
        return {"ranking": [{"index": n, "score": target[n]} for n in sorted(target, key=lambda n: -target[n])]}

    def as_target(self, answer: _Answer) -> list[int]:
        return _order(answer)[:1]

    def caption(self, answer: _Answer) -> str:
        return " ".join(f"#{each}" for each in _order(answer)) if "ranking" in answer else f"{answer['score']:.3f}"

    def summarise(self, answer: _Answer) -> list[str]:
        return self._decoder.summarise(answer)

    def find_regions(self, answer: _Answer, target: Any, segments: haltwise.Segments) -> list[tuple[str, list[float]]]:
        if not (segments.wording and "ranking" in answer):
            return []
        kind, marked = ("top passage", _order(answer)) if target is None else ("relevant passage", target)
        return [(kind, segments.places[0].tolist())] if segments.wording.first in marked else []


def _order(answer: _Answer) -> list[int]:
    if "ranking" not in answer:
        raise haltwise.HaltwiseError(_NEEDS_LIST)
    return [each["index"] for each in answer["ranking"]]


def _reciprocal_rank(order: Sequence[int], grades: Grades) -> float:
    return next((1 / rank for rank, index in enumerate(order, start=1) if index in grades), 0.0)


def _ndcg(order: Sequence[int], grades: Grades, top_k: int) -> float:
    """With the grades as gains, as trec_eval has it."""

    def discounted(gains: Sequence[float]) -> float:
        return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:top_k], start=1))

    return discounted([grades.get(each, 0) for each in order]) / (discounted(sorted(grades.values())[::-1]) or 1)


def _grades(target: Any) -> Grades:
    """From a grade for each index, or from the indices of the relevant passages."""
    if isinstance(target, Mapping):
        cells = {int(index): str(each).strip().lower() for index, each in target.items()}
        return {
            n: _FLAGS[cell] if cell in _FLAGS else read_number(cell, "a passage's grade") for n, cell in cells.items()
        }
    listed = haltwise.read_list(target) if isinstance(target, str) else target
    indices = [str(each).removesuffix(".0") for each in (listed if isinstance(listed, list | tuple) else [target])]
    if odd := [each for each in indices if not each.removeprefix("-").isdecimal()]:
        raise haltwise.HaltwiseError(
            f"the relevant passages are given by their numbers, from 0, as in [0, 3], but one is {odd[0][:40]!r}."
        )
    if len({*indices}) < len(indices):
        raise haltwise.HaltwiseError(
            "a passage is listed twice as relevant. If these are flags, one for each passage, call them `labels`."
        )
    return dict.fromkeys(map(int, indices), 1.0)
