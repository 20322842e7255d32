"""Attention over lines of very different lengths, in groups that are each padded only to their own longest."""

from typing import NamedTuple

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise.model.roster import Indices

_CALL_FLOPS = 8e6  # What a CPU could compute in the time that one more call takes.


class Group(NamedTuple):
    lines: slice
    queries: int
    keys: int


def groups_of(queries: Indices, keys: Indices, dim: int) -> list[Group]:
    """Runs of neighbouring lines, given each one's counts. Prediction sorts a batch, so neighbours are alike."""
    groups, call = list[Group](), _CALL_FLOPS / (4 * dim)
    if len(keys) * queries.max() * keys.max() - queries @ keys <= 2 * call:  # Too little padding to pay for this loop.
        return [Group(slice(0, len(keys)), int(queries.max()), int(keys.max()))]
    start = most_queries = most_keys = 0
    for line, (asked, offered) in enumerate(zip(queries.tolist(), keys.tolist(), strict=True)):
        apart = (line - start) * most_queries * most_keys + asked * offered + call
        if (line + 1 - start) * max(most_queries, asked) * max(most_keys, offered) > apart:
            groups.append(Group(slice(start, line), most_queries, most_keys))
            start, most_queries, most_keys = line, 0, 0
        most_queries, most_keys = max(most_queries, asked), max(most_keys, offered)
    return [*groups, Group(slice(start, len(keys)), most_queries, most_keys)]


def attend_in_groups(
    asked: Float[Tensor, "line head query channel"],
    keys: Float[Tensor, "line head key channel"],
    values: Float[Tensor, "line head key channel"],
    visible: Tensor | None,
    groups: list[Group],
) -> Float[Tensor, "line head query channel"]:
    """Spare queries are left unset."""
    attended = asked.new_empty(asked.transpose(1, 2).shape).transpose(1, 2)
    for lines, count, length in groups:
        mask = None if visible is None or lines.stop - lines.start == 1 else visible[lines, ..., :length]
        attended[lines, :, :count] = F.scaled_dot_product_attention(
            asked[lines, :, :count], keys[lines, :, :length], values[lines, :, :length], mask
        )
    return attended
