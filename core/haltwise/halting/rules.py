"""The built-in stop rules: those that read the learned gate, and those that need no training."""

from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.errors import HaltwiseError
from haltwise.interfaces.network import Network, StopRule
from haltwise.model.stopping import Running, Scores


@final
class Cumulative(StopRule):
    """The chance of having halted by now, were each step's gate a coin. For `ponder` and `reinforce`."""

    needs_gate = _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Scores:
        going_on = F.logsigmoid(-network.gate_logits(running)) + (0 if running.memory is None else running.memory)
        return Scores(-going_on.expm1(), memory=going_on)


@final
class Summed(StopRule):
    """The sum of the gates so far, which also weight the steps' read-outs. For `act`."""

    needs_gate = _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Scores:
        gates = network.gate_logits(running).sigmoid()
        total = gates if running.memory is None else gates + running.memory
        return Scores(total.clamp(max=1), memory=total, shares=gates)


@final
class Confidence(StopRule):
    """The lead of the head's best option over its second, in the least sure of the choices that a segment bears on."""

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Tensor:
        beliefs = _beliefs(network, running)
        if beliefs.shape[2] == 2:
            leads = (beliefs[..., 0] - beliefs[..., 1]).abs().amin(dim=1)
        else:
            leads = beliefs.topk(2, dim=2).values.diff(dim=2)[..., 0].neg().amin(dim=1)
        if network.head.is_pooled:
            return leads.index_select(0, running.inputs)
        sizes = running.sizes  # ONNX has nothing like `segment_reduce`.
        owners = torch.zeros_like(leads, dtype=torch.long).scatter(0, sizes.cumsum(0) - sizes, 1).cumsum(0) - 1
        return torch.ones_like(sizes, dtype=leads.dtype).scatter_reduce(0, owners, leads, "amin")


@final
class Patience(StopRule):
    """1 - 2^-n, once the head's choices have stood for n further steps: 0.5 waits for one, and 0.75 for two."""

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Scores:
        choices = _beliefs(network, running).argmax(dim=2)
        # One number for all of a segment's choices, since it can remember only a row.
        marks = (choices * torch.arange(2, choices.shape[1] + 2, device=choices.device).sqrt()).sin().sum(dim=1)
        marks = marks[running.inputs] if network.head.is_pooled else running.average(marks[:, None])[:, 0]
        stood = torch.zeros_like(marks)
        if running.memory is not None:
            stood = (running.memory[:, 1] + 1) * ((marks - running.memory[:, 0]).abs() < 1e-6)
        return Scores(1 - 0.5**stood, memory=torch.stack([marks, stood], dim=1))


@final
class Change(StopRule):
    """1 less the distance that a segment's mean read-out moved in the last step, over its length."""

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Scores:
        before = torch.zeros_like(running.means) if running.memory is None else running.memory
        moved = (running.means - before).norm(dim=1) / running.means.norm(dim=1).clamp(min=1e-9)
        return Scores((1 - moved).clamp(min=0), memory=running.means)


def _beliefs(network: Network, running: Running) -> Tensor:
    head = network.head
    beliefs = head.beliefs(running.pooled if head.is_pooled else running.tokens)
    if beliefs is None:
        raise HaltwiseError(
            f"{type(head).__name__} has no `beliefs` for this stop rule to read. Use the rule 'change'."
        )
    return beliefs
