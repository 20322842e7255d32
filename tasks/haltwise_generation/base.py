"""What both tasks that write have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from pydantic import Field

import haltwise
from haltwise_generation.decoding import Decoding
from haltwise_generation.head import Next
from haltwise_generation.vocabulary import Vocabulary, as_text, learn

Answer = Mapping[str, Any]
_FITTED_TEXTS = 100_000


class TextTask(haltwise.WritingTask):
    target_kind = "text"
    adjustable = (*Decoding.model_fields, "max_tokens")
    risk_meaning = "the share of its tokens that are chosen differently"
    default_agreement = 0.95

    class Options(Decoding):
        subwords: int = Field(default=0, ge=0, le=100_000)
        """The most subwords to learn, beside the characters. They shorten a text, and need more data."""

    options: Options

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        spread = examples[:: 1 + len(examples) // _FITTED_TEXTS]
        return learn((as_text(each.target) for each in spread), self.options.subwords)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.vocabulary = Vocabulary(state)

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return theirs if {each for each in ours["pieces"] if len(each) == 1} <= set(theirs["pieces"]) else None

    def choices(self, output: Next) -> list[list[str]]:
        """The likeliest token at each place, with the true ones before it."""
        rows = zip(output.logits.argmax(dim=2).tolist(), output.is_real.sum(dim=1).tolist(), strict=True)
        return [self.vocabulary.spell(ids[:count]) for ids, count in rows]

    def as_answer(self, target: str) -> Answer:
        return {"text": target}

    def as_target(self, answer: Answer) -> Any:
        return answer["text"]

    def caption(self, answer: Answer) -> str:
        return str(answer["text"])

    def summarise(self, answer: Answer) -> list[str]:
        return [answer["text"]]

    def risk(self, answer: Answer, full: Answer) -> float:
        ours, theirs = (each.get("_choices", each["tokens"]) for each in (answer, full))
        return float(np.mean([one != other for one, other in zip_longest(ours, theirs)]))


def mean_of(values: Sequence[float], weights: Sequence[float]) -> Callable[[Sequence[int]], float]:
    """The weighted mean over any draw of the examples."""
    each, weight = np.array(values, float), np.array(weights, float)
    return lambda drawn: float(np.average(each[list(drawn)], weights=weight[list(drawn)]))


def likelihood(answers: Sequence[Answer], counts: Sequence[int]) -> dict[str, float]:
    """Every token counts alike, however long its text."""
    if any(each.get("_loss") is None for each in answers):
        return {}
    loss = float(np.average([each["_loss"] for each in answers], weights=counts))
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}
