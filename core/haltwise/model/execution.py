"""One pass through a block, in two ways that give one result: packed, and masked as its reference."""

from typing import final

import numpy as np
import torch
from torch import Tensor

from haltwise.model.attention import KV
from haltwise.model.block import Block
from haltwise.model.context import RowContext
from haltwise.model.exits import Exits
from haltwise.model.indexing import put, take, to_device
from haltwise.model.kv import KVStore
from haltwise.model.layout import ActiveSegments
from haltwise.model.merging import choose_hosts
from haltwise.model.state import State
from haltwise_runtime.indexing import Flags, Indices, as_bias


def packed_pass(block: Block, drift: Exits, state: State, changes_block: Flags | None) -> tuple[Tensor, KVStore]:
    """Only running tokens are rows, so padding and halted segments cost no time. `changes_block` is by input."""
    active, store = state.active, state.store if changes_block is None else renewed(block, drift, state, changes_block)
    rows = state.embedded(state.rows, active.tokens)
    if (needed := state.needed_rows()) is not None:
        return _last_pass(block, state._replace(store=store), rows, needed)
    queries, kv = block.project(rows, state.rotation(active.tokens))
    store = store.write(active.tokens, kv, state.step)
    context = RowContext(active, store.view(active, state.step), store.tokens, store.kind)
    return block.update(rows, queries, context), store


def _last_pass(block: Block, state: State, rows: Tensor, needed: Indices) -> tuple[Tensor, KVStore]:
    """All rows give their keys, but only those that will be read go on through the block."""
    active = state.active
    store = state.store.write(active.tokens, block._kv(rows, state.rotation(active.tokens)), state.step)
    asking, rows = ActiveSegments(state.layout, active.table, active.tokens[needed], None), take(rows, needed)
    queries, _ = block.project(rows, state.rotation(asking.tokens))
    context = RowContext(asking, store.view(active, state.step), store.tokens, store.kind)
    return put(state.rows.clone(), needed, block.update(rows, queries, context)), store


def renewed(block: Block, drift: Exits, state: State, changes_block: Flags) -> KVStore:
    """One block's keys are of no use to another, so halted tokens that are still seen project their final states."""
    store, is_stale = state.store, changes_block[state.layout.inputs]
    is_stale[state.active.tokens] = False
    if not len(stale := store.tokens[is_stale[store.tokens]]):
        return store
    rows = state.embedded(_drifted(drift, state, state.hidden(stale), stale), stale)
    return store.write(stale, block._kv(rows, state.rotation(stale)), state.step)


def _drifted(drift: Exits, state: State, rows: Tensor, tokens: Indices) -> Tensor:
    """As they would be had they not halted. One that took the last step is exact already."""
    if not drift.steps:
        return rows
    inputs = state.layout.inputs[tokens]
    depths, steps = state.depths[inputs, state.layout.segments[tokens]], state.steps[inputs]
    moved: Tensor = drift(rows, np.where(depths < steps - 1, steps - 2, 0))
    return moved


@final
class MaskedStore(KVStore):
    """Holds every token's row to the end. A hidden token is masked, and a merged one goes on as a copy of its host."""

    def __init__(self, tokens: Indices, kind: str) -> None:
        super().__init__(tokens)
        self.imitated = kind

    def merge(self, active: ActiveSegments, stays: Flags, rows: Tensor, reads: Tensor) -> tuple[Tensor, KVStore]:
        if self.imitated != "merge":
            return rows, self
        store = self._rehosted(active, *choose_hosts(active, stays, reads))
        before, after = (each._all_hosts(len(self.tokens)) for each in (self, store))
        is_running = np.isin(before, active.tokens)
        copies = take(rows, active.tokens.searchsorted(before[is_running]))
        groups = to_device(active.tokens.searchsorted(after[is_running])[:, None], rows).expand_as(copies)
        return rows.scatter_reduce(0, groups, copies, "mean", include_self=False), store

    def retire(self, active: ActiveSegments) -> KVStore:
        return self


def masked_pass(block: Block, drift: Exits, state: State, changes_block: Flags | None) -> tuple[Tensor, KVStore]:
    """Computes every token, and throws away what had halted."""
    layout, store, everyone = state.layout, state.store, ActiveSegments.of(state.layout)
    assert isinstance(store, MaskedStore)
    is_running = np.isin(everyone.tokens, state.active.tokens)
    hidden = state.hidden()
    hidden = torch.where(
        to_device(is_running[:, None], hidden), hidden, _drifted(drift, state, hidden, everyone.tokens)
    )
    rows = state.embedded(hidden, everyone.tokens)
    queries, kv = block.project(rows, state.rotations)
    if store.rows is not None:
        is_fresh = is_running if changes_block is None else is_running | changes_block[layout.inputs]
        kv = torch.where(to_device(is_fresh[:, None], kv), kv, store.rows)
    seen, held = (kv, store.tokens) if store.hosts is None else (take(kv, store.hosts), store.hosts)
    is_over = state.active.counts[layout.inputs] == 0  # Such an input's queries still need something to see.
    log_weight = as_bias(is_running | is_over) if store.imitated == "hide" else None
    context = RowContext(everyone, KV(seen, everyone.index, log_weight, layout.turns), held, store.imitated)
    return take(block.update(rows, queries, context), state.active.tokens), store.write(store.tokens, kv, state.step)
