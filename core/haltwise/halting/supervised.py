"""The supervised gate (as in CALM and TRM): train every exit, and teach the gate when an exit is adequate."""

from collections.abc import Sequence
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pydantic import Field
from torch import Tensor

from haltwise.halting.rollouts import (
    both_logits,
    draw_thresholds,
    exits_loss,
    mean_over,
    segment_losses,
    split_cross_entropy,
    token_shares,
    unroll,
)
from haltwise.interfaces.head import Adequacy, Head
from haltwise.interfaces.network import Network
from haltwise.interfaces.objective import Losses, Objective
from haltwise.model.tokens import Readout, Tokens
from haltwise_runtime import options as base


@final
class Supervised(Objective):
    """Trains the answer after every step, and a gate that predicts whether it agrees with the last."""

    class Options(base.Options):
        warmup: float = Field(default=0.2, ge=0, le=1)
        """The share of training during which nothing halts."""
        full_share: float = Field(default=0.5, gt=0, le=1)
        """After that, the share of inputs that still run to the cap, to label the gate. The others really halt."""
        lowest_threshold: float = Field(default=0.6, ge=0, le=1)
        """Those others each draw a threshold between this and 1."""
        exit_growth: float = Field(default=0.0, ge=0, le=8)
        """Each exit's loss is weighted by its step to this power. Higher trades early quality for final quality."""
        distillation: float = Field(default=0.0, ge=0)
        """The weight of a loss that draws each earlier step's beliefs toward the last step's."""
        look_ahead: float | None = Field(default=None, ge=0)
        """A step's price in nats. If set, the gate learns whether no later step pays for itself, not agreement."""

    options: Options

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        options, core, head = self.options, network.core.options, network.head
        is_warm = progress >= options.warmup
        thresholds = draw_thresholds(tokens, options.lowest_threshold, 1, options.full_share if is_warm else 1)
        readouts, ran_to_cap = unroll(network, tokens, network.rule if is_warm else None, thresholds), thresholds >= 1

        task = exits_loss(network, readouts, targets, options.exit_growth)

        halves, earlier = task.new_zeros(2), range(core.min_steps, len(readouts))
        labels, shares = self._labels(head, readouts, targets), token_shares(readouts[-1])
        input_weights = ran_to_cap / ran_to_cap.sum().clamp(min=1) / max(len(earlier), 1)
        for step in earlier:
            own, of_inputs = both_logits(network, readouts[step - 1], step)
            adequate = labels[step - 1].segments.masked_fill(shares == 0, 0)
            halves = halves + split_cross_entropy(own, adequate, input_weights[:, None] * shares)
            halves = halves + split_cross_entropy(of_inputs, labels[step - 1].inputs, input_weights)
            if options.distillation and is_warm:
                gap = divergence(head, readouts[step - 1], readouts[-1])
                task = task + options.distillation * mean_over(gap, ran_to_cap) / len(earlier)
        return Losses(task + halves[0], halves[1], readouts[-1])

    def _labels(self, head: Head, readouts: Sequence[Readout], targets: Sequence[Any]) -> list[Adequacy]:
        """For every step but the last."""
        if self.options.look_ahead is None:
            with torch.no_grad():
                return [head.adequacy(early, readouts[-1]) for early in readouts[:-1]]
        borne = segment_losses(head, readouts, targets)
        whole = (borne * token_shares(readouts[-1])).sum(dim=2)
        pairs = zip(*(is_best_stop(each, self.options.look_ahead).float() for each in (borne, whole)), strict=True)
        return [Adequacy(*pair) for pair in pairs][:-1]


def is_best_stop(losses: Float[Tensor, "step *rest"], price: float) -> Bool[Tensor, "step *rest"]:
    """Whether no later step has a lower loss, once the steps to it are paid for."""
    costs = losses + price * torch.arange(len(losses), device=losses.device).view(-1, *[1] * (losses.dim() - 1))
    return costs <= costs.flip(0).cummin(dim=0).values.flip(0)


def divergence(head: Head, early: Readout, final: Readout) -> Float[Tensor, " batch"]:
    """KL from the last step's probabilities, which stay as they are: an input's, or the mean over its tokens.

    For a head that has no beliefs, it is the mean squared distance of the read-outs.
    """
    ours, theirs = (each.pooled() if head.is_pooled else each.values for each in (early, final))
    now, last = head.beliefs(ours), head.beliefs(theirs)
    if now is None or last is None:
        nats = (ours - theirs.detach()).square().mean(dim=-1)
    else:
        nats = F.kl_div(now.clamp(min=1e-9).log(), last.detach(), reduction="none").sum(dim=(-1, -2))
    return nats if head.is_pooled else (nats * ~final.is_padding).sum(dim=1) / final.sizes.sum(dim=1)
