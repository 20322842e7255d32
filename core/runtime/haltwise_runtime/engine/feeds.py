"""The indices that each graph is given. Their names are the graphs' inputs, which `exporting/stages.py` describes.

A feed has them as attributes, and works each out only if a graph asks for it.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.engine.batch import RunningBatch
from haltwise_runtime.engine.sessions import Arrays
from haltwise_runtime.indexing import Flags, Indices, PaddedIndex, as_bias, starts_of
from haltwise_runtime.neighbourhood import neighbours_of


def picked(feed: object, names: Iterable[str]) -> Arrays:
    return {name: getattr(feed, name) for name in names if hasattr(type(feed), name)}


def attention_feed(batch: RunningBatch, asking: Indices, others: Sequence[Indices]) -> Arrays:
    """For tokens that attend to one another and to the `others`, whose keys follow theirs in that order."""
    queries = batch.row_index if asking is batch.rows else PaddedIndex(np.bincount(batch.owners[asking]))
    seen, index, keys = asking, queries, queries.rows
    if any(map(len, others)):
        seen = np.concatenate([asking, *others])
        index = PaddedIndex(np.bincount(batch.owners[seen]))
        keys = seen.argsort()[index.rows]
    bias = as_bias(index.is_real)
    if "to_host" in batch.tokens:
        bias += np.log(batch.host_sizes[seen], dtype=np.float32)[keys]
    if "counts" in batch.tokens:
        bias += np.log(batch.tokens["counts"][seen], dtype=np.float32)[keys]
    # A lone query takes another kernel, which rounds otherwise. In int8 that last bit would grow into the answer.
    grid, back = (queries.rows, queries.cells) if queries.width > 1 else (queries.rows.repeat(2, 1), 2 * queries.cells)
    return {"keys": keys, "key_bias": bias, "queries": grid, "back": back}


@final
class GateFeed:
    """The gate's `reads` are those of the running tokens, and then the `settled` ones of the others."""

    def __init__(self, batch: RunningBatch, windows: Sequence[int]) -> None:
        self._batch, self._windows = batch, windows

    @property
    def grid(self) -> Indices:
        batch = self._batch
        if len(batch.rows) == batch.token_count:
            return batch.index.rows
        places: Indices = (~batch.is_row).argsort(kind="stable").argsort()[batch.hosts]
        return places[batch.index.rows]

    @property
    def grid_weights(self) -> NDArray[np.float32]:
        return _mean_weights(self._batch.index)

    @cached_property
    def _is_member(self) -> Flags:
        """In order of segment. A pinned token runs on after its segment has halted."""
        batch = self._batch
        is_member: Flags = batch.segments["is_running"][batch.slots[batch.rows[batch.by_segment]]]
        return is_member

    @cached_property
    def order(self) -> Indices:
        return self._batch.by_segment[self._is_member]

    @property
    def inputs(self) -> Indices:
        return self._batch.running_owners

    @property
    def segments(self) -> Indices:
        return self._batch.running - starts_of(self._batch.inputs["counts"])[self.inputs]

    @cached_property
    def running_sizes(self) -> Indices:
        sizes: Indices = self._batch.segments["sizes"][self._batch.running]
        return sizes

    @cached_property
    def _members(self) -> PaddedIndex:
        return PaddedIndex(self.running_sizes)

    @property
    def members(self) -> Indices:
        return self._members.rows

    @property
    def member_weights(self) -> NDArray[np.float32]:
        return _mean_weights(self._members)

    @property
    def is_read(self) -> Any:
        return self._batch.tokens["is_read"][self._batch.rows[self.order]]

    @property
    def corners(self) -> Any:
        return self._batch.segments["corners"][self._batch.running]

    @property
    def neighbours(self) -> Indices:
        ranks = self._batch.segments["ranks"][self._batch.running]
        found = [neighbours_of(self.inputs, ranks, window) for window in self._windows]
        width = max(1, *(each.shape[1] for each in found))
        return np.stack([np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=-1) for each in found])

    @cached_property
    def peers(self) -> Indices:
        return self._batch.by_segment[self._batch.row_index.rows]

    @property
    def peer_sizes(self) -> NDArray[np.float32]:
        batch = self._batch
        return np.multiply(batch.host_sizes[batch.rows[self.peers]], batch.row_index.is_real, dtype=np.float32)

    @property
    def is_free(self) -> Flags:
        return self._batch.is_free[self._batch.rows[self.peers]] & self._batch.row_index.is_real

    @property
    def cells(self) -> Indices:
        return self._batch.row_index.cells[self._is_member]

    @property
    def lengths(self) -> Any:
        return self._batch.inputs["lengths"]

    @property
    def is_segment(self) -> Any:
        index = PaddedIndex(self._batch.inputs["counts"])
        return (self._batch.segments["sizes"][index.rows] > 0) & index.is_real


@final
class HeadFeed:
    def __init__(self, batch: RunningBatch, is_done: Flags | None) -> None:
        """For the inputs that are done, or all."""
        lengths = batch.inputs["lengths"]
        self._index = batch.index if is_done is None else PaddedIndex(lengths[is_done], starts_of(lengths)[is_done])
        self._batch, self._chosen = batch, slice(None) if is_done is None else is_done

    @property
    def grid(self) -> Indices:
        return self._index.rows

    @property
    def grid_weights(self) -> NDArray[np.float32]:
        return _mean_weights(self._index)

    @property
    def is_padding(self) -> Flags:
        return ~self._index.is_real

    @property
    def is_passed(self) -> Any:
        return ~self._batch.tokens["is_read"][self.grid]

    @property
    def counts(self) -> Any:
        tokens = self._batch.tokens
        return (tokens["counts"][self.grid] if "counts" in tokens else 1) * self._index.is_real

    @property
    def segment(self) -> Any:
        return self._batch.tokens["segment"][self.grid] * self._index.is_real

    @property
    def places(self) -> Any:
        return self._batch.tokens["positions"][self.grid]

    @property
    def sizes(self) -> Any:
        return self._by_segment("sizes")

    @property
    def depths(self) -> Any:
        return self._by_segment("depths")

    def _by_segment(self, name: str) -> Any:
        counts = self._batch.inputs["counts"]
        index = PaddedIndex(counts[self._chosen], starts_of(counts)[self._chosen])
        return self._batch.segments[name][index.rows] * index.is_real


def _mean_weights(index: PaddedIndex) -> NDArray[np.float32]:
    return np.divide(index.is_real, index.lengths[:, None], dtype=np.float32)
