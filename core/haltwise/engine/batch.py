"""Inputs on their way through an export, and what each graph is fed from them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from types import SimpleNamespace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise.engine.sessions import Array
from haltwise.interfaces.policy import Request
from haltwise.model.indexing import Flags, Indices, PaddedIndex, as_bias, starts_of


@final
class RunningBatch:
    """Three tables that can be cut and joined between any two steps.

    Each is in order of input. A column that is missing has not been needed yet.

    By input: `steps` taken, `thresholds`, `lengths` in tokens, and `counts` of segments.
    By segment: `sizes`, `limits`, `depths` once halted, `is_running`, and the rule's `memory`.
    By token: `segment`, `positions`, `is_pinned`, `states`, what is `injected` at each step, its last `kv` and
    `reads`, and under ACT the read-outs `mixed` so far with the sum of their `shares`.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        inputs: dict[str, Array],
        segments: dict[str, Array],
        tokens: dict[str, Array],
    ) -> None:
        self.requests, self.inputs, self.segments, self.tokens = requests, inputs, segments, tokens

    @classmethod
    def concat(cls, batches: Sequence["RunningBatch"]) -> "RunningBatch":
        if len(batches) == 1:
            return batches[0]
        tables = (_joined([getattr(each, name) for each in batches]) for name in ("inputs", "segments", "tokens"))
        return cls([request for each in batches for request in each.requests], *tables)

    def select(self, chosen: Flags) -> "RunningBatch":
        masks = chosen, chosen.repeat(self.inputs["counts"]), chosen.repeat(self.inputs["lengths"])
        tables = zip((self.inputs, self.segments, self.tokens), (each.nonzero()[0] for each in masks), strict=True)
        taken = ({name: column.take(rows, 0) for name, column in table.items()} for table, rows in tables)
        return RunningBatch(list(compress(self.requests, chosen)), *taken)

    def split(self, keys: Indices) -> list["RunningBatch"]:
        """By a number for each input."""
        distinct = set(keys.tolist())
        return [self] if len(distinct) == 1 else [self.select(keys == key) for key in sorted(distinct)]

    @property
    def token_count(self) -> int:
        return len(self.owners)

    @cached_property
    def owners(self) -> Indices:
        """Each token's input."""
        return np.arange(len(self.requests)).repeat(self.inputs["lengths"])

    @cached_property
    def segment_owners(self) -> Indices:
        return np.arange(len(self.requests)).repeat(self.inputs["counts"])

    @cached_property
    def slots(self) -> Indices:
        """Each token's row in the table of segments."""
        slots: Indices = starts_of(self.inputs["counts"])[self.owners] + self.tokens["segment"]
        return slots

    @cached_property
    def index(self) -> "PaddedIndex":
        return PaddedIndex(self.inputs["lengths"])


def mean_weights(index: PaddedIndex) -> NDArray[np.float32]:
    return np.divide(index.is_real, index.lengths[:, None], dtype=np.float32)


def zeros(like: Array, count: int) -> Array:
    return np.zeros((count, *like.shape[1:]), like.dtype)


def _joined(tables: Sequence[dict[str, Array]]) -> dict[str, Array]:
    likes = {name: column for table in tables for name, column in table.items()}
    return {
        name: np.concatenate([e[name] if name in e else zeros(like, len(next(iter(e.values())))) for e in tables])
        for name, like in likes.items()
    }


def step_feed(
    rows: Array, positions: Array, kept: Array, keys: Indices, every: PaddedIndex, running: PaddedIndex
) -> object:
    """A feed has the inputs of a graph as attributes. The others work an index out only if the graph asks for it."""
    return SimpleNamespace(
        rows=rows,
        positions=positions,
        kept=kept,
        keys=keys,
        key_bias=as_bias(every.is_real),
        queries=running.rows,
        back=running.cells,
    )


@final
class GateFeed:
    def __init__(self, batch: RunningBatch, reads: Array, running: Indices) -> None:
        """`running` are rows of the table of segments."""
        self._batch, self._running, self.reads = batch, running, reads
        self.grid, self.grid_weights = batch.index.rows, mean_weights(batch.index)
        self.inputs = batch.segment_owners[running]

    @property
    def steps(self) -> NDArray[np.float32]:
        steps: NDArray[np.float32] = self._batch.inputs["steps"][:, None].astype(np.float32)
        return steps

    @property
    def order(self) -> Indices:
        slots = self._batch.slots
        order = slots.argsort(kind="stable")
        return order.compress(self._batch.segments["is_running"][slots[order]])

    @cached_property
    def running_sizes(self) -> Indices:
        sizes: Indices = self._batch.segments["sizes"][self._running]
        return sizes

    @cached_property
    def _members(self) -> PaddedIndex:
        return PaddedIndex(self.running_sizes)

    @property
    def members(self) -> Indices:
        return self._members.rows

    @property
    def member_weights(self) -> NDArray[np.float32]:
        return mean_weights(self._members)

    @property
    def segments(self) -> Indices:
        return self._running - starts_of(self._batch.inputs["counts"])[self.inputs]

    @property
    def memory(self) -> Array:
        """`None` until the rule has kept something."""
        segments = self._batch.segments
        return segments["memory"][self._running] if "memory" in segments else None


@final
class HeadFeed:
    def __init__(self, batch: RunningBatch, reads: Array, is_done: Flags | None) -> None:
        """For the inputs that are done, or all."""
        lengths = batch.inputs["lengths"]
        self._index = batch.index if is_done is None else PaddedIndex(lengths[is_done], starts_of(lengths)[is_done])
        self._batch, self._chosen = batch, slice(None) if is_done is None else is_done
        self.reads, self.grid = reads, self._index.rows

    @property
    def grid_weights(self) -> NDArray[np.float32]:
        return mean_weights(self._index)

    @property
    def is_padding(self) -> Flags:
        return ~self._index.is_real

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
