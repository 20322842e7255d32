"""Adaptive Computation Time (Graves 2016; the Universal Transformer's own)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

import torch
from jaxtyping import Float, Int
from pydantic import Field
from torch import Tensor

from haltwise.halting.rollouts import draw_thresholds, gate_logits, mean_over, token_shares, unroll
from haltwise.halting.rules import Summed
from haltwise.interfaces.network import Network
from haltwise.interfaces.objective import Losses, Objective
from haltwise.model.stopping import Running, Scores
from haltwise.model.tokens import Tokens
from haltwise_runtime import options as base


@final
class Act(Objective):
    """A segment halts when its gates sum to 0.99, and its read-outs are mixed by those gates, at inference too."""

    default_stop_rule = "summed"
    default_weight = 0.02
    usual_threshold = 0.99

    class Options(base.Options):
        warmup: float = Field(default=0.3, ge=0, le=1)
        """The share of training over which the cost of steps rises from nothing."""
        full_share: float = Field(default=0.25, ge=0, lt=1)
        """The share of inputs that run to the cap unmixed, so that full depth is trained too."""

    options: Options

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        def unmixed(running: Running) -> Scores:  # The mixing is done below, where it has a gradient.
            return replace(Summed(None).score(network, running), shares=None)

        thresholds = draw_thresholds(tokens, self.usual_threshold, self.usual_threshold, self.options.full_share)
        readouts, halts = unroll(network, tokens, unmixed, thresholds), thresholds < 1
        final = readouts[-1]
        weights, remainder = step_weights(gate_logits(network, readouts).sigmoid() * halts[:, None], final.depths)
        by_token = weights.gather(2, final.segment.expand(len(readouts), -1, -1))[..., None]
        values = torch.stack([each.values for each in readouts])
        if final._pinned_depths is not None:  # Such a token outlives its segment, and the remainder goes to its end.
            is_over = torch.stack([(each.depths == final.depths).gather(1, final.segment) for each in readouts])
            values = torch.where(is_over[..., None], final.values, values)
        mixed = replace(final, values=(by_token * values).sum(dim=0))
        cost = mean_over(((final.depths + remainder) * token_shares(final)).sum(dim=1), halts)
        rise = min(1.0, progress / self.options.warmup) if self.options.warmup else 1.0
        return Losses(network.head.loss(network.head(mixed), targets).mean(), rise * cost, mixed)


def step_weights(
    gates: Float[Tensor, "step batch segment"], depths: Int[Tensor, "batch segment"]
) -> tuple[Float[Tensor, "step batch segment"], Float[Tensor, "batch segment"]]:
    """Each step before the last weighs its gate, and the last weighs the remainder, which is also returned."""
    steps = torch.arange(1, len(gates) + 1, device=gates.device)[:, None, None]
    earlier = gates * (steps < depths)
    remainder = 1 - earlier.sum(dim=0)
    return earlier + remainder * (steps == depths), remainder
