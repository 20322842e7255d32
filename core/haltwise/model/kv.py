"""Where keys and values are held between steps. A store's kind says what others see of a halted segment."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltwise.model.attention import KV
from haltwise.model.indexing import PaddedIndex, put, stacked, take
from haltwise.model.layout import ActiveSegments, Layout
from haltwise_runtime.indexing import Flags, Indices, as_bias, starts_of

_NEVER = 2**62  # The turn of a key that is not there.
_SPARE_COLUMNS = 32


class KVStore(ABC):
    """Holds a row for each of `tokens`, which rise. Each method returns the store as it then is."""

    kind: ClassVar[str]

    def __init__(self, tokens: Indices, rows: Tensor | None = None) -> None:
        self.tokens = tokens
        self.rows = rows  # `None` where the next step will write them all.
        self.hosts: Indices | None = None  # Once any have merged: for each token of the batch, the one that it now is.

    def write(self, tokens: Indices, kv: Float[Tensor, "row channel"], step: int) -> "KVStore":
        if len(tokens) == len(self.tokens):
            return self._holding(self.tokens, kv)
        assert self.rows is not None
        return self._holding(self.tokens, put(self.rows, self.tokens.searchsorted(tokens), kv))

    def merge(self, active: ActiveSegments, stays: Flags, rows: Tensor, reads: Tensor) -> tuple[Tensor, "KVStore"]:
        """Before those rows halt that do not stay. Returns the rows with whatever they take over from them."""
        return rows, self

    @abstractmethod
    def retire(self, active: ActiveSegments) -> "KVStore":
        """After some segments have halted, and left these."""

    def view(self, active: ActiveSegments, step: int) -> KV:
        """What each running input's queries see."""
        assert self.rows is not None
        layout, index = active.layout, active.index
        if len(self.tokens) > len(active.tokens):
            index = PaddedIndex(np.bincount(layout.inputs[self.tokens])[active.running])
        return KV(self.rows, index, None, None if layout.turns is None else layout.turns[self.tokens])

    def select(self, chosen: Flags) -> "KVStore":
        """By a flag for each token of the batch."""
        held = chosen[self.tokens].nonzero()[0]
        rows = None if self.rows is None else take(self.rows, held)
        store = self._holding((numbers := chosen.cumsum() - 1)[self.tokens[held]], rows)
        store.hosts = None if self.hosts is None else numbers[self.hosts[chosen]]
        return store

    def concat(self, stores: Sequence["KVStore"], lengths: Sequence[int]) -> "KVStore":
        """`lengths` counts the tokens of each store's batch."""
        parts = list(zip(stores, starts_of(np.array(lengths)), lengths, strict=True))
        tokens = [each.tokens + first for each, first, _ in parts]
        store = self._holding(np.concatenate(tokens), stacked([each.rows for each in stores], list(map(len, tokens))))
        if any(each.hosts is not None for each in stores):
            store.hosts = np.concatenate([each._all_hosts(length) + first for each, first, length in parts])
        return store

    def counts(self, active: ActiveSegments) -> Indices:
        """How many tokens each running row stands for."""
        length = len(active.layout.cells)
        return np.bincount(self._all_hosts(length), minlength=length)[active.tokens]

    def _all_hosts(self, length: int) -> Indices:
        return np.arange(length) if self.hosts is None else self.hosts

    def _rehosted(self, active: ActiveSegments, guests: Indices, hosts: Indices) -> "KVStore":
        """With the tokens of some rows moved to other rows."""
        moves, store = np.arange(len(active.layout.cells)), self._holding(self.tokens, self.rows)
        moves[active.tokens[guests]] = active.tokens[hosts]
        store.hosts = moves[self._all_hosts(len(moves))] if len(guests) else self.hosts
        return store

    def _holding(self, tokens: Indices, rows: Tensor | None) -> "KVStore":
        store = object.__new__(type(self))
        store.__dict__.update(self.__dict__, tokens=tokens, rows=rows)
        return store


