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
from haltwise.model.block import Context, Weigh
from haltwise.model.grouping import Group, attend_in_groups, groups_of
from haltwise.model.positions import rotate_, rotation
from haltwise.model.roster import Flags, Indices, to_device
from haltwise.model.tokens import Tokens

NEVER = 2**62  # The turn of a key that is not there.


@final
@dataclass(frozen=True)
class Grid:
    """Rows laid out with a line for each input. Spare cells repeat a row, which saves zeroing them."""

    counts: Indices
    width: int
    sources: Tensor | None = None  # The row in each cell; `None` when the rows fill the grid as they are.
    is_filled: Flags | None = None

    @classmethod
    def of(cls, counts: Indices, rows: Tensor) -> "Grid":
        width = max(counts.tolist())
        if rows.shape[0] == width * len(counts):
            return cls(counts, width)
        columns = np.arange(width)
        sources = (counts.cumsum() - counts)[:, None] + np.minimum(columns, counts[:, None] - 1)
        return cls(counts, width, to_device(sources.ravel(), rows), columns < counts[:, None])

    def spread(self, rows: Shaped[Tensor, "row channel"]) -> Shaped[Tensor, "line width channel"]:
        cells = rows if self.sources is None else rows.index_select(0, self.sources)
        return cells.view(-1, self.width, rows.shape[1])

    def gather(self, cells: Tensor) -> Tensor:
        if self.is_filled is None:
            return cells
        return cells.index_select(0, to_device(self.is_filled.ravel().nonzero()[0], cells))


