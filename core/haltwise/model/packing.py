"""Packed execution: only running tokens are rows, so padding and halted segments cost no time."""

from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltwise.model.block import Block, attend
from haltwise.model.roster import Flags, Indices, beside


@final
@dataclass(frozen=True)
class _Grid:
    """Rows laid out for attention, with a line for each input. Spare cells repeat a row, which saves zeroing them."""

    width: int
    sources: Tensor | None = None  # The row in each cell; `None` when the rows fill the grid as they are.
    is_filled: Flags | None = None

    @classmethod
    def of(cls, counts: Indices, rows: Tensor) -> "_Grid":
        width = max(counts.tolist())
        if rows.shape[0] == width * len(counts):
            return cls(width)
        columns = np.arange(width)
        sources = (counts.cumsum() - counts)[:, None] + np.minimum(columns, counts[:, None] - 1)
        return cls(width, beside(sources.ravel(), rows), columns < counts[:, None])

    def spread(self, rows: Float[Tensor, "row channel"]) -> Float[Tensor, "line width channel"]:
        cells = rows if self.sources is None else rows.index_select(0, self.sources)
        return cells.view(-1, self.width, rows.shape[1])

    def gather(self, cells: Tensor) -> Tensor:
        if self.is_filled is None:
            return cells
        return cells.index_select(0, beside(self.is_filled.ravel().nonzero()[0], cells))


@final
@dataclass(frozen=True)
class _Memory:
    """The keys and values of the latest step, in which halted tokens keep their cells."""

    grid: Float[Tensor, "line width channel"]
    is_key: Tensor | None
    inputs: Indices  # The input on each line.

    def updated(self, offered: Tensor, inputs: Indices, lengths: Indices, owners: Indices, ranks: Indices) -> "_Memory":
        """With the lines of `inputs` alone, and with what the running rows have `offered` written in."""
        grid, is_key = self.grid, self.is_key
        if len(inputs) < len(self.inputs):
            lines, width = beside(self.inputs.searchsorted(inputs), grid), int(lengths.max())
            grid = grid[:, :width].index_select(0, lines)
            is_key = None if is_key is None else is_key[lines, :width]
        elif torch.is_grad_enabled():  # Backpropagation needs the earlier grid as it was.
            grid = grid.clone()
        grid.view(-1, grid.shape[2])[beside(inputs.searchsorted(owners) * grid.shape[1] + ranks, grid)] = offered
        return _Memory(grid, is_key, inputs)


@final
@dataclass(frozen=True)
class Packed:
    """The running tokens as one matrix."""

    rows: Float[Tensor, "row dim"]
    rotation: Tensor | None
    cells: Indices  # Each row's place in the flattened batch,
    ranks: Indices  # and among the real tokens of its input.
    lengths: Indices
    width: int
    memory: _Memory | None = None
    exits: tuple[tuple[Indices, Tensor], ...] = ()  # The cells and final states of halted tokens.

    @classmethod
    def start(cls, values: Tensor, cells: Indices, rotation: Tensor | None) -> "Packed":
        batch, width, dim = values.shape
        rows, lengths = values.reshape(-1, dim), np.bincount(cells // width, minlength=batch)
        if not _is_everything(cells, batch * width):
            rows = rows.index_select(0, beside(cells, rows))
            rotation = None if rotation is None else rotation.index_select(0, beside(cells, rows))
        ranks = np.arange(len(cells)) - (lengths.cumsum() - lengths).repeat(lengths)
        return cls(rows, rotation, cells, ranks, lengths, width)

    def advance(self, block: Block, step_embedding: Float[Tensor, " dim"]) -> "Packed":
        """Take every row through the block once."""
        owners = self.cells // self.width
        counts = np.bincount(owners)
        inputs = counts.nonzero()[0]
        grid, lengths = _Grid.of(counts[inputs], self.rows), self.lengths[inputs]

        rows = self.rows + step_embedding
        queries, offered = block.project(rows, self.rotation)
        if self.memory is not None and len(owners) < sum(lengths.tolist()):
            memory = self.memory.updated(offered, inputs, lengths, owners, self.ranks)
        else:  # No running input has a halted token, so the rows are all the keys.
            is_key = None if grid.is_filled is None else beside(grid.is_filled, rows)
            memory = _Memory(grid.spread(offered), is_key, inputs)
        rows = block.update(rows, grid.gather(attend(grid.spread(queries), memory.grid, memory.is_key, block.heads)))
        return Packed(rows, self.rotation, self.cells, self.ranks, self.lengths, self.width, memory, self.exits)

    def keep(self, stays: Flags) -> "Packed":
        """Set aside the rows that have halted."""
        kept, gone = beside(stays.nonzero()[0], self.rows), (~stays).nonzero()[0]
        rotation = None if self.rotation is None else self.rotation.index_select(0, kept)
        exits = (*self.exits, (self.cells[gone], self.rows.index_select(0, beside(gone, self.rows))))
        rows = self.rows.index_select(0, kept)
        return Packed(
            rows, rotation, self.cells[stays], self.ranks[stays], self.lengths, self.width, self.memory, exits
        )

    def dense(self) -> Float[Tensor, "batch token dim"]:
        """Every token's latest state, back in its place. Padding holds a copy of some token."""
        states, cell_count = self.rows, len(self.lengths) * self.width
        if not _is_everything(self.cells, cell_count):
            cells, rows = zip(*self.exits, (self.cells, self.rows), strict=True)
            sources, known = np.zeros(cell_count, np.int64), np.concatenate(cells)
            sources[known] = np.arange(len(known))
            states = (torch.cat(rows) if self.exits else self.rows).index_select(0, beside(sources, states))
        return states.view(-1, self.width, states.shape[1])


def _is_everything(cells: Indices, count: int) -> bool:
    return len(cells) == count and bool((cells[1:] > cells[:-1]).all())
