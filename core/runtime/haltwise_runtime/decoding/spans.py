"""The answer to a question: a span of its context."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import Decoder, Output
from haltwise_runtime.pipeline import Answer
from haltwise_runtime.samples import Segments


class _Span(NamedTuple):
    logit: float  # Of its start and its end together. Spans are compared by it.
    answer: str
    start: int
    end: int
    score: float


@final
class SpanDecoder(Decoder):
    adjustable = ("max_answer_tokens", "unanswerable")

    class Options(base.Options):
        max_answer_tokens: int = Field(default=30, ge=1)
        """The longest answer."""
        unanswerable: bool | None = None
        """Whether the answer may be empty, where the context holds none. By default, if training had such questions."""

    def __init__(self, options: Options, state: Mapping[str, Any]) -> None:
        super().__init__(options, state)
        self.may_abstain = bool(state.get("unanswerable") if options.unanswerable is None else options.unanswerable)

    def decode(self, output: Output) -> list[dict[str, Any]]:
        return [self._answer(self._window(*each)) for each in zip(output.arrays[0], output.segments, strict=True)]

    def _window(self, logits: NDArray[Any], segments: Segments) -> dict[str, Any]:
        """Its best span, in whole words. The first token stands for no answer."""
        wording = segments.wording
        assert wording and wording.pieces
        places = wording.pieces.leads.nonzero()[0]
        spans, words = wording.pieces.spans[places], wording.pieces.begins[places].cumsum()
        logits = logits[np.append(np.int64(0), places)].astype(np.float64)
        total, (starts, ends) = np.logaddexp.reduce(logits).sum(), logits[1:].T
        reach = min(self.options.max_answer_tokens, len(places))
        sums = starts[:, None] + sliding_window_view(np.append(ends, [-np.inf] * (reach - 1)), reach)
        first, length = divmod(int(sums.argmax()), reach)
        start, end = int(spans[words == words[first], 0][0]), int(spans[words == words[first + length], 1][-1])
        text = wording.text[start:end]
        start += len(text) - len(text.lstrip()) - wording.second
        best, null, text = float(sums.max()), float(logits[0].sum()), text.strip()
        return {
            "_best": _Span(best, text, start, start + len(text), float(np.exp(best - total))),
            "_null": _Span(null, "", 0, 0, float(np.exp(null - total))),
            "_places": np.asarray(segments.places).tolist() if wording.is_window else [],
        }

    def _answer(self, found: Answer) -> dict[str, Any]:
        span: _Span = max(found["_best"], found["_null"]) if self.may_abstain else found["_best"]
        return {"answer": span.answer, "start": span.start, "end": span.end, "score": span.score, **found}

    def joins_for(self, modality: Any) -> bool:
        return True

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        """Windows are compared by their logits: one that holds nothing still shares out a probability of 1."""
        shown, reached = list[int](), 0.0
        for index, (_, end) in enumerate(place for each in answers for place in each["_places"]):
            if end > reached:
                shown.append(index)
                reached = end
        best, null = max(each["_best"] for each in answers), min(each["_null"] for each in answers)
        return self._answer({"_best": best, "_null": null, "_shown": shown})

    def summarise(self, answer: Answer) -> list[str]:
        return [f"answer={answer['answer']}" if answer["answer"] else "no answer", f"score={answer['score']:.3f}"]
