"""How a block's rows see the other tokens of their inputs."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import final

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from haltwise.model.attention import KV, Queries, attention
from haltwise.model.block import Context, Weigh
from haltwise.model.indexing import take, to_device
from haltwise.model.layout import ActiveSegments
from haltwise.model.positions import offset_bias, rotate_, rotation
from haltwise_runtime.architecture import Unsupported
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Flags, Indices


@final
class RowContext(Context):
    _by_offset: Tensor | None = None

    def __init__(self, active: ActiveSegments, kv: KV, held: Indices, kind: str) -> None:
        """`held` are the tokens behind the rows of `kv`, which comes from a store of this `kind`."""
        self._active, self._layout, self._kv, self._held, self._kind = active, active.layout, kv, held, kind

    def attend(
        self, queries: Float[Tensor, "row dim"], heads: int, *, is_rotated: bool = False, weigh: Weigh | None = None
    ) -> Float[Tensor, "row dim"]:
        active, layout, kv = self._active, self._layout, self._kv
        if self._by_offset is not None:
            weigh = partial(self._weigh_offsets, self._by_offset, weigh)
        if is_rotated and layout.tokens.part is not None:
            weigh = partial(self._weigh_parts, layout.tokens.part.flatten(), queries, heads, weigh)
        turns = None if kv.turns is None or layout.turns is None else layout.turns[active.tokens]
        if layout.log_counts is not None:
            kv = kv._replace(log_weight=layout.log_counts[self._held] + (0 if kv.log_weight is None else kv.log_weight))
        return attention(Queries(queries, active.index, turns, layout.tokens.reach), kv, heads, weigh)

    def _biased(self, by_offset: Float[Tensor, "head offset"]) -> Context:
        tokens = self._layout.tokens
        if tokens.written or tokens.part is not None or tokens.positions.shape[2] != 1:
            raise HaltwiseError("core.bias_reach is for one sequence: not for a grid, fused parts or written tokens.")
        (biased := copy(self))._by_offset = by_offset
        return biased

    def _weigh_offsets(self, by_offset: Tensor, weigh: Weigh | None, scores: Tensor) -> Tensor:
        """A merged key lies where its host does."""
        layout, sides = self._layout, ((self._active.tokens, self._active.index), (self._held, self._kv.index))
        places = (
            index.pad(take(layout.tokens.positions.flatten(0, 1), layout.cells[own]), 1)[..., 0] for own, index in sides
        )
        scores = scores + offset_bias(by_offset, *places)
        return weigh(scores) if weigh else scores.softmax(dim=3)

    def _weigh_parts(self, parts: Tensor, queries: Tensor, heads: int, weigh: Weigh | None, within: Tensor) -> Tensor:
        """Positions mean nothing between the parts of a fused input, so there the rotation is undone."""
        dim, layout, unturned, owners = queries.shape[1], self._layout, [], []
        sides = (queries, self._active.tokens, self._active.index), (self._kv.rows[:, :dim], self._held, self._kv.index)
        for rows, tokens, index in sides:
            cells, plain = layout.cells[tokens], rows.clone()
            rotate_(plain, rotation(-take(layout.tokens.positions.flatten(0, 1), cells), dim // heads))
            unturned.append(index.pad(plain, heads, dim // heads).transpose(1, 2))
            owners.append(index.pad(take(parts, cells), 1)[:, None])
        across = unturned[0] @ unturned[1].mT * (dim // heads) ** -0.5
        scores = torch.where((owners[0] == owners[1].mT) | within.isneginf(), within, across)
        return weigh(scores) if weigh else scores.softmax(dim=3)

    def neighbours(self, offsets: Sequence[int] | Sequence[Sequence[int]]) -> Float[Tensor, "row offset channel"]:
        tokens, cells = self._layout.tokens, self._held_cells()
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
        order = np.lexsort((cells, keys[cells]))
        known, wanted = keys[cells][order], keys[self._layout.cells[self._active.tokens]][:, None] + moves @ units[1:]
        found = known.searchsorted(wanted).clip(max=len(known) - 1)
        return self._take(order[found], known[found] == wanted)

    def sequences(self) -> tuple[Float[Tensor, "input token channel"], Int[Tensor, " input"]]:
        index = self._kv.index
        return self._take(self._held_cells().argsort()[index.rows], index.is_real), torch.from_numpy(index.lengths)

    def rows(self, sequences: Float[Tensor, "input token channel"]) -> Float[Tensor, "row channel"]:
        found = np.sort(self._held_cells()).searchsorted(self._layout.cells[self._active.tokens])
        inputs, places = self._kv.index.is_real.nonzero()
        return take(sequences.flatten(0, 1), inputs[found] * sequences.shape[1] + places[found])

    def _held_cells(self) -> Indices:
        if self._layout.turns is not None:
            raise HaltwiseError(
                "this block would show written tokens their future. A block that writes can only attend."
            )
        if self._kind != "keep":
            raise Unsupported(f"this block reads its neighbours, so it needs core.store=keep, not {self._kind}.")
        return self._layout.cells[self._held]

    def _take(self, rows: Indices, is_there: Flags) -> Tensor:
        taken = take(self._kv.rows, rows.ravel()).view(*rows.shape, -1)
        return taken.masked_fill(to_device(~is_there, taken)[..., None], 0)
