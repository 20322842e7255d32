"""A task knows the targets and the metrics; its head holds the weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, final

from jaxtyping import Float
from torch import Tensor, nn

from haltwise.data.examples import Example
from haltwise.data.samples import Batch, Sample
from haltwise.extension import options as base
from haltwise.model.tokens import Readout


@final
@dataclass(frozen=True)
class Adequacy:
    """How far stopping early is as good as going on, from 0 to 1: what the supervised gate learns."""

    segments: Float[Tensor, "batch segment"]
    inputs: Float[Tensor, " batch"]


class Head(nn.Module, ABC):
    """Turns a read-out into a task's output. It never learns which modality it serves."""

    signal_count: ClassVar[int] = 0

    @abstractmethod
    def forward(self, readout: Readout) -> Any: ...

    @abstractmethod
    def loss(self, output: Any, targets: Sequence[Any]) -> Float[Tensor, " batch"]:
        """One loss an example, in nats. `targets` come from `Task.encode`."""

    @abstractmethod
    def adequacy(self, early: Readout, final: Readout) -> Adequacy:
        """Compare the read-out after some step with the one after the last."""

    def signals(self, pooled: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch signal"]:
        """`signal_count` numbers an input that help the gate, such as the head's confidence."""
        return pooled[:, :0]


class Task(ABC):
    Options: ClassVar[type[base.Options]] = base.Options
    columns: ClassVar[tuple[str, ...]] = ()
    """Headers under which a table usually holds the target."""
    metric: ClassVar[str]
    """The key of `metrics` by which thresholds are chosen and depths compared."""
    higher_is_better: ClassVar[bool] = True

    def __init__(self, options: Any) -> None:
        self.options = options

    def stratum(self, target: Any) -> str:
        """The kind of a target. A split that is cut takes a fair share of each kind."""
        return ""

    def fit(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Learn the labels from the training split. The result is saved, as JSON."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up what `fit` returned. Called before anything below, in training and after loading."""

    @abstractmethod
    def head(self, dim: int) -> Head: ...

    @abstractmethod
    def encode(self, target: Any, sample: Sample) -> Any:
        """A target as the head's loss takes it. Raise `HaltwiseError` for one that cannot be used."""

    @abstractmethod
    def decode(self, output: Any, batch: Batch) -> list[dict[str, Any]]:
        """The head's output as one JSON-ready answer an input."""

    @abstractmethod
    def metrics(self, answers: Sequence[Mapping[str, Any]], targets: Sequence[Any]) -> dict[str, float]:
        """Score decoded answers against the user's own targets."""
