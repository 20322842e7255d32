"""Masked execution: compute every token at every step, and throw away what had halted. The reference."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from haltwise.model.block import Block
from haltwise.model.context import Grid, GridContext, Layout
from haltwise.model.roster import Added, Flags, Indices, to_device


@final
@dataclass(frozen=True)
class Masked:
    """Offers what `Packed` offers."""

    states: Float[Tensor, "batch token dim"]
    is_real: Bool[Tensor, "batch token"]
    cells: Indices
    layout: Layout
    rotation: Tensor | None
    memory: Tensor | None = None

    @classmethod
    def start(cls, values: Tensor, layout: Layout, rotation: Tensor | None) -> "Masked":
        is_real = _marked(values, layout.cells)
        return cls(values.masked_fill(~is_real[..., None], 0), is_real, layout.cells, layout, rotation)

    @property
    def rows(self) -> Float[Tensor, "row dim"]:
        return self.states.flatten(0, 1)[to_device(self.cells, self.states)]

    def advance(self, block: Block, added: Added, is_new_block: bool) -> "Masked":
        is_running = _marked(self.states, self.cells)[..., None]
        rows = self.states.flatten(0, 1) + added(cells := np.arange(self.is_real.numel()))
        queries, offered = block.project(rows, self.rotation)
        memory = offered.unflatten(0, self.is_real.shape)
        if self.memory is not None and not is_new_block:
            memory = torch.where(is_running, memory, self.memory)
        grid = Grid.of(np.full(len(memory), self.layout.width), rows)
        context = GridContext(memory, self.is_real, grid, self.layout, cells, None)
        updated = block.update(rows, queries, context).reshape(self.states.shape)
        return replace(self, states=torch.where(is_running, updated, self.states), memory=memory)

    def bypassed(self, earlier: "Masked") -> "Masked":
        return replace(self, states=self.states + (earlier.states - earlier.states.detach()))

    def keep(self, stays: Flags) -> "Masked":
        return replace(self, cells=self.cells[stays])

    def dense(self) -> Float[Tensor, "batch token dim"]:
        return self.states


def _marked(states: Tensor, cells: Indices) -> Bool[Tensor, "batch token"]:
    marks = torch.zeros(states.shape[:2], dtype=torch.bool, device=states.device)
    marks.view(-1)[to_device(cells, states)] = True
    return marks
