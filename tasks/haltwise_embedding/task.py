"""A direction for each input, and its cosine with a target."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor, nn

import haltwise
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.pooled import EmbeddingDecoder

_Answers = Sequence[Mapping[str, Any]]
_Vector = NDArray[np.float32]
_SHARPNESS = 10  # A cosine of 0.99 is then adequate with a chance of 0.9.


@final
class EmbeddingHead(haltwise.Head):
    is_pooled = reads_pooled_only = True

    def __init__(self, dim: int, size: int | None) -> None:
        super().__init__()
        self.project = nn.Identity() if size is None else nn.Linear(dim, size)
        self._size = size or dim

    def forward(self, readout: haltwise.Readout) -> Float[Tensor, "batch size"]:
        return F.normalize(self.project(readout.pooled()).float(), dim=1)

    def loss(self, output: Float[Tensor, "batch size"], targets: Sequence[Tensor]) -> Float[Tensor, " batch"]:
        """1 less the cosine."""
        if odd := [len(each) for each in targets if len(each) != self._size]:
            raise haltwise.HaltwiseError(f"a target has {odd[0]} numbers, but this model gives {self._size}.")
        return 1 - (output * torch.stack(list(targets)).to(output.device)).sum(dim=1)

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        alike = (self.forward(early) * self.forward(final)).sum(dim=1).clamp(0, 1) ** _SHARPNESS
        return haltwise.Adequacy(alike[:, None].expand_as(final.sizes), alike)


@final
class Embedding(haltwise.Task):
    """A vector of length 1 for each input. A target is a list of numbers."""

    columns = ("embedding", "vector")
    metric = "cosine"
    target_kind = "vector"
    risk_meaning = "1 less the cosine of its two vectors, up to 1"

    def toy_target(self, index: int, sample: haltwise.Sample) -> list[int]:
        return [index % 2, 1 - index % 2, 0]

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        return {"size": len(_direction(examples[0].target))}

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        """The pooled read-out itself."""
        return {"size": None}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._size, self._decoder = state["size"], EmbeddingDecoder(self.options, state)

    def head(self, dim: int) -> EmbeddingHead:
        return EmbeddingHead(dim, self._size)

    def check(self, target: Any, sample: haltwise.Sample) -> _Vector:
        vector = _direction(target)
        if self._size not in (None, len(vector)):
            raise haltwise.HaltwiseError(f"this target has {len(vector)} numbers, but the first has {self._size}.")
        return vector

    def encode(self, target: _Vector, sample: haltwise.Sample) -> Tensor:
        return torch.from_numpy(target)

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output], batch))

    def metrics(self, answers: _Answers, targets: Sequence[_Vector]) -> dict[str, float]:
        return {"cosine": self.resampler(answers, targets)(range(len(targets)))}

    def resampler(self, answers: _Answers, targets: Sequence[_Vector]) -> Callable[[Sequence[int]], float]:
        cosines = np.array([target @ answer["embedding"] for answer, target in zip(answers, targets, strict=True)])
        return lambda drawn: float(cosines[list(drawn)].mean())

    def as_answer(self, target: _Vector) -> dict[str, Any]:
        return {"embedding": target.tolist()}

    def as_target(self, answer: Mapping[str, Any]) -> _Vector:
        return np.array(answer["embedding"], np.float32)

    def caption(self, answer: Mapping[str, Any]) -> str:
        return self._decoder.caption(answer)

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def is_correct(self, answer: Mapping[str, Any], target: _Vector) -> None:
        return None

    def risk(self, answer: Mapping[str, Any], full: Mapping[str, Any]) -> float:
        return float(np.clip(1 - np.dot(answer["embedding"], full["embedding"]), 0, 1))


def _direction(target: Any) -> _Vector:
    try:
        vector = np.array(haltwise.read_list(target) if isinstance(target, str) else target, np.float32)
    except (TypeError, ValueError):
        vector = np.zeros(0, np.float32)
    if vector.ndim != 1 or not 0 < (length := float(np.linalg.norm(vector))) < math.inf:
        raise haltwise.HaltwiseError(
            f"an embedding's target is a list of numbers that are not all zero, but one is {str(target)[:40]!r}. "
            "To learn labels, train with the preset classify and this model as --init."
        )
    return vector / np.float32(length)
