"""The stages in torch."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from haltwise.engine.backend import Backend, Encoded
from haltwise.engine.stages import Head, stages_of
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.roster import to_device


@final
class Eager(Backend):
    def __init__(self, network: Network, *, is_gated: bool) -> None:
        self._network, (self.stages, self.routes) = network, stages_of(network, is_gated=is_gated)
        self._inputs = {name: list(inspect.signature(each[0].forward).parameters) for name, each in self.stages.items()}
        with torch.no_grad():
            self.nothing_kept = network.core.block.project(network.core.zeros(1, network.core.options.dim), None)[1][:0]

    def encode(self, samples: Sequence[Sample]) -> Encoded:
        tokens = self._network.encoder(Batch.of(samples).to(self.nothing_kept.device))
        for head in self.stages["head"]:
            assert isinstance(head, Head)
            head.stride = tokens.stride
        is_real = ~tokens.is_padding.numpy(force=True)
        states = tokens.values.flatten(0, 1).index_select(0, self.own(np.flatnonzero(is_real))).float()
        segment, positions = (each.numpy(force=True)[is_real] for each in (tokens.segment.long(), tokens.positions))
        return Encoded(states, segment, positions, is_real.sum(axis=1))

    def run(self, stage: str, variant: int, feed: object) -> Mapping[str, Tensor]:
        given = (self.own(getattr(feed, name)) for name in self._inputs[stage])
        found: Mapping[str, Tensor] = self.stages[stage][variant].forward(*given)
        return found

    def answer(self, variant: int, feed: object) -> Any:
        return self.run("head", variant, feed)

    def own(self, values: Any) -> Any:
        return to_device(values, self.nothing_kept) if isinstance(values, np.ndarray) else values
