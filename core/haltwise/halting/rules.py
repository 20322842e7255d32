"""The stop rules that read the learned gate."""

from typing import TYPE_CHECKING, final

import torch.nn.functional as F
from torch import Tensor

from haltwise.extension.stop_rule import StopRule
from haltwise.model.stopping import Running, Scores

if TYPE_CHECKING:
    from haltwise.halting.network import Network


@final
class Gated(StopRule):
    """The learned gate's own probability."""

    needs_gate = _takes_mixed_steps = True

    def score(self, network: "Network", running: Running) -> Tensor:
        return network.gate_logits(running).sigmoid()


@final
class Cumulative(StopRule):
    """The chance of having halted by now, were each step's gate a coin. For `ponder` and `reinforce`."""

    needs_gate = _takes_mixed_steps = True

    def score(self, network: "Network", running: Running) -> Scores:
        going_on = F.logsigmoid(-network.gate_logits(running)) + (0 if running.memory is None else running.memory)
        return Scores(-going_on.expm1(), memory=going_on)


@final
class Summed(StopRule):
    """The sum of the gates so far, which also weight the steps' read-outs. For `act`."""

    needs_gate = _takes_mixed_steps = True

    def score(self, network: "Network", running: Running) -> Scores:
        gates = network.gate_logits(running).sigmoid()
        total = gates if running.memory is None else gates + running.memory
        return Scores(total.clamp(max=1), memory=total, shares=gates)
