"""The inputs of the stages, by name. An index is worked out only if a graph asks for it."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise.engine.backend import Array
from haltwise.engine.cohort import Cohort, Lines, starts
from haltwise.model.roster import Flags, Indices


def step_feed(rows: Array, positions: Array, kept: Array, keys: Indices, every: Lines, running: Lines) -> object:
    return SimpleNamespace(
        rows=rows,
        positions=positions,
        kept=kept,
        keys=keys,
        key_bias=every.bias,
        queries=running.grid,
        back=running.cells,
    )


@final
class GateFeed:
    def __init__(self, cohort: Cohort, reads: Array, running: Indices) -> None:
        """`running` are rows of the table of segments."""
        self._cohort, self._running, self.reads = cohort, running, reads
        self.grid, self.grid_weights = cohort.lines.grid, cohort.lines.weights
        self.inputs = cohort.segment_owners[running]

    @property
    def steps(self) -> NDArray[np.float32]:
        steps: NDArray[np.float32] = self._cohort.inputs["steps"][:, None].astype(np.float32)
        return steps

    @property
    def order(self) -> Indices:
        slots = self._cohort.slots
        order = slots.argsort(kind="stable")
        return order.compress(self._cohort.segments["is_running"][slots[order]])

    @cached_property
    def running_sizes(self) -> Indices:
        sizes: Indices = self._cohort.segments["sizes"][self._running]
        return sizes

    @cached_property
    def _members(self) -> Lines:
        return Lines(self.running_sizes)

    @property
    def members(self) -> Indices:
        return self._members.grid

    @property
    def member_weights(self) -> NDArray[np.float32]:
        return self._members.weights

    @property
    def segments(self) -> Indices:
        return self._running - starts(self._cohort.inputs["counts"])[self.inputs]

    @property
    def memory(self) -> Array:
        """`None` until the rule has kept something."""
        segments = self._cohort.segments
        return segments["memory"][self._running] if "memory" in segments else None


@final
class HeadFeed:
    def __init__(self, cohort: Cohort, reads: Array, is_done: Flags | None) -> None:
        """For the inputs that are done, or all."""
        lengths = cohort.inputs["lengths"]
        self._lines = cohort.lines if is_done is None else Lines(lengths[is_done], starts(lengths)[is_done])
        self._cohort, self._chosen = cohort, slice(None) if is_done is None else is_done
        self.reads, self.grid = reads, self._lines.grid

    @property
    def grid_weights(self) -> NDArray[np.float32]:
        return self._lines.weights

    @property
    def is_padding(self) -> Flags:
        return ~self._lines.is_real

    @property
    def segment(self) -> Any:
        return self._cohort.tokens["segment"][self.grid] * self._lines.is_real

    @property
    def places(self) -> Any:
        return self._cohort.tokens["positions"][self.grid]

    @property
    def sizes(self) -> Any:
        return self._by_segment("sizes")

    @property
    def depths(self) -> Any:
        return self._by_segment("depths")

    def _by_segment(self, name: str) -> Any:
        counts = self._cohort.inputs["counts"]
        lines = Lines(counts[self._chosen], starts(counts)[self._chosen])
        return self._cohort.segments[name][lines.grid] * lines.is_real
