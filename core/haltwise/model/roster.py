"""Which segments are still running.

This bookkeeping is NumPy on the host. It is dozens of tiny operations a step, and in torch they would cost more
than a late step's arithmetic on a CPU, and a kernel launch or a wait each on an accelerator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from haltwise.model.tokens import Tokens

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Added = Callable[[Indices], Tensor]
"""What is added to the states in these cells before a step."""


def to_device(array: NDArray[np.generic], tensor: Tensor) -> Tensor:
    """A host array as a tensor on another's device."""
    return torch.from_numpy(array) if tensor.is_cpu else torch.from_numpy(array).to(tensor.device)


@final
@dataclass(frozen=True)
class Roster:
    """The running segments, in order of input and id. Their tokens, in that order, are the rows of a step."""

    inputs: Indices
    segments: Indices
    sizes: Indices
    shares: NDArray[np.float32]  # Of its input's tokens.

    @classmethod
    def of(cls, tokens: Tokens) -> tuple["Roster", Indices, Indices]:
        """Also each row's cell in the flattened batch, and the size of every segment, as (batch, segment)."""
        batch, width = tokens.is_padding.shape
        cells = np.flatnonzero(~tokens.is_padding.numpy(force=True))
        ids = tokens.segment.numpy(force=True).ravel()[cells]
        count = int(ids.max(initial=0)) + 1
        slots = cells // width * count + ids
        sizes = np.bincount(slots, minlength=batch * count).reshape(batch, count)
        inputs, segments = sizes.nonzero()
        shares = (sizes[inputs, segments] / sizes.sum(axis=1)[inputs]).astype(np.float32)
        return (
            cls(inputs.copy(), segments.copy(), sizes[inputs, segments], shares),
            cells[slots.argsort(kind="stable")],
            sizes,
        )

    def keep(self, stays: Flags) -> "Roster":
        return Roster(self.inputs[stays], self.segments[stays], self.sizes[stays], self.shares[stays])

    def means(self, rows: Float[Tensor, "row dim"]) -> Float[Tensor, "running dim"]:
        count = rows.shape[0]
        if len(self.sizes) == count:
            return rows
        weights = (1 / self.sizes).astype(np.float32).repeat(self.sizes)
        return _weighted_sums(rows, np.arange(count), weights, self.sizes.cumsum() - self.sizes)

    def pool(self, means: Float[Tensor, "running dim"], chosen: Indices, batch: int) -> Float[Tensor, "batch dim"]:
        """What the `chosen` running segments add to the mean of each input."""
        return _weighted_sums(means, chosen, self.shares[chosen], self.inputs[chosen].searchsorted(np.arange(batch)))


def _weighted_sums(rows: Tensor, chosen: Indices, weights: NDArray[np.float32], starts: Indices) -> Tensor:
    """The sum of each run of the `chosen` rows. An embedding bag does this several times faster than `index_add`."""
    bags = torch.embedding_bag(
        rows, to_device(chosen, rows), to_device(starts, rows), per_sample_weights=to_device(weights, rows)
    )
    return bags[0]
