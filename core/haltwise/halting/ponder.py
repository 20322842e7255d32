"""PonderNet (Banino et al. 2021): the loss expected under a distribution over halting steps."""

import math
from collections.abc import Sequence
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from haltwise.halting.rollouts import draw_thresholds, gate_logits, mean_over, segment_losses, token_shares, unroll
from haltwise.interfaces.network import Network
from haltwise.interfaces.objective import Losses, Objective
from haltwise.model.tokens import Tokens
from haltwise_runtime import options as base


@final
class Ponder(Objective):
    """Unrolls to the cap, weights each step's loss by the chance of halting there, and keeps that near a prior."""

    default_stop_rule = "cumulative"
    default_weight = 0.05
    usual_threshold = 0.5

    class Options(base.Options):
        prior: float = Field(default=0.6, ge=0, lt=1)
        """The geometric prior's chance of halting at each step; 0 makes it uniform."""
        warmup: float = Field(default=0.3, ge=0, le=1)
        """The share of training during which nothing halts, and the prior moves from uniform to that."""
        full_share: float = Field(default=0.6, gt=0, le=1)
        """After that, the share of inputs that are still unrolled. The others really halt, and train their exit."""
        entropy: float = Field(default=0.03, ge=0)
        """A bonus for spread, whatever the weight. Without it the gate can saturate, and other exits go untrained."""

    options: Options

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        options, head, first = self.options, network.head, network.core.options.min_steps - 1
        is_warm = progress >= options.warmup
        thresholds = draw_thresholds(tokens, 0.4, 0.95, options.full_share if is_warm else 1)
        readouts, is_unrolled = unroll(network, tokens, network.rule if is_warm else None, thresholds), thresholds >= 1
        logs, shares = halting_logs(gate_logits(network, readouts)[first:]), token_shares(readouts[-1])
        losses, chances = torch.stack([head.loss(head(each), targets) for each in readouts[first:]]), logs.exp()

        expected = ((chances.detach() * shares).sum(dim=2) * losses).sum(dim=0)
        # Adds nothing to the value. Through it, each segment's gate is moved by that segment's part in the losses.
        borne = segment_losses(head, readouts[first:], targets)
        expected = expected + ((chances - chances.detach()) * shares * borne).sum(dim=(0, 2))
        slope = math.log(1 - options.prior) * (1 if is_warm else progress / options.warmup)
        prior = (slope * torch.arange(len(logs), device=logs.device)).log_softmax(dim=0)[:, None, None]
        divergence = (chances * (logs - prior) * shares).sum(dim=(0, 2))
        expected = expected + options.entropy * (chances * logs * shares).sum(dim=(0, 2))
        task = torch.where(is_unrolled, expected, losses[-1]).mean()
        return Losses(task, mean_over(divergence, is_unrolled), readouts[-1])


def halting_logs(logits: Float[Tensor, "step *rest"]) -> Float[Tensor, "step *rest"]:
    """The log-probability of halting at each step. The last takes all that is left."""
    going_on, nothing = F.logsigmoid(-logits[:-1]).cumsum(dim=0), torch.zeros_like(logits[:1])
    return torch.cat([nothing, going_on]) + torch.cat([F.logsigmoid(logits[:-1]), nothing])
