"""Halting as a policy, trained by REINFORCE (Williams 1992) with a leave-one-out baseline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from haltwise.halting.rollouts import at_depths, draw_thresholds, gate_logits, mean_over, token_shares, unroll
from haltwise.interfaces.network import Network
from haltwise.interfaces.objective import Losses, Objective
from haltwise.model.stopping import Running
from haltwise.model.tokens import Tokens
from haltwise_runtime import options as base


@final
class Reinforce(Objective):
    """Draws every halt from the gate, twice for each input, and moves toward the draw that cost less."""

    default_stop_rule = "cumulative"
    default_weight = 0.03
    usual_threshold = 0.5

    class Options(base.Options):
        warmup: float = Field(default=0.3, ge=0, le=1)
        """The share of training during which the exits are trained at random depths, and the gate is not."""
        full_share: float = Field(default=0.15, ge=0, lt=1)
        """After that, the share of inputs that run to the cap, so that full depth is trained too."""
        entropy: float = Field(default=0.01, ge=0)
        """The bonus for an undecided gate, which keeps it exploring."""

    options: Options

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        core, head = network.core.options, network.head
        if progress < self.options.warmup:
            depths = torch.randint(core.min_steps, core.max_steps + 1, (2, len(targets))).amax(dim=0)
            return at_depths(network, tokens, targets, depths)

        def draw(running: Running) -> Tensor:
            chances = network.gate_logits(running).sigmoid()
            if network.gates == "input":
                return torch.rand(len(running.pooled), device=chances.device)[running.inputs] < chances
            return torch.rand_like(chances) < chances

        thresholds = draw_thresholds(tokens, 0.5, 0.5, self.options.full_share).repeat(2)
        twice: Any = {name: torch.cat([each] * 2) for name, each in vars(tokens).items() if isinstance(each, Tensor)}
        readouts, is_drawn = unroll(network, replace(tokens, **twice), draw, thresholds), thresholds < 1
        final, logits = readouts[-1], gate_logits(network, readouts)
        shares, steps = token_shares(final), torch.arange(1, len(readouts) + 1, device=logits.device)[:, None, None]
        was_asked = (steps <= final.depths) & (steps < core.max_steps)
        logs = (F.logsigmoid(torch.where(steps == final.depths, logits, -logits)) * was_asked).sum(dim=0)
        entropy = F.binary_cross_entropy_with_logits(logits, logits.sigmoid(), reduction="none") * was_asked
        logs = logs - logs.detach()  # They add gradient, and no value.

        def against_other_draw(costs: Tensor) -> Tensor:
            return (costs - costs.roll(len(targets), dims=0)).detach()

        losses = head.loss(head(final), [*targets, *targets])
        drawn_once = (logs * shares).sum(dim=1) if network.gates == "input" else logs.sum(dim=1)
        policy = drawn_once * against_other_draw(losses) - self.options.entropy * (entropy * shares).sum(dim=(0, 2))
        cost = ((final.depths + logs * against_other_draw(final.depths)) * shares).sum(dim=1)
        return Losses(losses.mean() + mean_over(policy, is_drawn), mean_over(cost, is_drawn), final)
