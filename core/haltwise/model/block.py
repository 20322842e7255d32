"""The Transformer block that every step shares."""

from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from haltwise.model.positions import rotate_


@final
class Block(nn.Module):
    """A pre-norm block, in the two halves that lie either side of attention.

    Both halves treat each row alone, so the caller decides which tokens are rows and who attends to whom.
    """

    def __init__(self, *, dim: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.dim, self.heads, self.dropout = dim, heads, dropout
        self.attention_norm = nn.LayerNorm(dim)
        self.attention_in = _linear(dim, 3 * dim)
        self.attention_out = _linear(dim, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), _linear(dim, hidden), nn.GELU(), _linear(hidden, dim))

    @torch.no_grad()
    def favour_neighbours(self, strength: float) -> None:
        """Start attention local, at no cost in time: the first head by `strength`, each next one by half as much.

        Under rotary positions, a bias that queries and keys share adds a sum of cosines of their offset to a score.
        That peaks at zero, and falls about as the logarithm of the distance.
        """
        head_dim = self.dim // self.heads
        sizes = (strength * head_dim**0.5 * 0.5 ** torch.arange(self.heads)).sqrt()
        self.attention_in.bias[: 2 * self.dim].view(2, self.heads, -1, 2)[..., 0] = sizes[:, None]
        self.attention_in.weight[: 2 * self.dim] *= 0.5  # Content times that bias would be as loud as the bias.

    def project(
        self, rows: Float[Tensor, "row dim"], rotation: Tensor | None
    ) -> tuple[Float[Tensor, "row dim"], Float[Tensor, "row 2*dim"]]:
        """Each row's query, and what it offers to others: its key and its value, side by side."""
        projected = self.attention_in(self.attention_norm(rows))
        if rotation is not None:
            rotate_(projected[:, : 2 * self.dim], rotation)
        return projected[:, : self.dim], projected[:, self.dim :]

    def update(self, rows: Float[Tensor, "row dim"], attended: Float[Tensor, "row dim"]) -> Float[Tensor, "row dim"]:
        rows = rows + self._drop(self.attention_out(attended))
        return rows + self._drop(self.feed_forward(rows))

    def _drop(self, rows: Tensor) -> Tensor:
        return F.dropout(rows, self.dropout) if self.training and self.dropout else rows


def attend(
    queries: Float[Tensor, "batch query dim"],
    memory: Float[Tensor, "batch token 2*dim"],
    is_key: Bool[Tensor, "batch token"] | None,
    heads: int,
) -> Float[Tensor, "row dim"]:
    """Full attention within each input. Returns one row a query."""
    batch, count, dim = queries.shape
    keys, values = memory.view(batch, -1, 2, heads, dim // heads).permute(2, 0, 3, 1, 4).unbind()
    mask = None if is_key is None else is_key.view(batch, 1, 1, -1)
    attended = F.scaled_dot_product_attention(queries.view(batch, count, heads, -1).transpose(1, 2), keys, values, mask)
    return attended.transpose(1, 2).reshape(-1, dim)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    """Stored transposed: on the few dozen rows of a late step, CPU kernels are then up to twice as fast."""
    layer = nn.Linear(inputs, outputs)
    layer.weight.data = layer.weight.data.T.contiguous().T
    return layer
