"""Packed execution: only running tokens are rows, so padding and halted segments cost no time."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltwise.model.block import Block
from haltwise.model.context import Grid, GridContext, Layout
from haltwise.model.roster import Added, Flags, Indices, to_device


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
            lines, width = to_device(self.inputs.searchsorted(inputs), grid), int(lengths.max())
            grid = grid[:, :width].index_select(0, lines)
            is_key = None if is_key is None else is_key[lines, :width]
        elif torch.is_grad_enabled():  # Backpropagation needs the earlier grid as it was.
            grid = grid.clone()
        places = inputs.searchsorted(owners) * grid.shape[1] + ranks
        if grid.is_cpu and grid.dtype == torch.float32 and not torch.is_grad_enabled():
            grid.view(-1, grid.shape[2]).numpy()[places] = offered.numpy()  # Whole rows, where torch goes by element.
        else:
            grid.view(-1, grid.shape[2])[to_device(places, grid)] = offered
        return _Memory(grid, is_key, inputs)


@final
@dataclass(frozen=True)
class Packed:
    """The running tokens as one matrix."""

    rows: Float[Tensor, "row dim"]
    rotation: Tensor | None
    cells: Indices  # Each row's place in the flattened batch,
    ranks: Indices  # and among the real tokens of its input.
    layout: Layout
    rotations: Tensor | None  # Of every cell.
    memory: _Memory | None = None
    exits: tuple[tuple[Indices, Tensor], ...] = ()  # The cells and final states of halted tokens.

    @classmethod
    def start(cls, values: Tensor, layout: Layout, rotation: Tensor | None) -> "Packed":
        batch, width, dim = values.shape
        rows, cells, rotations = values.reshape(-1, dim), layout.cells, rotation
        if not _is_everything(cells, batch * width):
            rows = rows.index_select(0, to_device(cells, rows))
            rotation = None if rotation is None else rotation.index_select(0, to_device(cells, rows))
        return cls(rows, rotation, cells, layout.ranks, layout, rotations)

    def advance(self, block: Block, added: Added, is_new_block: bool) -> "Packed":
        """Take every row through the block once. What halted tokens offered to another block is of no use to it."""
        owners = self.cells // self.layout.width
        counts = np.bincount(owners)
        inputs = counts.nonzero()[0]
        grid, lengths = Grid.of(counts[inputs], self.rows), self.layout.lengths[inputs]

        rows = self.rows + added(self.cells)
        queries, offered = block.project(rows, self.rotation)
        if self.memory is not None and len(owners) < sum(lengths.tolist()):
            ranks = self.ranks
            if is_new_block:
                renewed, cells, their_ranks = self._halted_offers(block, added, inputs)
                offered, ranks = torch.cat([offered, renewed]), np.concatenate([ranks, their_ranks])
                owners = np.concatenate([owners, cells // self.layout.width])
            memory = self.memory.updated(offered, inputs, lengths, owners, ranks)
        else:  # No running input has a halted token, so the rows are all the keys.
            is_key = None if grid.is_filled is None else to_device(grid.is_filled, rows)
            memory = _Memory(grid.spread(offered), is_key, inputs)
        rows = block.update(
            rows, queries, GridContext(memory.grid, memory.is_key, grid, self.layout, self.cells, inputs)
        )
        return Packed(rows, self.rotation, self.cells, self.ranks, self.layout, self.rotations, memory, self.exits)

    def _halted_offers(self, block: Block, added: Added, inputs: Indices) -> tuple[Tensor, Indices, Indices]:
        """What the halted tokens of running inputs offer from their final states, with their cells and ranks."""
        cells, layout = np.concatenate([each for each, _ in self.exits]), self.layout
        (chosen,) = np.isin(cells // layout.width, inputs).nonzero()
        rows = torch.cat([each for _, each in self.exits]).index_select(0, to_device(chosen, self.rows))
        rotation = None if self.rotations is None else self.rotations.index_select(0, to_device(cells[chosen], rows))
        ranks = np.zeros(len(layout.lengths) * layout.width, np.int64)
        ranks[layout.cells] = layout.ranks
        return block.project(rows + added(cells[chosen]), rotation)[1], cells[chosen], ranks[cells[chosen]]

    def bypassed(self, earlier: "Packed") -> "Packed":
        """After a step that was taken without gradients: they will pass from these rows to the earlier ones."""
        return replace(self, rows=self.rows + (earlier.rows - earlier.rows.detach()))

    def keep(self, stays: Flags) -> "Packed":
        """Set aside the rows that have halted."""
        kept, gone = to_device(stays.nonzero()[0], self.rows), (~stays).nonzero()[0]
        rotation = None if self.rotation is None else self.rotation.index_select(0, kept)
        exits = (*self.exits, (self.cells[gone], self.rows.index_select(0, to_device(gone, self.rows))))
        rows = self.rows.index_select(0, kept)
        return Packed(
            rows, rotation, self.cells[stays], self.ranks[stays], self.layout, self.rotations, self.memory, exits
        )

    def dense(self) -> Float[Tensor, "batch token dim"]:
        """Every token's latest state, back in its place. Padding holds a copy of some token."""
        states, cell_count = self.rows, len(self.layout.lengths) * self.layout.width
        if not _is_everything(self.cells, cell_count):
            cells, rows = zip(*self.exits, (self.cells, self.rows), strict=True)
            sources, known = np.zeros(cell_count, np.int64), np.concatenate(cells)
            sources[known] = np.arange(len(known))
            states = (torch.cat(rows) if self.exits else self.rows).index_select(0, to_device(sources, states))
        return states.view(-1, self.layout.width, states.shape[1])


def _is_everything(cells: Indices, count: int) -> bool:
    return len(cells) == count and bool((cells[1:] > cells[:-1]).all())
