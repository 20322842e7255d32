"""Inputs on their way through the core, as three tables that can be cut and joined between any two steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.engine.backend import Array
from haltwise.interfaces.samples import Sample
from haltwise.model.roster import Flags, Indices, to_device


@dataclass(eq=False)
class Job:
    """One input, and how deep it may go."""

    sample: Sample
    cap: int
    threshold: float | None = None
    forced: Sequence[int] | None = None  # A depth for each segment, in place of the rule.


@final
class Cohort:
    """Each table is in order of input. A column that is missing has not been needed yet.

    By input: `steps` taken, `thresholds`, `lengths` in tokens, and `counts` of segments.
    By segment: `sizes`, `limits`, `depths` once halted, `is_running`, and the rule's `memory`.
    By token: `segment`, `positions`, `states`, what is `injected` at each step, its last `offers` and `reads`, and
    under ACT the read-outs `mixed` so far with the sum of their `shares`.
    """

    def __init__(
        self, jobs: Sequence[Job], inputs: dict[str, Array], segments: dict[str, Array], tokens: dict[str, Array]
    ) -> None:
        self.jobs, self.inputs, self.segments, self.tokens = jobs, inputs, segments, tokens

    @classmethod
    def joined(cls, cohorts: Sequence["Cohort"]) -> "Cohort":
        if len(cohorts) == 1:
            return cohorts[0]
        tables = (_joined([getattr(each, name) for each in cohorts]) for name in ("inputs", "segments", "tokens"))
        return cls([job for each in cohorts for job in each.jobs], *tables)

    def part(self, chosen: Flags) -> "Cohort":
        masks = chosen, chosen.repeat(self.inputs["counts"]), chosen.repeat(self.inputs["lengths"])
        tables = zip((self.inputs, self.segments, self.tokens), (each.nonzero()[0] for each in masks), strict=True)
        taken = ({name: take(column, rows) for name, column in table.items()} for table, rows in tables)
        return Cohort(list(compress(self.jobs, chosen)), *taken)

    def split(self, keys: Indices) -> list["Cohort"]:
        """By a number for each input."""
        distinct = set(keys.tolist())
        return [self] if len(distinct) == 1 else [self.part(keys == key) for key in sorted(distinct)]

    @cached_property
    def owners(self) -> Indices:
        """Each token's input."""
        return np.arange(len(self.jobs)).repeat(self.inputs["lengths"])

    @cached_property
    def segment_owners(self) -> Indices:
        return np.arange(len(self.jobs)).repeat(self.inputs["counts"])

    @cached_property
    def slots(self) -> Indices:
        """Each token's row in the table of segments."""
        slots: Indices = starts(self.inputs["counts"])[self.owners] + self.tokens["segment"]
        return slots

    @cached_property
    def lines(self) -> "Lines":
        return Lines(self.inputs["lengths"])


@final
class Lines:
    """Runs of rows, laid out with a line for each. Spare cells repeat a row."""

    def __init__(self, lengths: Indices, firsts: Indices | None = None) -> None:
        columns, self._lengths = np.arange(max(lengths.tolist())), lengths[:, None]
        self.is_real: Flags = columns < self._lengths
        self.grid: Indices = (starts(lengths) if firsts is None else firsts)[:, None] + columns * self.is_real

    @cached_property
    def weights(self) -> NDArray[np.float32]:
        """For a mean."""
        return np.divide(self.is_real, self._lengths, dtype=np.float32)

    @cached_property
    def bias(self) -> NDArray[np.float32]:
        """For attention."""
        return np.where(self.is_real, np.float32(0), np.float32(-np.inf))

    @cached_property
    def cells(self) -> Indices:
        return np.flatnonzero(self.is_real)


def starts(lengths: Indices) -> Indices:
    firsts: Indices = lengths.cumsum() - lengths
    return firsts


def take(column: Array, rows: Indices) -> Array:
    return column.take(rows, 0) if isinstance(column, np.ndarray) else column.index_select(0, to_device(rows, column))


def zeros(like: Array, count: int) -> Array:
    shape = count, *like.shape[1:]
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def on_host(column: Array) -> NDArray[Any]:
    return column if isinstance(column, np.ndarray) else column.numpy(force=True)


def _joined(tables: Sequence[dict[str, Array]]) -> dict[str, Array]:
    joined = {}
    for name, like in {name: column for table in tables for name, column in table.items()}.items():
        parts = [each[name] if name in each else zeros(like, len(next(iter(each.values())))) for each in tables]
        joined[name] = np.concatenate(parts) if isinstance(like, np.ndarray) else torch.cat(parts)
    return joined
