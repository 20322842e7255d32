"""An objective says how the core is rolled out in training, and what halting costs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, final

from jaxtyping import Float
from torch import Tensor

from haltwise.interfaces.network import Network
from haltwise.model.tokens import Readout, Tokens
from haltwise_runtime import options as base


@final
@dataclass(frozen=True)
class Losses:
    """Training minimises `task + halting.weight * termination`. `readout` tells the depths that were executed."""

    task: Float[Tensor, ""]
    termination: Float[Tensor, ""]
    readout: Readout


class Objective(ABC):
    Options: ClassVar[type[base.Options]] = base.Options
    trains_gate: ClassVar[bool] = True
    """If not, the model runs at a fixed depth, unless the config names a stop rule that needs no gate."""
    default_stop_rule: ClassVar[str] = "gate"
    default_weight: ClassVar[float] = 1.0
    """`halting.weight`, unless the config sets it. A larger one must lower the depth."""
    usual_threshold: ClassVar[float] = 0.9
    """Where validation watches the depth during training, and where `halting.target_steps` holds it."""
    _learns_halted: ClassVar[bool] = False  # Whether halting gives other answers than full depth, and as good ones.

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        """Roll one batch out. `progress` runs from 0 to 1 over the training run."""
