"""Inputs on their way through an export."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import compress
from typing import final

import numpy as np

from haltwise_runtime.engine.sessions import Array, Arrays
from haltwise_runtime.indexing import Flags, Indices, PaddedIndex, starts_of
from haltwise_runtime.policy import Request


@final
class RunningBatch:
    """Three tables that can be cut and joined between any two steps.

    Each is in order of input. A column that is missing has not been needed yet, and counts as zeros.

    By input: `steps` taken, `caps`, the `bars` that scores must reach, `lengths` in tokens, and `counts` of segments.
    By segment: `sizes`, `limits`, `depths` once halted, `is_running`, `corners`, `ranks`, and the rule's `memory`.
    By token: `segment`, `positions`, `is_pinned`, `is_read`, the `counts` of stand-ins, `states`, what is `injected` at
    each step, its last `kv` and `reads`, the offset `to_host` once it has merged, and under ACT the read-outs `mixed`
    so far with the sum of their `shares`.

    What it works out from them holds until a segment halts. Then `refreshed` takes its place.
    """

    def __init__(self, requests: Sequence[Request], inputs: Arrays, segments: Arrays, tokens: Arrays) -> None:
        self.requests, self.inputs, self.segments, self.tokens = requests, inputs, segments, tokens
        self.feeds: dict[str, Arrays] = {}  # By stage, the indices that its graph is given.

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

    def begun(self, requests: Sequence[Request], tokens: Arrays) -> "RunningBatch":
        """A copy of a batch that has taken no step, with these columns. The two share what they work out."""
        _ = self.rows, self.running_owners
        batch = copy(self)
        batch.requests, batch.tokens = requests, self.tokens | tokens
        batch.inputs = self.inputs | {"steps": self.inputs["steps"].copy()}
        batch.segments = self.segments | {name: self.segments[name].copy() for name in ("depths", "is_running")}
        return batch

    def refreshed(self) -> "RunningBatch":
        return RunningBatch(self.requests, self.inputs, self.segments, self.tokens)

    def put(self, name: str, rows: Indices, values: Array) -> None:
        """Into a column of the tokens, at rows that rise."""
        if len(rows) == self.token_count:
            self.tokens[name] = values
            return
        if name not in self.tokens:
            self.tokens[name] = zeros(values, self.token_count)
        self.tokens[name][rows] = values

    @property
    def token_count(self) -> int:
        return len(self.tokens["segment"])

    @cached_property
    def index(self) -> PaddedIndex:
        return PaddedIndex(self.inputs["lengths"])

    @cached_property
    def owners(self) -> Indices:
        """Each token's input."""
        return np.arange(len(self.inputs["steps"])).repeat(self.inputs["lengths"])

    @property
    def columns(self) -> Indices:
        """Each token's place in its input."""
        columns: Indices = np.arange(self.token_count) - starts_of(self.inputs["lengths"])[self.owners]
        return columns

    @cached_property
    def slots(self) -> Indices:
        """Each token's row in the table of segments."""
        slots: Indices = starts_of(self.inputs["counts"])[self.owners] + self.tokens["segment"]
        return slots

    @cached_property
    def hosts(self) -> Indices:
        """The token that each now is."""
        hosts: Indices = np.arange(self.token_count) + self.tokens.get("to_host", 0)
        return hosts

    @cached_property
    def host_sizes(self) -> Indices:
        """How many tokens each stands for."""
        return np.bincount(self.hosts, minlength=self.token_count)

    @cached_property
    def segment_owners(self) -> Indices:
        return np.arange(len(self.inputs["steps"])).repeat(self.inputs["counts"])

    @cached_property
    def running(self) -> Indices:
        """The running segments."""
        running: Indices = self.segments["is_running"].nonzero()[0]
        return running

    @cached_property
    def running_owners(self) -> Indices:
        return self.segment_owners[self.running]

    @cached_property
    def is_row(self) -> Flags:
        """By token: whether it runs."""
        is_row: Flags = self.segments["is_running"][self.slots] | self.tokens.get("is_pinned", False)
        return is_row

    @cached_property
    def rows(self) -> Indices:
        """The running tokens."""
        return self.is_row.nonzero()[0] if np.count_nonzero(self.segments["depths"]) else np.arange(self.token_count)

    @cached_property
    def by_segment(self) -> Indices:
        """The places among `rows`, in order of segment."""
        return self.slots[self.rows].argsort(kind="stable")

    @cached_property
    def row_index(self) -> PaddedIndex:
        is_whole = len(self.rows) == self.token_count
        return self.index if is_whole else PaddedIndex(np.bincount(self.owners[self.rows]))

    @cached_property
    def is_free(self) -> Flags:
        """By token: whether it halts with its own segment."""
        is_free: Flags = ~self.tokens.get("is_pinned", np.zeros(self.token_count, np.bool_))
        return is_free


def zeros(like: Array, count: int) -> Array:
    return np.zeros((count, *like.shape[1:]), like.dtype)


def _joined(tables: Sequence[Arrays]) -> Arrays:
    likes = {name: column for table in tables for name, column in table.items()}
    return {
        name: np.concatenate([e[name] if name in e else zeros(like, len(next(iter(e.values())))) for e in tables])
        for name, like in likes.items()
    }
