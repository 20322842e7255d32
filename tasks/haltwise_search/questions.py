"""The span of a context that answers a question, and exact match and F1."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, final

import numpy as np
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.spans import SpanDecoder
from haltwise_search.answers import Span, found_in, listed_answers, normalised, word_f1
from haltwise_search.span_head import SpanHead, SpanTarget

_Answer = Mapping[str, Any]
_Spans = Sequence[Span]


@final
class QuestionAnswering(haltwise.Task):
    """Finds the answer to a question in its context. A target is that answer's text, or SQuAD's list of answers."""

    target_kind = "span"
    columns = ("answers", "answer", "answer_text")
    only_modality = "text"
    needs_pairs = learns_from_windows = allows_empty_targets = joins = True
    adjustable = SpanDecoder.adjustable
    metric = "f1"
    default_agreement = 0.95
    risk_meaning = "1 less the F1 of its answer's words against full depth's"

    class Options(SpanDecoder.Options):
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """On the read-out."""

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> str:
        wording = _wording(sample.segments)
        return wording.text[wording.second :].split()[-(index % 2)]

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        for example in examples:
            with suppress(haltwise.HaltwiseError):  # It is reported with the others.
                if not listed_answers(example.target):
                    return {"unanswerable": True}
        return {"unanswerable": False}

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        return {"unanswerable": False}

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"unanswerable": ours["unanswerable"] or theirs["unanswerable"]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._decoder = SpanDecoder(self.options, state)

    def head(self, dim: int) -> SpanHead:
        return SpanHead(dim, self.options.dropout)

    def check(self, target: Any, sample: haltwise.Sample) -> list[Span]:
        wording, answers = _wording(sample.segments), listed_answers(target)
        if not (answers or self._decoder.may_abstain):
            haltwise.notice("this question has no answer, but the model always gives one. See task.unanswerable.")
        return [found_in(wording.text[wording.second :], *each) for each in answers]

    def encode(self, target: _Spans, sample: haltwise.Sample) -> SpanTarget:
        """The first answer that lies wholly in this window, or else the first token."""
        wording = _wording(sample.segments)
        assert wording.pieces
        places = wording.pieces.leads.nonzero()[0]
        (starts, ends), allowed = (wording.pieces.spans[places] - wording.second).T, np.append(np.int64(0), places)
        for span in target if len(places) else ():
            inside = places[(ends > span.start) & (starts < span.end)]
            if len(inside) and (not wording.is_window or starts[0] <= span.start < span.end <= ends[-1]):
                return SpanTarget(int(inside[0]), int(inside[-1]), allowed)
        return SpanTarget(0, 0, allowed)

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output], batch))

    def join(self, answers: Sequence[_Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        return self._decoder.join(answers, spans)

    def metrics(self, answers: Sequence[_Answer], targets: Sequence[_Spans]) -> dict[str, float]:
        return {"f1": fmean(map(_f1, answers, targets)), "exact_match": fmean(map(self.is_correct, answers, targets))}

    def resampler(self, answers: Sequence[_Answer], targets: Sequence[_Spans]) -> Callable[[Sequence[int]], float]:
        each = np.array(list(map(_f1, answers, targets)))
        return lambda drawn: float(each[list(drawn)].mean())

    def is_correct(self, answer: _Answer, target: _Spans) -> bool:
        return normalised(answer["answer"]) in map(normalised, _texts(target))

    def risk(self, answer: _Answer, full: _Answer) -> float:
        return 0.0 if answer["answer"] == full["answer"] else 1 - word_f1(answer["answer"], full["answer"])

    def count(self, target: _Spans) -> dict[str, int]:
        return {"answerable" if target else "unanswerable": 1}

    def as_answer(self, target: _Spans) -> dict[str, str]:
        return {"answer": _texts(target)[0]}

    def as_target(self, answer: _Answer) -> dict[str, Any]:
        return {"text": answer["answer"], "answer_start": answer["start"]}

    def caption(self, answer: _Answer) -> str:
        return str(answer["answer"])

    def summarise(self, answer: _Answer) -> list[str]:
        return self._decoder.summarise(answer)

    def find_regions(self, answer: _Answer, target: Any, segments: haltwise.Segments) -> list[tuple[str, list[int]]]:
        spans, shift = [Span(*map(answer.__getitem__, ("answer", "start", "end")))], _wording(segments).second
        found = [("answer", [e.start + shift, e.end + shift]) for e in (spans if target is None else target) if e.text]
        return [("question", [0, shift - 1]), *found[:1]] if len(segments.places) > 1 else found[:1]


def _wording(segments: haltwise.Segments) -> haltwise.Wording:
    assert segments.wording
    return segments.wording


def _texts(target: _Spans) -> list[str]:
    return [each.text for each in target] or [""]


def _f1(answer: _Answer, target: _Spans) -> float:
    return max(word_f1(answer["answer"], text) for text in _texts(target))
