"""What the core asks after each step: which segments have had enough?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, final

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import NDArray
from torch import Tensor

from haltwise.model.indexing import take, to_device
from haltwise.model.kv import KVStore
from haltwise.model.layout import ActiveSegments
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Flags
from haltwise_runtime.neighbourhood import neighbours_of
from haltwise_runtime.policy import on_scale


@final
@dataclass(frozen=True)
class Running:
    """The segments that took the latest step, as a stop rule sees them."""

    inputs: Int[Tensor, " running"]  # The input that each belongs to.
    segments: Int[Tensor, " running"]  # Its id within that input.
    means: Float[Tensor, "running dim"]  # Its mean read-out.
    pooled: Float[Tensor, "batch pooled"]  # Each input's pooled read-out, halted segments included.
    step: int  # The steps that they have taken.
    tokens: Float[Tensor, "row dim"]  # The read-out of each of their tokens.
    average: Callable[[Tensor], Tensor]  # From a row for each of those tokens to a mean for each segment.
    sizes: Int[Tensor, " running"]  # How many of those tokens each has.
    memory: Tensor | None = None  # Their rows of what the rule kept in its last `Scores`.
    _steps: Float[Tensor, "batch 1"] | None = None  # In place of `step`, for a rule that takes mixed steps.
    _surroundings: "Surroundings | None" = None

    @property
    def positions(self) -> Float[Tensor, "running axis"]:
        """Where each begins, in the positions of the tokens. One that lies nowhere in its input is at infinity."""
        return self._known.corners

    def neighbours(self, window: int = 1) -> Int[Tensor, "running neighbour"]:
        """For each, the running segments within `window` segments along each axis, by their row here, and then -1."""
        return self._known.neighbours(window)

    @property
    def _own_steps(self) -> Int[Tensor, " running"]:
        return 0 * self.sizes + self.step if self._steps is None else self._steps[:, 0].long()[self.inputs]

    @property
    def _owners(self) -> Int[Tensor, " row"]:
        """Each token's segment. ONNX has nothing like `repeat_interleave`."""
        starts = self.sizes.cumsum(0) - self.sizes
        return self.tokens.new_zeros(self.tokens.shape[0]).long().scatter(0, starts, 1).cumsum(0) - 1

    @property
    def _is_read(self) -> Bool[Tensor, " row"] | None:
        return None if self._surroundings is None else self._surroundings.is_read

    @property
    def _known(self) -> "Surroundings":
        if self._surroundings is None:
            raise HaltwiseError("this stop rule compares segments with one another, so it runs only within a core.")
        return self._surroundings


class Peers(NamedTuple):
    """Every running token, pinned ones too, padded by running input and in order of segment."""

    reads: Float[Tensor, "input place dim"]
    sizes: Float[Tensor, "input place"]  # How many tokens each stands for.
    is_free: Bool[Tensor, "input place"]  # Whether it is real, and halts with its own segment.
    cells: Int[Tensor, " row"]  # Where each of `Running.tokens` lies among them all.
    lengths: Int[Tensor, " input"]  # In tokens, before any had halted.
    is_segment: Bool[Tensor, "batch segment"]  # By input and id: whether that has any tokens.


class Surroundings(Protocol):
    """What few rules ask for. The core works it out on demand, and an export's graph is given it."""

    @property
    def corners(self) -> Tensor: ...
    @property
    def is_read(self) -> Tensor | None:
        """For each of `Running.tokens`, if a head passes over some."""

    @property
    def peers(self) -> Peers: ...
    def neighbours(self, window: int) -> Tensor: ...


class Step(NamedTuple):
    """The surroundings in a core."""

    active: ActiveSegments
    reads: Float[Tensor, "row dim"]
    store: KVStore

    @property
    def corners(self) -> Tensor:
        return to_device(self.active.layout.corners[self.active.inputs, self.active.ids], self.reads)

    @property
    def is_read(self) -> Tensor | None:
        active, layout = self.active, self.active.layout
        is_read = layout.tokens.is_read
        return None if is_read is None else active.own_rows(take(is_read.flatten(), layout.cells[active.tokens]))

    @property
    def peers(self) -> Peers:
        active, index, sizes = self.active, self.active.index, self.active.layout.sizes
        counts = np.multiply(self.store.counts(active)[index.rows], index.is_real, dtype=np.float32)
        cells = index.cells if active.members is None else index.cells[active.members]
        arrays = counts, active.is_free[index.rows] & index.is_real, cells, sizes.sum(axis=1)[active.running], sizes > 0
        return Peers(index.pad(self.reads, self.reads.shape[1]), *(to_device(each, self.reads) for each in arrays))

    def neighbours(self, window: int) -> Tensor:
        return to_device(neighbours_of(*self.active.places, window), self.reads)


@final
@dataclass(frozen=True)
class Scores:
    """A stop rule's scores, with something to remember about each segment until the next step."""

    values: Shaped[Tensor, " running"]
    memory: Tensor | None = None
    shares: Float[Tensor, " running"] | None = None
    """If a segment goes on, this step's share in its final read-out. The step at which it halts takes the rest."""
    _are_logits: bool = False  # In float32, scores above 1 - 6e-8 are all 1, but their logits stay distinct.

    def _reach(self, thresholds: NDArray[np.float64]) -> Flags:
        reached: Flags = self.values.float().numpy(force=True) >= on_scale(thresholds, are_logits=self._are_logits)
        return reached

    def _only_for(self, is_asked: Bool[Tensor, " running"]) -> "Scores":
        """The others are left with a memory of zeros and no share, as if they had not been scored."""
        memory = None if self.memory is None else self.memory * is_asked.view(-1, *[1] * (self.memory.dim() - 1))
        return replace(self, memory=memory, shares=None if self.shares is None else self.shares * is_asked)


Scorer = Callable[[Running], Tensor | Scores]
"""Gives each running segment a score. A segment halts when its score reaches the threshold."""


def as_scores(given: Tensor | Scores) -> Scores:
    return given if isinstance(given, Scores) else Scores(given)


def forced_depths(depths: Int[Tensor, "batch segment"]) -> Scorer:
    """A rule that stops each segment at a given depth, under any threshold between 0 and 1.

    Where more tokens are written than there are depths, those start again.
    """
    return lambda running: depths[running.inputs, running.segments % depths.shape[1]] <= running.step
