"""The built-in stop rules."""

from typing import TYPE_CHECKING, final

from torch import Tensor

from haltwise.extension.stop_rule import StopRule
from haltwise.model.stopping import Running, Scores

if TYPE_CHECKING:
    from haltwise.halting.network import Network


@final
class Gated(StopRule):
    """The learned gate's own probability."""

    needs_gate = True

    def score(self, network: "Network", running: Running) -> Tensor | Scores:
        head = network.head
        return network.gate.rule(head.signals, head.doubts if head.doubt_count else None, gates=network.gates)(running)