@final
@dataclass(frozen=True)
class Layout:
    """Where a batch's real tokens lie. A token's cell is its place in the flattened batch."""

    cells: Indices  # In order of input and segment,
    ranks: Indices  # and each one's place among those of its input.
    lengths: Indices
    width: int
    tokens: Tokens
    turns: Indices | None = None  # By cell: 0 in the prefix, and from 1 on for written tokens. None sees a later turn.

    @classmethod
    def of(cls, cells: Indices, tokens: Tokens) -> "Layout":
        batch, width = tokens.is_padding.shape
        lengths = np.bincount(cells // width, minlength=batch)
        ranks, turns = np.arange(len(cells)) - (lengths.cumsum() - lengths).repeat(lengths), None
        if tokens.written:
            turns = np.ones(batch * width, np.int64)  # So that padding has something to see.
            turns[cells] = (cells % width + 1 - (width - tokens.written)).clip(min=0)
        return cls(cells, ranks, lengths, width, tokens, turns)


@final
@dataclass(frozen=True)
class GridContext(Context):
    """Over offers that are laid out with a line for each input."""

    _offered: Float[Tensor, "line width channel"]
    _is_key: Bool[Tensor, "line width"] | None
    _grid: Grid
    _layout: Layout
    _rows: Indices  # The cell of each row.
    _lines: Indices | None  # The input on each line, in order of rank; `None` if the lines are the padded batch.
    _key_turns: Indices | None = None  # Given where the lines are a cache, which the layout does not describe.

    def attend(
        self, queries: Float[Tensor, "row dim"], heads: int, *, is_rotated: bool = False, weigh: Weigh | None = None
    ) -> Float[Tensor, "row dim"]:
        (lines, _, channels), dim, visible = self._offered.shape, queries.shape[1], self._visible
        memory = self._offered if channels == 2 * dim else self._offered[..., : 2 * dim]
        keys, values = memory.view(lines, -1, 2, heads, dim // heads).permute(2, 0, 3, 1, 4).unbind()
        asked, parts = by_head(self._grid.spread(queries), heads), self._layout.tokens.part if is_rotated else None
        if parts is None and weigh is None and len(groups := self._groups(queries)) > 1:
            attended = attend_in_groups(asked, keys, values, visible, groups)
        elif parts is None and weigh is None:
            attended = F.scaled_dot_product_attention(asked, keys, values, visible)
        else:
            scores = asked @ keys.mT
            if parts is not None:
                scores = self._unturned_across(parts.flatten(), scores, queries, memory[..., :dim])
            scores = scores * (dim // heads) ** -0.5
            scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
            attended = (weigh(scores) if weigh else scores.softmax(dim=3)).to(values.dtype) @ values
        return self._grid.gather(attended.transpose(1, 2).reshape(-1, dim))

    def _groups(self, queries: Tensor) -> list[Group]:
        """None where one call is better: with gradients, on an accelerator, or with nothing to save."""
        is_full = self._is_key is None and self._grid.is_filled is None
        if (
            is_full
            or self._lines is None
            or self._layout.turns is not None
            or queries.requires_grad
            or not queries.is_cpu
        ):
            return []
        return groups_of(self._grid.counts, self._lengths, queries.shape[1])

    @property
    def _visible(self) -> Tensor | None:
        """By line, head, query and key."""
        (lines, width, _), layout, key_turns = self._offered.shape, self._layout, self._key_turns
        if layout.turns is None:
            return None if self._is_key is None else self._is_key.view(lines, 1, 1, width)
        if key_turns is None:
            (cells, slots), key_turns = self._tokens, np.full(lines * width, NEVER)
            key_turns[slots] = layout.turns[cells]
        theirs = to_device(key_turns, self._offered).view(lines, 1, 1, width)
        ours = self._grid.spread(to_device(layout.turns[self._rows, None], self._offered))[:, None]
        reach = layout.tokens.reach
        return theirs <= ours if reach is None else (theirs <= ours) & (theirs > ours - reach)

    def _unturned_across(self, parts: Tensor, within: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        (lines, width, dim), heads, (cells, slots) = keys.shape, within.shape[1], self._tokens
        held = np.zeros(lines * width, np.int64)
        held[slots] = cells
        at_keys, at_rows = to_device(held, keys), to_device(self._rows, keys)
        back = rotation(-self._layout.tokens.positions.flatten(0, 1), dim // heads)
        queries, keys = queries.clone(), keys.reshape(-1, dim).clone()
        rotate_(queries, back[at_rows])
        rotate_(keys, back[at_keys])
        across = by_head(self._grid.spread(queries), heads) @ by_head(keys.view(lines, width, dim), heads).mT
        is_same = self._grid.spread(parts[at_rows, None])[:, None] == parts[at_keys].view(lines, 1, 1, width)
        return torch.where(is_same, within, across)

    def neighbours(self, offsets: Sequence[int] | Sequence[Sequence[int]]) -> Float[Tensor, "row offset channel"]:
        self._refuse_writing()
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
        self._refuse_writing()
        lengths, (_, slots) = self._lengths, self._tokens
        columns = np.arange(lengths.max())
        sources = ((lengths.cumsum() - lengths)[:, None] + columns).clip(max=len(slots) - 1)
        return self._take(slots[sources], columns < lengths[:, None]), torch.from_numpy(lengths)

    def rows(self, sequences: Float[Tensor, "input token channel"]) -> Float[Tensor, "row channel"]:
        lengths, (cells, _) = self._lengths, self._tokens
        shifts = (np.arange(len(lengths)) * sequences.shape[1] - (lengths.cumsum() - lengths)).repeat(lengths)
        found = cells.searchsorted(self._rows).clip(max=len(cells) - 1)
        return sequences.flatten(0, 1).index_select(0, to_device(found + shifts[found], sequences))

    def _refuse_writing(self) -> None:
        if self._layout.turns is not None:
            raise HaltwiseError(
                "this block would show written tokens their future. A block that writes can only attend."
            )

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
        taken: Tensor = offered.index_select(0, to_device(slots.ravel(), offered)).unflatten(0, slots.shape)
        return taken.masked_fill(to_device(~is_there, offered)[..., None], 0)


def by_head(lines: Tensor, heads: int) -> Tensor:
    return lines.view(*lines.shape[:2], heads, -1).transpose(1, 2)
