"""How well a segment matches the query that is pinned beside it.

Early read-outs say little of what will be relevant, but a query's tokens already resemble those that answer them.
The measure is ColBERT's (Khattab and Zaharia 2020), and its use for halting is SEE's (Busolin et al. 2025).
"""

from typing import NamedTuple, final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from haltwise.model.stopping import Running

QUERY_TOKENS = 48
"""Of a longer query, the first are matched."""
NEVER = -1e4


class Matches(NamedTuple):
    query: Float[Tensor, "input query dim"]
    is_query: Bool[Tensor, "input query"]
    inputs: Int[Tensor, " segment"]
    cosines: Float[Tensor, "segment query"]  # With the segment's nearest token.
    cues: Float[Tensor, " segment"]  # The highest among its tokens.
    is_free: Bool[Tensor, " segment"]  # Whether it has any token that is not pinned.

    @staticmethod
    def of(running: Running, doubts: Float[Tensor, "row doubt"]) -> "Matches":
        """Sizes are tensors throughout, since a graph would fix a number. A query's tokens come first."""
        peers, owners = running._known.peers, running._owners
        width, wanted = torch.ones_like(peers.sizes[0]).long().sum(), torch.arange(QUERY_TOKENS, device=owners.device)
        places = torch.minimum(wanted, width - 1)
        query, is_pinned = peers.reads.index_select(1, places), (peers.sizes > 0) & ~peers.is_free
        products = (peers.reads @ F.normalize(query, dim=2).mT).flatten(0, 1).index_select(0, peers.cells)
        is_free = peers.is_free.flatten().index_select(0, peers.cells)[:, None].float()
        cosines = products / running.tokens.norm(dim=1, keepdim=True).clamp(min=1e-9)
        # One maximum over each segment serves all three. Pinned tokens count as 0.
        table = torch.cat([cosines, doubts, is_free], dim=1).float() * is_free
        zeros = torch.zeros_like(running.sizes, dtype=table.dtype)[:, None].repeat(1, table.shape[1])
        highest = zeros.scatter_reduce(0, owners[:, None].expand_as(table), table, "amax")
        inputs = peers.cells.index_select(0, running.sizes.cumsum(0) - 1) // width
        found = highest[:, :QUERY_TOKENS], highest[:, QUERY_TOKENS:-1].sum(dim=1), highest[:, -1] > 0
        return Matches(query, is_pinned.index_select(1, places) & (wanted < width), inputs, *found)


@final
class Matcher(nn.Module):
    """At each step, each of the query's tokens has a weight, and gives its own opinion beside its best cosine."""

    def __init__(self, dim: int, steps: int) -> None:
        super().__init__()
        self.probes, self.gains = nn.Parameter(torch.zeros(steps, dim, 2)), nn.Parameter(torch.zeros(steps, 2))

    def forward(self, matches: Matches, steps: Int[Tensor, " segment"]) -> Float[Tensor, " segment"]:
        """By the `steps` that each has taken."""
        count, width = self.probes.shape[0], matches.cosines.shape[1]
        every = (matches.query @ self.probes.transpose(0, 1).flatten(1)).float().view(-1, width, count, 2)
        own = every.transpose(1, 2).flatten(0, 1).index_select(0, matches.inputs * count + steps - 1)
        weights, opinions = own.unbind(dim=2)
        of_cosines, of_cues = self.gains.index_select(0, steps - 1).unbind(dim=1)
        is_query = matches.is_query.index_select(0, matches.inputs)
        weights = weights.masked_fill(~is_query, NEVER).softmax(dim=1) * is_query
        matched = (weights * (of_cosines[:, None] * matches.cosines.square() + opinions)).sum(dim=1)
        return matched + of_cues * matches.cues