@final
class KeepStore(KVStore):
    """Others go on attending to the keys and values of a segment's last step."""

    kind = "keep"

    def retire(self, active: ActiveSegments) -> "KVStore":
        held = active.counts[active.layout.inputs[self.tokens]].nonzero()[0]
        if len(held) == len(active.tokens):
            return self._holding(active.tokens, None)
        assert self.rows is not None
        return self if len(held) == len(self.tokens) else self._holding(self.tokens[held], take(self.rows, held))


@final
class HideStore(KVStore):
    """Others see nothing of a halted segment."""

    kind = "hide"

    def retire(self, active: ActiveSegments) -> "KVStore":
        return self._holding(active.tokens, None)


@final
class KVCache:
    """All that has been written so far: a slot for each step, input and token."""

    def __init__(self, steps: int, inputs: int) -> None:
        self.steps, self.lengths = steps, np.zeros(inputs, np.int64)
        self.turns, self._slots = np.full((inputs, 0), _NEVER), torch.empty(0)

    def admit(self, inputs: Indices, turns: Indices) -> Indices:
        """The columns of new tokens, whose `inputs` rise."""
        columns: Indices = self.lengths[inputs] + np.arange(len(inputs)) - inputs.searchsorted(inputs)
        if (needed := int(columns.max()) + 1) > (width := self.turns.shape[1]):
            more = max(needed + _SPARE_COLUMNS - width, width)
            self.turns = np.pad(self.turns, ((0, 0), (0, more)), constant_values=_NEVER)
        self.turns[inputs, columns] = turns
        self.lengths += np.bincount(inputs, minlength=len(self.lengths))
        return columns

    def write(self, step: int, cells: Indices, kv: Float[Tensor, "row channel"]) -> None:
        """Into this step's slots and all deeper ones, so a token that halts has already filled those."""
        if self._slots.shape[1:3] != self.turns.shape:
            earlier, self._slots = self._slots, kv.new_zeros(self.steps, *self.turns.shape, kv.shape[1])
            if earlier.numel():
                self._slots[:, :, : earlier.shape[2]] = earlier
        put(self._slots.flatten(1, 2)[step - 1 :], cells, kv)

    def read(self, step: int, inputs: Indices, columns: slice) -> Float[Tensor, "input column channel"]:
        first, last = int(inputs[0]), int(inputs[-1])
        if last - first == len(inputs) - 1:
            return self._slots[step - 1, first : last + 1, columns]
        return take(self._slots[step - 1, :, columns], inputs)


@final
class CausalStore(KVStore):
    """New tokens attend to what earlier ones wrote to a cache at the same step, however deep those went."""

    kind = "causal"

    def __init__(self, cache: KVCache, layout: Layout, inputs: Indices, written: Indices) -> None:
        """`inputs` are the batch's own among the cache's, and `written` counts the tokens that each has written."""
        super().__init__(np.arange(len(layout.cells)))
        assert layout.turns is not None
        turns, reach = layout.turns + written[layout.inputs], layout.tokens.reach
        columns = cache.admit(inputs[layout.inputs], turns)
        since = 0 if reach is None or written.min() < reach else int(columns.min()) - reach + 1
        self._cache, self._inputs, self._columns = cache, inputs, slice(since, int(columns.max()) + 1)
        self._cells = inputs[layout.inputs] * cache.turns.shape[1] + columns
        seen = cache.turns[inputs, self._columns]
        self._turns, self._log_weight = seen if layout.width > 1 else None, None
        if layout.width == 1:  # With one query an input, what it sees is the same at every step.
            is_visible = (seen <= turns[:, None]) & (seen > turns[:, None] - (reach or _NEVER))
            self._log_weight = None if is_visible.all() else as_bias(is_visible)

    def write(self, tokens: Indices, kv: Float[Tensor, "row channel"], step: int) -> "KVStore":
        self._cache.write(step, self._cells[tokens], kv)
        return self

    def retire(self, active: ActiveSegments) -> "KVStore":
        return self

    def view(self, active: ActiveSegments, step: int) -> KV:
        rows = self._cache.read(step, self._inputs[active.running], self._columns)
        return KV(
            rows,
            PaddedIndex(np.full(*rows.shape[:2])),
            None if self._log_weight is None else self._log_weight[active.running].ravel(),
            None if self._turns is None else self._turns[active.running].ravel(),
        )
