"""What is summed over the read-outs of earlier steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise.model.indexing import stacked, take, to_device
from haltwise.model.layout import ActiveSegments, Layout, weighted_sums
from haltwise_runtime.indexing import Flags, Indices


class Accumulator(NamedTuple):
    settled: Tensor | None = None  # By input: what its halted tokens add to its pooled read-out.
    mixed: Tensor | None = None  # By token: its earlier read-outs, weighted as in ACT, and then their total weight.

    def pooled(
        self, active: ActiveSegments, reads: Float[Tensor, "row dim"], rows: Indices, hosts: Indices | None
    ) -> Tensor:
        """Each input's pooled read-out, from its halted tokens and these `rows` of the running ones."""
        layout, tokens = active.layout, active.tokens[rows]
        starts = layout.inputs[tokens].searchsorted(np.arange(layout.batch))
        weights = layout.pool_weights
        if hosts is not None:
            weights = [np.bincount(hosts, each, len(hosts)).astype(np.float32) for each in weights]
        parts = [weighted_sums(reads, rows, starts, each[tokens]) for each in weights]
        pooled = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return pooled if self.settled is None else pooled.add_(self.settled)

    def with_halted(
        self, active: ActiveSegments, reads: Float[Tensor, "row dim"], rows: Indices, hosts: Indices | None
    ) -> "Accumulator":
        return self if active.layout.tokens.written else self._replace(settled=self.pooled(active, reads, rows, hosts))

    def with_shares(
        self, active: ActiveSegments, reads: Float[Tensor, "row dim"], shares: Float[Tensor, " running"]
    ) -> "Accumulator":
        """Each running segment's read-outs go into its final ones with its share."""
        own = F.pad(active.own_rows(reads), (0, 1), value=1)
        own = own * take(shares, np.arange(len(active.sizes)).repeat(active.sizes))[:, None]
        tokens = active.tokens if active.members is None else active.tokens[active.members]
        mixed = own.new_zeros(len(active.layout.cells), own.shape[1]) if self.mixed is None else self.mixed
        return Accumulator(self.settled, mixed.index_add(0, to_device(tokens, own), own))

    def final(self, last: Float[Tensor, "token dim"]) -> Float[Tensor, "token dim"]:
        """The last read-out takes the share that is left."""
        return last if self.mixed is None else self.mixed[:, :-1] + (1 - self.mixed[:, -1:]) * last

    def select(self, inputs: Flags, tokens: Flags) -> "Accumulator":
        pairs = zip(self, (inputs, tokens), strict=True)
        return Accumulator(*(None if each is None else take(each, chosen.nonzero()[0]) for each, chosen in pairs))

    @staticmethod
    def concat(parts: Sequence["Accumulator"], layouts: Sequence[Layout]) -> "Accumulator":
        return Accumulator(
            stacked([each.settled for each in parts], [each.batch for each in layouts]),
            stacked([each.mixed for each in parts], [len(each.cells) for each in layouts]),
        )
