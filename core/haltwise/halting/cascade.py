"""A cascade (as in Viola and Jones 2001): the gate rejects background, and later steps learn from what is left."""

from collections.abc import Sequence
from typing import Any, final

from pydantic import Field

from haltwise.halting.rollouts import both_logits, draw_thresholds, exits_loss, split_cross_entropy, unroll
from haltwise.interfaces.network import Network
from haltwise.interfaces.objective import Losses, Objective
from haltwise.model.tokens import Tokens
from haltwise_runtime import options as base

_HIGHEST_THRESHOLD = 0.98


@final
class Cascade(Objective):
    """For sparse targets, such as boxes: trains the answer after every step, and a gate that tells where none lies."""

    default_weight = 0.2
    _learns_halted = True

    class Options(base.Options):
        warmup: float = Field(default=0.02, ge=0, le=1)
        """The share of training during which nothing halts."""
        full_share: float = Field(default=0.1, ge=0, le=1)
        """After that, the share of inputs that still run whole to the cap, so that fixed depths are trained too."""
        lowest_threshold: float = Field(default=0.7, ge=0, le=_HIGHEST_THRESHOLD)
        """The others each draw a threshold between this and 0.98."""
        exit_growth: float = Field(default=2.0, ge=0, le=8)
        """Each exit's loss is weighted by its step to this power."""

    options: Options

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        options, is_warm = self.options, progress >= self.options.warmup
        full_share = options.full_share if is_warm else 1
        thresholds = draw_thresholds(tokens, options.lowest_threshold, _HIGHEST_THRESHOLD, full_share)
        readouts = unroll(network, tokens, network.rule if is_warm else None, thresholds)
        last, task = readouts[-1], exits_loss(network, readouts, targets, options.exit_growth)

        is_empty = last.segment_sums(network.head.marked_tokens(last, targets)[..., None].float())[..., 0] == 0
        halves, earlier = task.new_zeros(2), range(network.core.options.min_steps, network.core.options.max_steps)
        scale = 1 / (~is_empty).sum().clamp(min=len(targets)) / max(len(earlier), 1)
        for step, readout in zip(earlier, readouts[earlier.start - 1 :], strict=False):
            own, of_inputs = both_logits(network, readout, step, teaches_core=True)
            halves = halves + split_cross_entropy(own, is_empty.float(), scale * (last.depths >= step))
            if network.gates != "segment":
                halves = halves + split_cross_entropy(of_inputs, is_empty.all(dim=1).float(), scale)
        return Losses(task + halves[0], halves[1], last)
