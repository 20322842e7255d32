"""Answers for whole inputs: a label, several, numbers or a vector."""

from collections.abc import Mapping
from typing import Any, final

import numpy as np
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import Decoder, Output, best_choices, sigmoid
from haltwise_runtime.pipeline import Answer


@final
class LabelDecoder(Decoder):
    def decode(self, output: Output) -> list[dict[str, Any]]:
        pairs = zip(*best_choices(output.arrays[0]), strict=True)
        return [{"label": self.labels[index], "score": score} for index, score in pairs]

    def summarise(self, answer: Answer) -> list[str]:
        return [f"label={answer['label']}", f"score={answer['score']:.3f}"]


@final
class MultiLabelDecoder(Decoder):
    adjustable = ("min_score",)

    class Options(base.Options):
        min_score: float = Field(default=0.5, ge=0, le=1)
        """A label is given from this probability on. With 0, `predict` scores them all."""

    def decode(self, output: Output) -> list[dict[str, Any]]:
        (logits,), answers = output.arrays, []
        for row, scores in zip(logits, sigmoid(logits).astype(np.float64), strict=True):
            given = np.flatnonzero(scores >= self.options.min_score)
            given = given[(-row[given]).argsort(kind="stable")]
            labels = [self.labels[index] for index in given]
            answers.append({"labels": labels, "scores": scores[given].tolist(), "_logits": row})
        return answers

    def summarise(self, answer: Answer) -> list[str]:
        pairs = zip(answer["labels"], answer["scores"], strict=True)
        return [", ".join(f"{label} {score:.3f}" for label, score in pairs) or "no label"]


@final
class EmbeddingDecoder(Decoder):
    def decode(self, output: Output) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in output.arrays[0].tolist()]

    def caption(self, answer: Answer) -> str:
        return " ".join(f"{each:.3f}" for each in answer["embedding"][:4]) + " ..."

    def summarise(self, answer: Answer) -> list[str]:
        return [f"{self.caption(answer)} ({len(answer['embedding'])} numbers; see --json)"]


@final
class ValueDecoder(Decoder):
    def __init__(self, options: Any, state: Mapping[str, Any]) -> None:
        super().__init__(options, state)
        self.names: list[str] = state["names"]
        self.mean, self.deviation = np.array(state["mean"]), np.array(state["deviation"])

    def decode(self, output: Output) -> list[dict[str, Any]]:
        return list(map(self.answer, (output.arrays[0] * self.deviation + self.mean).tolist()))

    def answer(self, values: list[float]) -> dict[str, Any]:
        return {"value": values[0]} if len(values) == 1 else {"value": values, "names": list(self.names)}

    def summarise(self, answer: Answer) -> list[str]:
        pairs = zip(answer.get("names", ["value"]), np.ravel(answer["value"]), strict=True)
        return [f"{name}={value:.6g}" for name, value in pairs]
