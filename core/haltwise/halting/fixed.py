"""The baseline objective."""

from collections.abc import Sequence
from typing import Any, final

from haltwise.extension.objective import Losses, Objective
from haltwise.halting.network import Network
from haltwise.model.tokens import Tokens


@final
class Fixed(Objective):
    """No halting: every segment takes `core.max_steps` steps, and only the last is trained."""

    trains_gate = False

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        readout = network.core(tokens)
        task = network.head.loss(network.head(readout), targets).mean()
        return Losses(task, task.new_zeros(()), readout)
