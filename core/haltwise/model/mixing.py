"""A read-out that is a weighted sum over the steps, as in ACT."""

from dataclasses import dataclass
from typing import final

import torch
from jaxtyping import Float
from torch import Tensor


@final
@dataclass(frozen=True)
class Mixture:
    """What earlier steps have put into each token's read-out, and the sum of their shares."""

    values: Float[Tensor, "cell dim"]
    shares: Float[Tensor, " cell"]

    @classmethod
    def empty(cls, like: Float[Tensor, "batch token dim"]) -> "Mixture":
        cells = like.shape[0] * like.shape[1]
        return cls(torch.zeros(cells, like.shape[2], device=like.device), torch.zeros(cells, device=like.device))

    def added(self, cells: Tensor, values: Float[Tensor, "row dim"], shares: Float[Tensor, " row"]) -> "Mixture":
        return Mixture(
            self.values.index_add(0, cells, values * shares[:, None]), self.shares.index_add(0, cells, shares)
        )

    def ended(self, last: Float[Tensor, "batch token dim"]) -> Float[Tensor, "batch token dim"]:
        """The last read-out takes the share that is left."""
        return self.values.view(last.shape) + (1 - self.shares).view(*last.shape[:2], 1) * last
