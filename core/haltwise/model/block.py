"""The Transformer block that every step shares."""

from typing import NamedTuple, final

import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from haltwise.model.positions import rotate


class Projected(NamedTuple):
    queries: Float[Tensor, "row head head_dim"]
    keys: Float[Tensor, "row head head_dim"]
    values: Float[Tensor, "row head head_dim"]


@final
class Block(nn.Module):
    """A pre-norm block, in the two halves that lie either side of attention.

    Both halves treat each row alone, so the caller decides which tokens are rows and who attends to whom.
    """

    def __init__(self, *, dim: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.attention_in = nn.Linear(dim, 3 * dim)
        self.attention_out = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim))
        self.dropout = nn.Dropout(dropout)

    def project(self, rows: Float[Tensor, "row dim"], rotation: Float[Tensor, "row 2 head_dim"] | None) -> Projected:
        heads = self.attention_in(self.attention_norm(rows)).unflatten(1, (3 * self.heads, -1))
        queries_and_keys, values = heads.split([2 * self.heads, self.heads], dim=1)
        if rotation is not None:
            queries_and_keys = rotate(queries_and_keys, rotation)
        queries, keys = queries_and_keys.chunk(2, dim=1)
        return Projected(queries, keys, values)

    def update(self, rows: Float[Tensor, "row dim"], attended: Float[Tensor, "row dim"]) -> Float[Tensor, "row dim"]:
        rows = rows + self.dropout(self.attention_out(attended))
        updated: Tensor = rows + self.dropout(self.feed_forward(rows))
        return updated


def attend(
    queries: Float[Tensor, "batch query head head_dim"],
    keys: Float[Tensor, "batch token head head_dim"],
    values: Float[Tensor, "batch token head head_dim"],
    is_key: Bool[Tensor, "batch token"] | None,
) -> Float[Tensor, "row dim"]:
    """Full attention within each input. Returns one row a query."""
    mask = None if is_key is None else is_key[:, None, None, :]
    attended = F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), attn_mask=mask
    )
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)
