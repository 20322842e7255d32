"""A stop rule says when a segment has had enough."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from haltwise.extension import options as base
from haltwise.model.stopping import Running, Scores

if TYPE_CHECKING:
    from haltwise.halting.network import Network


class StopRule(ABC):
    """It holds no weights and nothing about a batch. It is saved with the model, by its name and options."""

    Options: ClassVar[type[base.Options]] = base.Options
    needs_gate: ClassVar[bool] = False
    """Whether it reads the learned gate, and so is of no use after an objective that trains none."""
    _takes_mixed_steps: ClassVar[bool] = False  # Whether it never reads `running.step`.

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def score(self, network: "Network", running: Running) -> Float[Tensor, " running"] | Scores:
        """From 0 to 1 for each running segment, which halts when that reaches the threshold.

        To compare with earlier steps, return `Scores` with a `memory`. It comes back as `running.memory`.
        """
