"""Masked execution: compute every token at every step, and throw away what had halted. The reference."""

from dataclasses import dataclass, replace
from typing import final

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from haltwise.model.block import Block, attend


@final
@dataclass(frozen=True)
class Masked:
    """Offers what `Packed` offers. A slot numbers a segment across the whole batch."""

    states: Float[Tensor, "batch token dim"]
    token_slots: Int[Tensor, "batch token"]
    is_real: Bool[Tensor, "batch token"]
    is_running: Bool[Tensor, "batch token"]
    rotation: Tensor | None
    memory: tuple[Tensor, Tensor] | None = None

    @classmethod
    def start(cls, values: Tensor, slots: Tensor, is_real: Tensor, rotation: Tensor | None) -> "Masked":
        return cls(values.masked_fill(~is_real[..., None], 0), slots, is_real, is_real, rotation)

    @property
    def rows(self) -> Float[Tensor, "row dim"]:
        return self.states[self.is_running]

    @property
    def slots(self) -> Int[Tensor, " row"]:
        return self.token_slots[self.is_running]

    def advance(self, block: Block, step_embedding: Float[Tensor, "batch dim"]) -> "Masked":
        rows = (self.states + step_embedding[:, None]).flatten(0, 1)
        queries, keys, values = (part.unflatten(0, self.is_real.shape) for part in block.project(rows, self.rotation))
        if self.memory is not None:
            keys = torch.where(self.is_running[..., None, None], keys, self.memory[0])
            values = torch.where(self.is_running[..., None, None], values, self.memory[1])
        updated = block.update(rows, attend(queries, keys, values, self.is_real)).view_as(self.states)
        states = torch.where(self.is_running[..., None], updated, self.states)
        return replace(self, states=states, memory=(keys, values))

    def keep(self, is_running: Bool[Tensor, " slot"]) -> "Masked":
        return replace(self, is_running=self.is_real & is_running[self.token_slots])

    def dense(self) -> Float[Tensor, "batch token dim"]:
        return self.states
