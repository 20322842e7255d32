"""How a block's rows see the other tokens of their inputs, halted or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from haltwise.errors import HaltwiseError
from haltwise.model.positions import rotate_, rotation
from haltwise.model.roster import Flags, Indices, beside
from haltwise.model.tokens import Tokens


@final
@dataclass(frozen=True)
class Grid:
    """Rows laid out with a line for each input. Spare cells repeat a row, which saves zeroing them."""

    width: int
    sources: Tensor | None = None  # The row in each cell; `None` when the rows fill the grid as they are.
    is_filled: Flags | None = None

    @classmethod
    def of(cls, counts: Indices, rows: Tensor) -> "Grid":
        width = max(counts.tolist())
        if rows.shape[0] == width * len(counts):
            return cls(width)
        columns = np.arange(width)
        sources = (counts.cumsum() - counts)[:, None] + np.minimum(columns, counts[:, None] - 1)
        return cls(width, beside(sources.ravel(), rows), columns < counts[:, None])

    def spread(self, rows: Shaped[Tensor, "row channel"]) -> Shaped[Tensor, "line width channel"]:
        cells = rows if self.sources is None else rows.index_select(0, self.sources)
        return cells.view(-1, self.width, rows.shape[1])

    def gather(self, cells: Tensor) -> Tensor:
        if self.is_filled is None:
            return cells
        return cells.index_select(0, beside(self.is_filled.ravel().nonzero()[0], cells))


@final
@dataclass(frozen=True)
class Layout:
    """Where a batch's real tokens lie. A token's cell is its place in the flattened batch."""

    cells: Indices  # In order of input and segment,
    ranks: Indices  # and each one's place among those of its input.
    lengths: Indices
    width: int
    tokens: Tokens

    @classmethod
    def of(cls, cells: Indices, tokens: Tokens) -> "Layout":
        batch, width = tokens.is_padding.shape
        lengths = np.bincount(cells // width, minlength=batch)
        return cls(cells, np.arange(len(cells)) - (lengths.cumsum() - lengths).repeat(lengths), lengths, width, tokens)


@final
@dataclass(frozen=True)
class Context:
    """What the tokens offer at this step, for attention, a convolution or a recurrent layer to read."""

    _offered: Float[Tensor, "line width channel"]
    _is_key: Bool[Tensor, "line width"] | None
    _grid: Grid
    _layout: Layout
    _rows: Indices  # The cell of each row.
    _lines: Indices | None  # The input on each line, in order of rank; `None` if the lines are the padded batch.

    def attend(
        self, queries: Float[Tensor, "row dim"], heads: int, *, is_rotated: bool = False
    ) -> Float[Tensor, "row dim"]:
        """Attention over each row's whole input. What is offered must begin with a key and a value, side by side.

        If queries and keys are turned by rotary positions, that is undone between the parts of a fused input.
        """
        offered, dim = self._offered, queries.shape[1]
        memory = offered if offered.shape[2] == 2 * dim else offered[..., : 2 * dim]
        if is_rotated and self._layout.tokens.part is not None:
            return self._grid.gather(self._attend_across(self._layout.tokens.part.flatten(), queries, memory, heads))
        return self._grid.gather(attend(self._grid.spread(queries), memory, self._is_key, heads))

    def _attend_across(self, parts: Tensor, queries: Tensor, memory: Tensor, heads: int) -> Tensor:
        (lines, width, _), dim, (cells, slots) = memory.shape, queries.shape[1], self._tokens
        held = np.zeros(lines * width, np.int64)
        held[slots] = cells
        at_keys, at_rows, (keys, values) = beside(held, memory), beside(self._rows, memory), memory.chunk(2, dim=2)
        back = rotation(-self._layout.tokens.positions.flatten(0, 1), dim // heads)
        plain_queries, plain_keys = queries.clone(), keys.reshape(-1, dim).clone()
        rotate_(plain_queries, back[at_rows])
        rotate_(plain_keys, back[at_keys])

        def by_head(rows: Tensor) -> Tensor:
            return rows.reshape(lines, -1, heads, dim // heads).transpose(1, 2)

        within, across = (
            by_head(self._grid.spread(asked)) @ by_head(offered).mT
            for asked, offered in ((queries, keys), (plain_queries, plain_keys))
        )
        is_same = self._grid.spread(parts[at_rows, None])[:, None] == parts[at_keys].view(lines, 1, 1, width)
        scores = torch.where(is_same, within, across) * (dim // heads) ** -0.5
        if self._is_key is not None:
            scores = scores.masked_fill(~self._is_key[:, None, None], -torch.inf)
        attended: Tensor = scores.softmax(dim=3).to(values.dtype) @ by_head(values)
        return attended.transpose(1, 2).reshape(-1, dim)

    def neighbours(self, offsets: Sequence[int] | Sequence[Sequence[int]]) -> Float[Tensor, "row offset channel"]:
        """What is offered at each offset from a row's position, or zero: `[-1, 0, 1]`, or `(y, x)` pairs on a grid."""
        (cells, slots), tokens = self._tokens, self._layout.tokens
        places = tokens.positions.flatten(0, 1).round().long().numpy(force=True)
        moves = np.array(offsets, np.int64).reshape(len(offsets), -1)
        if moves.shape[1] != places.shape[1]:
            raise HaltwiseError(
                f"these tokens have {places.shape[1]} axes, but the block's offsets have {moves.shape[1]}."
            )
        if tokens.part is not None:  # One more axis, along which nothing moves.
            places, moves = np.c_[tokens.part.numpy(force=True).ravel(), places], np.pad(moves, ((0, 0), (1, 0)))
        reach = np.abs(moves).max(axis=0)
        places = places - places[cells].min(axis=0) + reach
        sides = places[cells].max(axis=0) + reach + 1
        units = np.cumprod([1, *sides[::-1]])[::-1]  # One number for an input and a position in it.
        keys = np.arange(len(places)) // self._layout.width * units[0] + places @ units[1:]
        order = keys[cells].argsort()
        known, wanted = keys[cells][order], keys[self._rows][:, None] + moves @ units[1:]
        found = known.searchsorted(wanted).clip(max=len(known) - 1)
        return self._take(slots[order][found], known[found] == wanted)

    def sequences(self) -> tuple[Float[Tensor, "input token channel"], Int[Tensor, " input"]]:
        """All that each running input offers, in order and with zeros after its end, and those inputs' lengths.

        The lengths are on the CPU. Work on these saves time only when a whole input halts.
        """
        lengths, (_, slots) = self._lengths, self._tokens
        columns = np.arange(lengths.max())
        sources = ((lengths.cumsum() - lengths)[:, None] + columns).clip(max=len(slots) - 1)
        return self._take(slots[sources], columns < lengths[:, None]), torch.from_numpy(lengths)

    def rows(self, sequences: Float[Tensor, "input token channel"]) -> Float[Tensor, "row channel"]:
        """The rows' own entries in a result that is laid out as `sequences()` is."""
        lengths, (cells, _) = self._lengths, self._tokens
        shifts = (np.arange(len(lengths)) * sequences.shape[1] - (lengths.cumsum() - lengths)).repeat(lengths)
        found = cells.searchsorted(self._rows).clip(max=len(cells) - 1)
        return sequences.flatten(0, 1).index_select(0, beside(found + shifts[found], sequences))

    @property
    def _lengths(self) -> Indices:
        return self._layout.lengths if self._lines is None else self._layout.lengths[self._lines]

    @cached_property
    def _tokens(self) -> tuple[Indices, Indices]:
        """The cells of the running inputs' tokens, rising, and where each lies in the flattened lines."""
        layout = self._layout
        cells = slots = layout.cells
        if self._lines is not None:
            is_held = np.isin(cells // layout.width, self._lines)
            cells = cells[is_held]
            slots = self._lines.searchsorted(cells // layout.width) * self._offered.shape[1] + layout.ranks[is_held]
        order = cells.argsort()
        return cells[order], slots[order]

    def _take(self, slots: Indices, is_there: Flags) -> Tensor:
        offered = self._offered.flatten(0, 1)
        taken: Tensor = offered.index_select(0, beside(slots.ravel(), offered)).unflatten(0, slots.shape)
        return taken.masked_fill(beside(~is_there, offered)[..., None], 0)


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
