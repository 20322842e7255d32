"""The supervised gate (as in CALM and TRM): train every exit, and teach the gate when an exit is adequate."""

from collections.abc import Sequence
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pydantic import Field
from torch import Tensor

from haltwise.extension import options as base
from haltwise.extension.objective import Losses, Objective
from haltwise.halting.network import Network
from haltwise.model.tokens import Readout, Tokens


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

    options: Options

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        core, head = network.core, network.head
        thresholds = self._thresholds(len(targets), progress).to(tokens.values.device)
        rule = network.rule if progress >= self.options.warmup else None
        state = core.start(tokens, threshold=thresholds)
        readouts = []
        while not state.is_done:
            state = core.step(state, rule)
            readouts.append(core.finish(state))

        # An input that has halted repeats its answer, so its exit takes the weight of the steps that it skipped.
        exits = [head.loss(head(readout), targets).mean() for readout in readouts]
        exits += exits[-1:] * (core.options.max_steps - len(exits))
        too_early, too_late = _gate_losses(network, readouts, ran_to_cap=thresholds >= 1)
        steps = range(core.options.min_steps, core.options.max_steps + 1)
        weights = thresholds.new_tensor(steps) ** self.options.exit_growth
        task = (torch.stack([exits[step - 1] for step in steps]) * weights).sum() / weights.sum()
        return Losses(task + too_early, too_late, readouts[-1])

    def _thresholds(self, count: int, progress: float) -> Float[Tensor, " batch"]:
        share = self.options.full_share if progress >= self.options.warmup else 1.0
        drawn = torch.empty(count).uniform_(self.options.lowest_threshold, 1)
        return drawn.masked_fill(torch.rand(count) < share, 1)


def _gate_losses(
    network: Network, readouts: Sequence[Readout], ran_to_cap: Bool[Tensor, " batch"]
) -> Float[Tensor, " 2"]:
    """The gate's cross-entropy against the head's adequacy, as its two halves. Only the gate gets a gradient."""
    final = readouts[-1]
    inputs, segments = (final.sizes * ran_to_cap[:, None]).nonzero(as_tuple=True)
    input_weights = ran_to_cap / ran_to_cap.sum().clamp(min=1)
    sizes = final.sizes[inputs, segments]
    segment_weights = input_weights[inputs] * sizes / final.sizes.sum(dim=1)[inputs]
    halves = []
    for step in range(network.core.options.min_steps, len(readouts)):
        early = readouts[step - 1]
        with torch.no_grad():
            adequacy = network.head.adequacy(early, final)
            means, pooled = early.segment_means()[inputs, segments], early.pooled()
            signals = network.head.signals(pooled)
            doubts = early.segment_sums(network.head.doubts(early.values))[inputs, segments] / sizes[:, None]
        segment_logits, input_logits = network.gate(means, inputs, pooled, step, signals, doubts)
        halves.append(
            split_cross_entropy(segment_logits.float(), adequacy.segments[inputs, segments], segment_weights)
            + split_cross_entropy(input_logits.float(), adequacy.inputs, input_weights)
        )
    return torch.stack(halves).mean(dim=0) if halves else input_weights.new_zeros(2)


def split_cross_entropy(logits: Tensor, adequate: Tensor, weights: Tensor) -> Float[Tensor, " 2"]:
    """The price of stopping too early, and of going on when the answer was adequate.

    The first joins the task loss and the second is the termination loss. At a weight of 1 they sum to binary
    cross-entropy, and the gate is a probability; a weight w multiplies the gate's odds of halting by w.
    """
    too_early = -(1 - adequate) * F.logsigmoid(-logits)
    too_late = -adequate * F.logsigmoid(logits)
    return torch.stack([(weights * too_early).sum(), (weights * too_late).sum()])
