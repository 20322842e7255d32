"""What the core asks after each step: which segments have had enough?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor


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


@final
@dataclass(frozen=True)
class Scores:
    """A stop rule's scores, with something to remember about each segment until the next step."""

    values: Shaped[Tensor, " running"]
    memory: Tensor | None = None
    shares: Float[Tensor, " running"] | None = None
    """If a segment goes on, this step's share in its final read-out. The step at which it halts takes the rest."""

    def _only_for(self, is_asked: Bool[Tensor, " running"]) -> "Scores":
        """The others are left with a memory of zeros and no share, as if they had not been scored."""
        memory = None if self.memory is None else self.memory * is_asked.view(-1, *[1] * (self.memory.dim() - 1))
        return Scores(self.values, memory, None if self.shares is None else self.shares * is_asked)


Scorer = Callable[[Running], Tensor | Scores]
"""Gives each running segment a score. A segment halts when its score reaches the threshold."""


def as_scores(given: Tensor | Scores) -> Scores:
    return given if isinstance(given, Scores) else Scores(given)


def forced_depths(depths: Int[Tensor, "batch segment"]) -> Scorer:
    """A rule that stops each segment at a given depth, under any threshold between 0 and 1.

    Where more tokens are written than there are depths, those start again.
    """
    return lambda running: depths[running.inputs, running.segments % depths.shape[1]] <= running.step
