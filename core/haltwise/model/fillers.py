"""Filler tokens lie before an input's own. Only the blocks see them: no stop rule does, and no head."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise.model.context import Layout
from haltwise.model.roster import Flags, Indices, to_device
from haltwise.model.tokens import Tokens


def with_fillers(tokens: Tokens, fillers: Float[Tensor, "filler dim"]) -> Tokens:
    (batch, _, axes), count = tokens.positions.shape, len(fillers)
    places = torch.arange(-count - 1, -1, device=fillers.device).to(tokens.positions.dtype)  # -1 is a class token's.
    return replace(
        tokens,
        values=torch.cat([fillers.expand(batch, -1, -1), tokens.values.to(fillers.dtype)], dim=1),
        is_padding=F.pad(tokens.is_padding, (count, 0)),
        segment=F.pad(tokens.segment + 1, (count, 0)),
        positions=torch.cat([places[:, None].expand(batch, -1, axes), tokens.positions], dim=1),
        part=None if tokens.part is None else F.pad(tokens.part, (count, 0), value=-1),
    )


def without_fillers(rows: Tensor, cells: Indices, width: int, count: int) -> tuple[Tensor, Indices]:
    """The other rows, and their cells in the batch as it was given."""
    if not count:
        return rows, cells
    (own,) = (cells % width >= count).nonzero()
    return rows.index_select(0, to_device(own, rows)), cells[own] - count * (cells[own] // width + 1)


def fillers_staying(stays: Flags, cells: Indices, layout: Layout, count: int) -> Flags:
    """`stays`, with flags for the fillers put in. They follow the prefix, or a written token could learn its future."""
    if not count:
        return stays
    inputs, places = np.divmod(cells, layout.width)
    all_stay = np.zeros(len(cells), np.bool_)
    all_stay[places >= count] = stays
    running = inputs[all_stay & (places < layout.width - layout.tokens.written)]
    return np.where(places < count, np.isin(inputs, running), all_stay)
