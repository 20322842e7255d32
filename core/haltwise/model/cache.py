"""Cached execution: new tokens attend to what earlier ones offered at the same step, however deep those went."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltwise.model.block import Block
from haltwise.model.context import NEVER, Grid, GridContext, Layout
from haltwise.model.packing import Packed
from haltwise.model.roster import Added, Flags, Indices, to_device

_SPARE_COLUMNS = 32


@final
class Cache:
    """A slot for each step, a line for each input and a column for each token.

    An offer goes into its own slot and all deeper ones, so a token that halts has already filled those.
    """

    def __init__(self, steps: int, inputs: int) -> None:
        self._steps, self._lengths = steps, np.zeros(inputs, np.int64)
        self._turns, self._offers = np.full((inputs, 0), NEVER), torch.empty(0)

    def admit(self, lines: Indices, ranks: Indices, turns: Indices) -> Indices:
        """The columns of new tokens."""
        columns = self._lengths[lines] + ranks
        if (needed := int(columns.max()) + 1) > (width := self._turns.shape[1]):
            more = max(needed + _SPARE_COLUMNS - width, width)
            self._turns = np.pad(self._turns, ((0, 0), (0, more)), constant_values=NEVER)
        self._turns[lines, columns] = turns
        self._lengths += np.bincount(lines, minlength=len(self._lengths))
        return columns

    def write(self, step: int, lines: Indices, columns: Indices, offered: Float[Tensor, "row channel"]) -> None:
        if self._offers.shape[1:3] != self._turns.shape:
            earlier, self._offers = self._offers, offered.new_zeros(self._steps, *self._turns.shape, offered.shape[1])
            if earlier.numel():
                self._offers[:, :, : earlier.shape[2]] = earlier
        self._offers[step - 1 :, to_device(lines, offered), to_device(columns, offered)] = offered

    def read(self, step: int, lines: Indices, since: int) -> tuple[Tensor, Indices]:
        """The offers on these lines and their turns, from the column `since`."""
        columns = slice(since, int(self._lengths[lines].max()))
        offers = self._offers[step - 1, :, columns]
        if len(lines) < len(self._lengths):
            offers = offers.index_select(0, to_device(lines, offers))
        return offers, self._turns[lines, columns]


@final
@dataclass(frozen=True)
class Cached:
    """Offers what `Packed` offers."""

    packed: Packed
    cache: Cache
    lines: Indices  # Each input's, in the cache.
    columns: Indices  # By cell.
    since: int  # No token reaches an earlier column.
    step: int = 0

    @classmethod
    def start(cls, packed: Packed, cache: Cache, lines: Indices, written: Indices) -> "Cached":
        """`written` counts each input's written tokens that are in the cache already."""
        layout, reach = packed.layout, packed.layout.tokens.reach
        assert layout.turns is not None
        turns, cells = layout.turns + written.repeat(layout.width), layout.cells
        columns = np.zeros_like(turns)
        columns[cells] = cache.admit(lines[cells // layout.width], layout.ranks, turns[cells])
        since = 0 if reach is None or written.min() < reach else int(columns[cells].min()) - reach + 1
        return cls(replace(packed, layout=replace(layout, turns=turns)), cache, lines, columns, since)

    def advance(self, block: Block, added: Added, is_new_block: bool) -> "Cached":
        packed, step = self.packed, self.step + 1
        for cells, states in packed.exits if is_new_block else ():
            self._offer(block, step, cells, states + added(cells))
        rows, counts = packed.rows + added(packed.cells), np.bincount(packed.cells // packed.layout.width)
        queries, offered = block.project(rows, packed.rotation)
        self._write(step, packed.cells, offered)
        (inputs,) = counts.nonzero()
        offers, turns = self.cache.read(step, self.lines[inputs], self.since)
        context = GridContext(offers, None, Grid.of(counts[inputs], rows), packed.layout, packed.cells, inputs, turns)
        return replace(self, packed=replace(packed, rows=block.update(rows, queries, context)), step=step)

    def renew(self, block: Block, added: Added, step: int) -> None:
        """For a block that none of these tokens reached, though a later one may."""
        for cells, states in (*self.packed.exits, (self.packed.cells, self.packed.rows)):
            self._offer(block, step, cells, states + added(cells))

    def _offer(self, block: Block, step: int, cells: Indices, rows: Tensor) -> None:
        every = self.packed.rotations
        self._write(step, cells, block.project(rows, None if every is None else every[to_device(cells, rows)])[1])

    def _write(self, step: int, cells: Indices, offered: Tensor) -> None:
        self.cache.write(step, self.lines[cells // self.packed.layout.width], self.columns[cells], offered)

    def keep(self, stays: Flags) -> "Cached":
        return replace(self, packed=self.packed.keep(stays))

    def dense(self) -> Float[Tensor, "batch token dim"]:
        return self.packed.dense()

    @property
    def rows(self) -> Float[Tensor, "row dim"]:
        return self.packed.rows

    @property
    def cells(self) -> Indices:
        return self.packed.cells

    @property
    def layout(self) -> Layout:
        return self.packed.layout
