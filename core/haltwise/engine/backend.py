"""What runs the stages: torch, or ONNX Runtime."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.engine.stages import Route
from haltwise.interfaces.samples import Sample
from haltwise.model.roster import Indices

Array = Any
"""The backend's own: a NumPy array, or a tensor on its device."""


class Encoded(NamedTuple):
    """The real tokens of some inputs, end to end."""

    states: Array
    segment: Indices
    positions: NDArray[np.float32]
    lengths: Indices


class Backend(ABC):
    routes: Sequence[Route]
    nothing_kept: Array
    """What no tokens offer: no rows, of the right width."""

    @abstractmethod
    def encode(self, samples: Sequence[Sample]) -> Encoded: ...

    @abstractmethod
    def run(self, stage: str, variant: int, feed: object) -> Mapping[str, Array]:
        """A stage's inputs are attributes of `feed`, of which only those that it needs are read."""

    @abstractmethod
    def answer(self, variant: int, feed: object) -> Any:
        """The head's output, as the task decodes it."""

    def answer_in(self, found: Mapping[str, Array]) -> Any:
        """The head's output, if the gate gave it beside its scores."""
        return None

    @abstractmethod
    def own(self, values: Any) -> Array:
        """A NumPy array or a tensor, as one of the backend's own."""
