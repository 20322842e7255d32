"""A pair's score, and the order of a query's passages."""

from collections.abc import Sequence
from typing import Any, final

from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import Decoder, Output, sigmoid
from haltwise_runtime.pipeline import Answer


@final
class RankDecoder(Decoder):
    adjustable = ("top_k", "sigmoid")
    _ranks = True

    class Options(base.Options):
        top_k: int = Field(default=10, ge=1)
        """How many passages a ranking has, and the metrics count. A passage halts once it cannot be among them."""
        sigmoid: bool = True
        """Give scores from 0 to 1, in place of logits. A converted model does as its source does."""

    def decode(self, output: Output) -> list[dict[str, Any]]:
        logits = output.arrays[0][:, 0]
        scores = sigmoid(logits) if self.options.sigmoid else logits
        return [{"score": one, "_logit": other} for one, other in zip(scores.tolist(), logits.tolist(), strict=True)]

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        """A passage that has halted comes after all that went on."""
        order = sorted(enumerate(answers), key=lambda each: (-each[1]["_steps"], -each[1]["_logit"]))
        best = order[: self.options.top_k]
        return {"ranking": [{"index": index, "score": e["score"], "steps": e["_steps"]} for index, e in best]}

    def summarise(self, answer: Answer) -> list[str]:
        if "ranking" not in answer:
            return [f"score={answer['score']:.3f}"]
        return [", ".join(f"#{each['index']} {each['score']:.3f}" for each in answer["ranking"])]
