"""The baseline objective."""

from collections.abc import Sequence
from typing import Any, final

from torch import Tensor

from haltwise.extension.objective import Losses, Objective
from haltwise.halting.network import Network
from haltwise.model.tokens import Tokens


@final
class Fixed(Objective):
    """No halting: every segment takes `core.max_steps` steps, and only the last is trained."""

    trains_gate = False

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        return at_depths(network, tokens, targets, None)


def at_depths(network: Network, tokens: Tokens, targets: Sequence[Any], depths: Tensor | None) -> Losses:
    """Train one exit of each input, and no gate."""
    readout = network.core(tokens, max_steps=depths)
    task = network.head.loss(network.head(readout), targets).mean()
    return Losses(task, task.new_zeros(()), readout)
