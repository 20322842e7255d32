"""Counts the arithmetic in matrix products and convolutions, at two FLOPs a multiply-add.

Only real tokens count, so time spent on padding or on gathering shows as lost efficiency. Every part may come from a
plugin, so torch counts each on a small case, and that is multiplied by what was executed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.network import Network, StopRule
from haltwise.interfaces.policy import Outcome
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.core import Core
from haltwise.model.stopping import Running
from haltwise.model.tokens import Tokens

_COUNTED_SHAPES = 12


@torch.no_grad()
def _count(work: Callable[[], object]) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # Fused attention is not counted.
        work()
    return int(counter.get_total_flops())


def core_flops(core: Core, depths: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]], axes: int = 1) -> int:
    """A token's step has a cost of its own, and one for each token of its input that it attends to.

    At a change of block, halted tokens that are still seen also renew their keys. Written tokens are counted
    as in one pass, in which each is scored against all of its input.
    """
    if fillers := core.options.fillers:
        (plain := copy(core)).options = replace(core.options, fillers=0)
        return core_flops(plain, [[*each, max(each)] for each in depths], [[*each, fillers] for each in sizes], axes)

    def step_flops(length: int) -> int:
        line = Tokens.from_sequences(core.zeros(1, length, core.options.dim))
        tokens = Tokens(line.values, line.is_padding, line.segment, line.positions.expand(-1, -1, axes))
        return _count(partial(core.step, core.start(tokens))) // length

    per_key = step_flops(2) - step_flops(1)
    own, total, options = step_flops(1) - per_key, 0, core.options
    changes = list(filter(options.changes_block, range(options.max_steps + 1)))
    renewal = _count(partial(core.block.project, core.zeros(1, options.dim), None)) if changes else 0
    input_exit, token_exit = _exit_flops(core)
    for its_depths, its_sizes in zip(depths, sizes, strict=True):
        total += input_exit * (max(its_depths) < options.max_steps)
        total += token_exit * sum(
            n for depth, n in zip(its_depths, its_sizes, strict=True) if depth < options.max_steps
        )
        for step in range(1, max(its_depths) + 1):
            running = sum(size for depth, size in zip(its_depths, its_sizes, strict=True) if depth >= step)
            seen = sum(its_sizes) if options.store == "keep" else running
            total += running * (own + per_key * seen) + renewal * (seen - running) * (step in changes)
    return total


def written_head_flops(network: Network, outcomes: Sequence[Outcome]) -> int:
    count, zeros = sum(len(outcome.written) for outcome in outcomes), network.core.zeros
    return count and count * _count(partial(network.head.beliefs, zeros(1, network.core.options.dim)))


def _exit_flops(core: Core) -> tuple[int, int]:
    """What an early exit costs for each input, and for each token."""
    is_pooled = core.options.exits == "pooled"
    flops = _count(partial(core.exits.at(1), core.zeros(1, core.options.pooled_dim if is_pooled else core.options.dim)))
    return (flops, 0) if is_pooled else (0, flops)


def rule_flops(network: Network, rule: StopRule, outcomes: Sequence[Outcome]) -> int:
    """The stop rule is asked after every step from `min_steps` on, but for the cap's."""
    options, zeros = network.core.options, network.core.zeros

    def asking(segments: int, tokens: int) -> int:
        ids = torch.arange(segments, device=zeros().device)
        means, pooled, rows = zeros(segments, options.dim), zeros(1, options.pooled_dim), zeros(tokens, options.dim)
        sizes = torch.ones_like(ids) + (ids == 0) * (tokens - segments)
        running = Running(ids * 0, ids, means, pooled, 1, rows, lambda values: values[:segments], sizes)
        return _count(partial(rule.score, network, running))

    per_token, per_segment = asking(1, 2) - asking(1, 1), asking(2, 2) - asking(1, 2)
    per_input = asking(1, 1) - per_token - per_segment
    per_input, per_token = (sum(pair) for pair in zip((per_input, per_token), _exit_flops(network.core), strict=True))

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
def encoder_and_head_flops(loaded: LoadedModel, samples: Iterable[Sample]) -> tuple[int, int]:
    """Counted on inputs alone, so that no padding is counted. Also the tokens' axes.

    Where inputs have many shapes, some are counted, and the others interpolated by their size.
    """
    counts: Counter[int] = Counter()
    by_size: dict[int, Sample] = {}
    for sample in samples:
        counts[size := sum(each.values.numel() for each in (sample, *sample.parts))] += 1
        if len(by_size) < _COUNTED_SHAPES or not min(by_size) <= size <= max(by_size):
            by_size.setdefault(size, sample)
    network, sizes, flops, axes = loaded.network, sorted(by_size), [], 1
    for size in sizes:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as encoder:
            tokens = network.encoder(Batch.of([by_size[size]]).to(loaded.device))
        head, axes = 0, tokens.positions.shape[2]
        if loaded.task._is_one_pass:  # Or its head's cost depends on how much is written.
            head = _count(partial(network.head, network.core.finish(network.core.start(tokens))))
        flops.append(encoder.get_total_flops() + head)
    return round(np.interp(list(counts), sizes, flops) @ list(counts.values())), axes
