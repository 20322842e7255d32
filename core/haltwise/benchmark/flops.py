"""Counts the arithmetic in matrix products and convolutions, at two FLOPs a multiply-add.

Only real tokens count, so time spent on padding or on gathering shows as lost efficiency. Every part may come from a
plugin, so torch counts each on a small case, and that is multiplied by what was executed.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from haltwise.data.samples import Batch, Sample
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Outcome
from haltwise.extension.stop_rule import StopRule
from haltwise.halting.network import Network
from haltwise.model.recurrence import Core
from haltwise.model.stopping import Running
from haltwise.model.tokens import Tokens


@torch.no_grad()
def _count(work: Callable[[], object]) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # Fused attention is not counted.
        work()
    return int(counter.get_total_flops())


def core_flops(core: Core, depths: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]], axes: int = 1) -> int:
    """A token's step has a cost of its own, and one for each token of its input that it attends to.

    At a change of block, the halted tokens of a running input also renew what they offer.
    """

    def step_flops(length: int) -> int:
        line = Tokens.from_sequences(core.read_out.weight.new_zeros(1, length, core.options.dim))
        tokens = Tokens(line.values, line.is_padding, line.segment, line.positions.expand(-1, -1, axes))
        return _count(partial(core.step, core.start(tokens))) // length

    per_key = step_flops(2) - step_flops(1)
    own, total, options = step_flops(1) - per_key, 0, core.options
    changes = [step for step in range(2, options.max_steps + 1) if options.block_at(step) != options.block_at(step - 1)]
    renewal = _count(partial(core.block.project, core.read_out.weight[None], None)) if changes else 0
    for its_depths, its_sizes in zip(depths, sizes, strict=True):
        token_steps = sum(depth * size for depth, size in zip(its_depths, its_sizes, strict=True))
        total += token_steps * (own + per_key * sum(its_sizes))
        for step in (step for step in changes if step <= max(its_depths)):
            total += renewal * sum(size for depth, size in zip(its_depths, its_sizes, strict=True) if depth < step)
    return total


def rule_flops(network: Network, rule: StopRule, outcomes: Sequence[Outcome]) -> int:
    """The stop rule is asked after every step from `min_steps` on, but for the cap's."""
    options, zeros = network.core.options, network.core.read_out.weight.new_zeros

    def asking(segments: int, tokens: int) -> int:
        ids = torch.arange(segments, device=zeros(()).device)
        means, pooled, rows = (zeros(count, options.dim) for count in (segments, 1, tokens))
        sizes = torch.ones_like(ids) + (ids == 0) * (tokens - segments)
        running = Running(ids * 0, ids, means, pooled, 1, rows, lambda values: values[:segments], sizes)
        return _count(partial(rule.score, network, running))

    per_token, per_segment = asking(1, 2) - asking(1, 1), asking(2, 2) - asking(1, 2)
    per_input = asking(1, 1) - per_token - per_segment

    def times_asked(depth: int) -> int:
        return max(0, min(depth, options.max_steps - 1) - options.min_steps + 1)

    return sum(
        per_input * times_asked(max(each.depths))
        + sum(
            times_asked(depth) * (per_segment + size * per_token)
            for depth, size in zip(each.depths, each.sizes, strict=True)
        )
        for each in outcomes
    )


@torch.no_grad()
def encoder_and_head_flops(bundle: Bundle, samples: Iterable[Sample]) -> tuple[int, int]:
    """Counted once for each shape of input, alone, so that no padding is counted. Also the tokens' axes."""
    network, total, axes = bundle.network, 0, 1
    by_shape: dict[torch.Size, int] = {}
    for sample in samples:
        if sample.values.shape not in by_shape:
            with FlopCounterMode(display=False) as encoder:
                tokens = network.encoder(Batch.of([sample]).to(bundle.device))
            readout, axes = network.core.finish(network.core.start(tokens)), tokens.positions.shape[2]
            by_shape[sample.values.shape] = encoder.get_total_flops() + _count(partial(network.head, readout))
        total += by_shape[sample.values.shape]
    return total, axes
