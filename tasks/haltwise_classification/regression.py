"""One number for each input, or several, and R²."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_classification.labels import as_list, as_mapping
from haltwise_classification.pooled_head import PooledHead
from haltwise_runtime.cells import read_number
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.pooled import ValueDecoder

_Answers = Sequence[Mapping[str, Any]]
_TOLERATED_MOVE = (
    0.25  # In standard deviations. An answer that will still move this far is worth about 0.6 of the last.
)


@final
class ValueHead(PooledHead):
    """It answers in standard deviations from the mean."""

    def loss(self, output: Float[Tensor, "batch value"], targets: Sequence[Tensor]) -> Float[Tensor, " batch"]:
        """Huber's, so that one outlier does not steer an update."""
        return F.huber_loss(output.float(), torch.stack(list(targets)).to(output.device), reduction="none").mean(dim=1)

    def _agreement(self, logits: Tensor, reference: Tensor) -> Tensor:
        return (((logits - reference).float() / _TOLERATED_MOVE).square().mean(dim=-1) / -2).exp()


@final
class Regression(haltwise.Task):
    """One number for each input, or several, read from the mean of its tokens."""

    target_kind = "numbers"
    columns = ("target", "targets", "value", "values", "score", "rating", "label", "labels", "y")
    takes_flags = True
    metric = "r2"
    default_agreement = 0.95
    risk_meaning = "how far its values lie from full depth's, in standard deviations of the training targets, up to 1"

    class Options(haltwise.Options):
        dropout: float = Field(default=0.0, ge=0, lt=1)
        """On the read-out."""
        hidden: bool | Literal["relu"] = False
        """Put a layer and a tanh, or ReLU, before the last one, as a converted head has."""

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> float:
        return 10.0 * (index % 2)

    def strata(self, targets: Sequence[Any]) -> list[str]:
        with suppress(haltwise.HaltwiseError):  # It is reported later, with its place.
            *others, last = (sum(_by_name(each, None).values()) for each in targets)
            if np.count_nonzero(others) > 3 and math.isclose(last, math.fsum(others), rel_tol=1e-4):
                haltwise.notice("the last target is the sum of the others. If its row is a total, remove it.")
        return super().strata(targets)

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        rows: list[dict[str, float]] = []
        for example in examples:
            with haltwise.checking(example.where):
                rows.append(_by_name(example.target, list(rows[0]) if rows else None))
        if not rows:
            raise haltwise.HaltwiseError("no training target is a number.")
        values = np.array([list(row.values()) for row in rows])
        for name in (name for name, spread in zip(rows[0], np.ptp(values, axis=0), strict=True) if not spread):
            raise haltwise.HaltwiseError(
                f"every training example has the same target {name!r}, so it cannot be learned."
            )
        return {"names": list(rows[0]), "mean": values.mean(axis=0).tolist(), "deviation": values.std(axis=0).tolist()}

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        return {"names": list(labels), "mean": [0.0] * len(labels), "deviation": [1.0] * len(labels)}

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """A head goes on in its own units."""
        return theirs if ours["names"] == theirs.get("names") else None

    def restore(self, state: Mapping[str, Any]) -> None:
        self._decoder = ValueDecoder(self.options, state)

    def head(self, dim: int) -> ValueHead:
        return ValueHead(dim, len(self._decoder.names), self.options.dropout, self.options.hidden, None, None)

    def check(self, target: Any, sample: haltwise.Sample) -> list[float]:
        return list(_by_name(target, self._decoder.names).values())

    def encode(self, target: list[float], sample: haltwise.Sample) -> Tensor:
        return torch.from_numpy((target - self._decoder.mean) / self._decoder.deviation).float()

    def decode(self, output: Tensor, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output], batch))

    def metrics(self, answers: _Answers, targets: Sequence[list[float]]) -> dict[str, float]:
        """Each is the mean over the targets."""
        given, wanted = _values(answers), np.array(targets)
        errors = given - wanted
        found = {
            "r2": self._r2(given, wanted),
            "mae": abs(errors).mean(axis=0),
            "rmse": (errors**2).mean(axis=0) ** 0.5,
        }
        names = self._decoder.names if len(self._decoder.names) > 1 else []
        by_target = {f"{key}/{name}": each[n] for key, each in found.items() for n, name in enumerate(names)}
        return {key: float(each.mean()) for key, each in (found | by_target).items()}

    def _r2(self, given: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
        """Where the targets at hand do not vary, it is against the variance in training."""
        variance = np.where(np.ptp(wanted, axis=0) > 0, wanted.var(axis=0), self._decoder.deviation**2)
        return np.asarray(1 - ((given - wanted) ** 2).mean(axis=0) / variance)

    def resampler(self, answers: _Answers, targets: Sequence[list[float]]) -> Callable[[Sequence[int]], float]:
        given, wanted = _values(answers), np.array(targets)
        return lambda drawn: float(self._r2(given[list(drawn)], wanted[list(drawn)]).mean())

    def is_correct(self, answer: Mapping[str, Any], target: list[float]) -> None:
        return None

    def risk(self, answer: Mapping[str, Any], full: Mapping[str, Any]) -> float:
        return float(abs(np.diff(_values([answer, full]), axis=0) / self._decoder.deviation).clip(max=1).mean())

    def as_target(self, answer: Mapping[str, Any]) -> Any:
        return answer["value"]

    def as_answer(self, target: list[float]) -> dict[str, Any]:
        return self._decoder.answer(target)

    def caption(self, answer: Mapping[str, Any]) -> str:
        return " ".join(f"{each:.6g}" for each in _values([answer])[0])

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)


def _values(answers: _Answers) -> NDArray[np.float64]:
    return np.array([answer["value"] for answer in answers], np.float64).reshape(len(answers), -1)


def _by_name(target: Any, names: Sequence[str] | None) -> dict[str, float]:
    """In the order of `names`, where those are known. Numbers that come without names take them in turn."""
    if (given := as_mapping(target)) is None:
        listed = [target] if (found := as_list(target)) is None else found
        given = dict(zip(names if names and len(names) == len(listed) else range(len(listed)), listed, strict=True))
    numbers = {
        str(name): read_number(str(int(each) if isinstance(each, bool) else each), "the target")
        for name, each in given.items()
    }
    if not numbers or numbers.keys() != set(names or numbers):
        raise haltwise.HaltwiseError(
            f"this target has {len(numbers)} number(s), named {', '.join(numbers)[:80] or 'nothing'}; "
            f"the others have {', '.join(names or ['at least one'])[:80]}."
        )
    return {name: numbers[name] for name in names or numbers}
