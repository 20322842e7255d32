"""Counts the arithmetic in matrix products and convolutions, at two FLOPs a multiply-add.

Only real tokens count, so time spent on padding or on gathering shows as lost efficiency. The core and the gate
are counted from the executed depths. Encoders and heads come from plugins, so torch counts those as they run.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from haltwise.data.samples import Batch, Sample
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Outcome
from haltwise.halting.network import Network
from haltwise.model.recurrence import Core


def linear_flops(module: nn.Module) -> int:
    """For one row, through each of a module's linear layers."""
    return sum(2 * layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear))


def core_flops(core: Core, depths: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]]) -> int:
    """Each step of a token passes through the block's layers, and scores and mixes every token of its input."""
    row, total = linear_flops(core.block), 0
    for its_depths, its_sizes in zip(depths, sizes, strict=True):
        token_steps = sum(depth * size for depth, size in zip(its_depths, its_sizes, strict=True))
        total += token_steps * (row + 4 * core.options.dim * sum(its_sizes))
    return total


@torch.no_grad()
def gate_flops(network: Network, outcomes: Sequence[Outcome]) -> int:
    """The gate is asked after every step from `min_steps` on, but for the cap's."""
    gate, options = network.gate, network.core.options
    with FlopCounterMode(display=False) as signals:
        network.head.signals(network.core.read_out.weight.new_zeros(1, options.dim))
    with FlopCounterMode(display=False) as doubts:
        network.head.doubts(network.core.read_out.weight.new_zeros(1, options.dim))
    per_token = doubts.get_total_flops()
    per_segment = sum(map(linear_flops, filter(None, (gate.from_segment, gate.from_doubts, gate.segment_out))))
    per_input = signals.get_total_flops() + linear_flops(gate) - per_segment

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
def encoder_and_head_flops(bundle: Bundle, samples: Iterable[Sample]) -> int:
    """Counted once for each shape of input, alone, so that no padding is counted."""
    network, total = bundle.network, 0
    by_shape: dict[torch.Size, int] = {}
    for sample in samples:
        if sample.values.shape not in by_shape:
            with FlopCounterMode(display=False) as encoder:
                tokens = network.encoder(Batch.of([sample]).to(bundle.device))
            readout = network.core.finish(network.core.start(tokens))
            with FlopCounterMode(display=False) as head:
                network.head(readout)
            by_shape[sample.values.shape] = encoder.get_total_flops() + head.get_total_flops()
        total += by_shape[sample.values.shape]
    return total
