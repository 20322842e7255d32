"""The built-in stop rules: those that read the learned gate, and those that need no training."""

from typing import final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from haltwise.interfaces.head import leads_of, probabilities_of
from haltwise.interfaces.network import Network, StopRule
from haltwise.model.stopping import Running, Scores
from haltwise_runtime import options as base

_PRIME = 16_777_213  # The largest below 2^24, so float32 holds every remainder exactly.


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
        probabilities = _probabilities(network, running)
        if probabilities.shape[2] == 2:
            leads = (probabilities[..., 0] - probabilities[..., 1]).abs().amin(dim=1)
        else:
            leads = probabilities.topk(2, dim=2).values.diff(dim=2)[..., 0].neg().amin(dim=1)
        return _least(network, running, leads)

    def _scores(self, network: Network, running: Running) -> Scores:
        probabilities = _probabilities(network, running)
        best, options = probabilities.topk(2, dim=2)
        doubt = probabilities.scatter(2, options[..., :1], best[..., 1:]).sum(dim=2)  # 1 less the lead, unrounded.
        logits = ((best[..., 0] - best[..., 1]) / doubt).log().amin(dim=1)
        return Scores(_least(network, running, logits), _are_logits=True)


@final
class Margin(StopRule):
    """The chance of the head's best option against its second alone, in the least sure choice that it bears on."""

    _takes_mixed_steps = True

    class Options(base.Options):
        easing: float = Field(default=0.0, ge=0, allow_inf_nan=False)
        """The lead that is needed falls by so many nats on the way to the cap: an early key is stale for longest."""

    options: Options

    def score(self, network: Network, running: Running) -> Tensor:
        return self._scores(network, running).values.sigmoid()

    def _scores(self, network: Network, running: Running) -> Scores:
        leads = leads_of(network.head, running.pooled if network.head.is_pooled else running.tokens)
        if not network.head.is_pooled and (is_read := running._is_read) is not None:
            leads = leads.masked_fill(~is_read, torch.inf)
        logits = _least(network, running, leads)
        if self.options.easing:
            step = running.step if running._steps is None else running._steps[:, 0].index_select(0, running.inputs)
            logits = logits + self.options.easing * (step / network.core.options.max_steps - 0.5)
        return Scores(logits, _are_logits=True)


@final
class Patience(StopRule):
    """1 - 2^-n, once the head's choices have stood for n further steps: 0.5 waits for one, and 0.75 for two."""

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Scores:
        choices = _probabilities(network, running).argmax(dim=2)
        if network.head.is_pooled:
            digests = _hashed(choices, torch.zeros_like(choices[:, 0])).index_select(0, running.inputs)
        else:  # One number for all of a segment's choices, since it can remember only a row.
            owners, ends = running._owners, running.sizes.cumsum(0)
            places = torch.ones_like(owners).cumsum(0) - (ends - running.sizes).index_select(0, owners)
            digests = torch.zeros_like(ends).scatter_add(0, owners, _hashed(choices, places))
        marks = (digests % _PRIME + 1).float()
        stood = torch.zeros_like(marks)
        if running.memory is not None:
            stood = (running.memory[:, 1] + 1) * (marks == running.memory[:, 0])
        return Scores(1 - 0.5**stood, memory=torch.stack([marks, stood], dim=1))


@final
class Change(StopRule):
    """1 less the distance that a segment's mean read-out moved in the last step, over its length."""

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Scores:
        before = torch.zeros_like(running.means) if running.memory is None else running.memory
        moved = (running.means - before).norm(dim=1) / running.means.norm(dim=1).clamp(min=1e-9)
        return Scores((1 - moved).clamp(min=0), memory=running.means)


def _least(network: Network, running: Running, values: Tensor) -> Tensor:
    """For each segment, from a value for each input or for each token, as the head reads."""
    if network.head.is_pooled:
        return values.index_select(0, running.inputs)
    highest = torch.full_like(running.sizes, torch.inf, dtype=values.dtype)
    return highest.scatter_reduce(0, running._owners, values, "amin")


def _hashed(choices: Tensor, places: Tensor) -> Tensor:
    """A number for each row, which depends on every choice, on its column and on the row's place in its segment."""
    mixed = torch.zeros_like(choices)
    for part in (places[:, None], torch.ones_like(choices).cumsum(1), choices, 1):
        mixed = (mixed + part + 1) * 2_654_435 % _PRIME
        mixed = mixed * mixed % _PRIME
    return mixed.sum(dim=1)


def _probabilities(network: Network, running: Running) -> Tensor:
    return probabilities_of(network.head, running.pooled if network.head.is_pooled else running.tokens)


@final
class Idle(StopRule):
    """The modality's word alone, as with Whisper's padding: idle segments halt before the first step, and no others.

    It goes with `core.merged`.
    """

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Tensor:
        return torch.zeros_like(running.sizes, dtype=torch.float32)
