"""Packed execution: only running tokens are rows, so padding and halted segments cost no time."""

from dataclasses import dataclass, replace
from typing import final

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from haltwise.model.block import Block, attend


@final
@dataclass(frozen=True)
class _Layout:
    """Where the rows lie in attention's two grids, which have a line for each input that is still running.

    Keys keep a cell for halted tokens too; queries close ranks. Cells are `None` when the rows fill their grid.
    """

    inputs: Int[Tensor, " line"]
    query_width: int
    query_cells: Tensor | None
    key_width: int
    key_cells: Tensor | None
    is_key: Tensor | None
    has_halted_keys: bool

    @classmethod
    def of(cls, owners: Int[Tensor, " row"], ranks: Int[Tensor, " row"], lengths: Int[Tensor, " batch"]) -> "_Layout":
        inputs, line, counts = owners.unique_consecutive(return_inverse=True, return_counts=True)
        lengths = lengths[inputs]
        query_width, key_width, key_count = torch.stack([counts.max(), lengths.max(), lengths.sum()]).tolist()
        rows, lines = len(owners), len(inputs)
        query_cells = key_cells = is_key = None
        if rows < lines * query_width:
            query_cells = (torch.arange(query_width, device=counts.device) < counts[:, None]).flatten().nonzero()[:, 0]
        if rows < lines * key_width:
            key_cells = line * key_width + ranks
        if key_count < lines * key_width:
            is_key = torch.arange(key_width, device=lengths.device) < lengths[:, None]
        return cls(inputs, query_width, query_cells, key_width, key_cells, is_key, rows < key_count)

    def spread(self, rows: Tensor, cells: Tensor | None, width: int, onto: Tensor | None = None) -> Tensor:
        """Lay rows out as (line, width, ...), over zeros or over an earlier grid."""
        if cells is not None:
            if onto is None:
                rows = rows.new_zeros(len(self.inputs) * width, *rows.shape[1:]).index_copy_(0, cells, rows)
            elif torch.is_grad_enabled():  # Backpropagation needs the earlier grid as it was.
                rows = onto.flatten(0, 1).index_copy(0, cells, rows)
            else:
                rows = onto.flatten(0, 1).index_copy_(0, cells, rows)
        return torch.unflatten(rows, 0, (-1, width))


@final
@dataclass(frozen=True)
class Packed:
    """The running tokens as one matrix, in batch order. A slot numbers a segment across the whole batch."""

    rows: Float[Tensor, "row dim"]
    labels: Int[Tensor, "4 row"]  # Each row's slot, input, rank among its input's real tokens, and cell in the batch.
    rotation: Tensor | None
    layout: _Layout
    lengths: Int[Tensor, " batch"]
    width: int
    memory: tuple[Tensor, Tensor] | None = None  # The keys and values of the latest step, as grids.
    exits: tuple[tuple[Tensor, Tensor], ...] = ()  # The cells and final states of halted tokens.

    @classmethod
    def start(cls, values: Tensor, slots: Tensor, is_real: Tensor, rotation: Tensor | None) -> "Packed":
        width = is_real.shape[1]
        cells = is_real.flatten().nonzero()[:, 0]
        owners, ranks = cells // width, (is_real.cumsum(dim=1) - 1).flatten()[cells]
        rows = values.flatten(0, 1)
        if len(cells) < len(rows):
            rows = rows.index_select(0, cells)
            rotation = None if rotation is None else rotation.index_select(0, cells)
        lengths = is_real.sum(dim=1)
        labels = torch.stack([slots.flatten()[cells], owners, ranks, cells])
        return cls(rows, labels, rotation, _Layout.of(owners, ranks, lengths), lengths, width)

    @property
    def slots(self) -> Int[Tensor, " row"]:
        return self.labels[0]

    def advance(self, block: Block, step_embedding: Float[Tensor, "batch dim"]) -> "Packed":
        """Take every row through the block once."""
        layout = self.layout
        if layout.query_cells is None:
            by_input = self.rows.unflatten(0, (-1, layout.query_width))
            rows = (by_input + step_embedding[layout.inputs, None]).flatten(0, 1)
        else:
            rows = self.rows + step_embedding.index_select(0, self.labels[1])
        queries, keys, values = block.project(rows, self.rotation)
        old_keys, old_values = self.memory if self.memory and layout.has_halted_keys else (None, None)
        queries = layout.spread(queries, layout.query_cells, layout.query_width)
        keys = layout.spread(keys, layout.key_cells, layout.key_width, old_keys)
        values = layout.spread(values, layout.key_cells, layout.key_width, old_values)
        attended = attend(queries, keys, values, layout.is_key)
        if layout.query_cells is not None:
            attended = attended.index_select(0, layout.query_cells)
        return replace(self, rows=block.update(rows, attended), memory=(keys, values))

    def keep(self, is_running: Bool[Tensor, " slot"]) -> "Packed":
        """Set aside the rows of segments that have halted. At least one segment must still be running."""
        stays = is_running[self.slots]
        kept, gone = stays.nonzero()[:, 0], (~stays).nonzero()[:, 0]
        labels = self.labels.index_select(1, kept)
        layout = _Layout.of(labels[1], labels[2], self.lengths)
        memory = self.memory if layout.has_halted_keys else None
        if memory is not None and len(layout.inputs) < len(self.layout.inputs):
            lines = torch.searchsorted(self.layout.inputs, layout.inputs)
            keys, values = (grid[:, : layout.key_width].index_select(0, lines) for grid in memory)
            memory = (keys, values)
        return replace(
            self,
            rows=self.rows.index_select(0, kept),
            labels=labels,
            rotation=None if self.rotation is None else self.rotation.index_select(0, kept),
            layout=layout,
            memory=memory,
            exits=(*self.exits, (self.labels[3, gone], self.rows.index_select(0, gone))),
        )

    def dense(self) -> Float[Tensor, "batch token dim"]:
        """Every token's latest state, back in its place. Padding is zero."""
        states, cell_count = self.rows, len(self.lengths) * self.width
        if len(states) < cell_count:
            states = states.new_zeros(cell_count, states.shape[1])
            for cells, rows in (*self.exits, (self.labels[3], self.rows)):
                states.index_copy_(0, cells, rows)
        return torch.unflatten(states, 0, (-1, self.width))
