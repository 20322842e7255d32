"""What the core asks after each step: which segments have had enough?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import NDArray
from torch import Tensor

from haltwise.errors import HaltwiseError
from haltwise.model.indexing import Flags, take, to_device
from haltwise.model.kv import KVStore
from haltwise.model.layout import ActiveSegments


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
    _step: "Step | None" = None  # None in an export's graph.

    @property
    def positions(self) -> Float[Tensor, "running axis"]:
        """Where each begins, in the positions of the tokens. One that lies nowhere in its input is at infinity."""
        active = self._known.active
        return to_device(active.layout.corners[active.inputs, active.ids].astype(np.float32), self.means)

    def neighbours(self, window: int = 1) -> Int[Tensor, "running neighbour"]:
        """For each, the running segments within `window` segments along each axis, by their row here, and then -1."""
        return to_device(self._known.active.neighbours(window), self.means)

    @property
    def _is_read(self) -> Bool[Tensor, " row"] | None:
        """For each of `tokens`, if a head passes over some."""
        if self._step is None or (is_read := (layout := self._step.active.layout).tokens.is_read) is None:
            return None
        active = self._step.active
        return active.own_rows(take(is_read.flatten(), layout.cells[active.tokens]))

    @property
    def _known(self) -> "Step":
        if self._step is None:
            raise HaltwiseError("its stop rule compares segments with one another, which a graph cannot do.")
        return self._step


class Step(NamedTuple):
    """What lies behind `Running`, with a row for every running token, pinned ones too."""

    active: ActiveSegments
    reads: Float[Tensor, "row dim"]
    store: KVStore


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


def on_scale(thresholds: NDArray[np.float64], *, are_logits: bool) -> NDArray[Any]:
    """Thresholds as they are compared with scores. Nothing reaches an infinite one."""
    if not are_logits:
        return thresholds.astype(np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(np.log(thresholds / (1 - thresholds)))


Scorer = Callable[[Running], Tensor | Scores]
"""Gives each running segment a score. A segment halts when its score reaches the threshold."""


def as_scores(given: Tensor | Scores) -> Scores:
    return given if isinstance(given, Scores) else Scores(given)


def forced_depths(depths: Int[Tensor, "batch segment"]) -> Scorer:
    """A rule that stops each segment at a given depth, under any threshold between 0 and 1.

    Where more tokens are written than there are depths, those start again.
    """
    return lambda running: depths[running.inputs, running.segments % depths.shape[1]] <= running.step
