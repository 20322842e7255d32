"""How deep to run, and what came of it."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

from haltwise.errors import HaltwiseError, notice
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.network import StopRule


@final
@dataclass(frozen=True)
class Depth:
    """How deep to run: under the gate at a `threshold`, to depths `forced` on each sample, or for `steps` steps."""

    steps: int
    threshold: float | None = None
    forced: Sequence[Sequence[int]] | None = None
    rule: StopRule | None = None  # In place of the model's own.

    @property
    def is_gated(self) -> bool:
        """A threshold of 1 never halts, so no rule is asked."""
        return self.threshold is not None and self.threshold < 1

    def of(self, indices: Iterable[int]) -> "Depth":
        """The same, for some of the samples."""
        return self if self.forced is None else replace(self, forced=[self.forced[index] for index in indices])


@final
@dataclass(frozen=True, slots=True)
class Outcome:
    """One input's result. A segment on which no token falls has size 0 and depth 0."""

    answer: dict[str, Any]
    depths: list[int]
    sizes: list[int]
    loss: float | None
    parts: tuple["Outcome", ...] = ()  # The windows of a long input, whose depths and sizes it holds end to end.

    @property
    def mean_steps(self) -> float:
        return mean_steps([self])


def mean_steps(outcomes: Sequence[Outcome]) -> float:
    """Executed steps for each real token."""
    executed = sum(depth * size for each in outcomes for depth, size in zip(each.depths, each.sizes, strict=True))
    return executed / sum(sum(each.sizes) for each in outcomes)


def choose_depth(loaded: LoadedModel, threshold: float | None, steps: int | None) -> Depth:
    """The user's choice, checked; by default, what the model was saved with."""
    cap = loaded.config.core.max_steps
    if threshold is not None and steps is not None:
        raise HaltwiseError("give either a threshold or a number of steps, not both.")
    if (steps := loaded.steps if threshold is None and steps is None else steps) is not None:
        if not isinstance(steps, int) or steps < 1:
            raise HaltwiseError(f"steps is {steps!r}; it must be a whole number of at least 1.")
        if steps > cap and not loaded.config.core.schedule:
            notice(f"running {steps} steps, but the model was trained for at most {cap}: quality may fall.")
        return Depth(steps)
    if threshold is not None and not 0 <= threshold <= 1:
        raise HaltwiseError(f"the threshold is {threshold!r}; it must be between 0 and 1.")
    if threshold is not None and loaded.threshold is None:
        raise HaltwiseError("this model runs at a fixed depth, so it has no threshold. Give steps instead.")
    return Depth(cap, loaded.threshold if threshold is None else threshold)


def shuffle_depths(depths: Sequence[Sequence[int]], seed: int = 0) -> list[list[int]]:
    """The same depths, dealt out at random.

    An input's depths stay together in the deck, as the gate's do: a deck mixed through would give every input
    halted and running segments side by side, and make this baseline easier to beat.
    """
    generator = random.Random(seed)
    hands = [[depth for depth in hand if depth] for hand in generator.sample(list(depths), len(depths))]
    deck = iter([depth for hand in hands for depth in generator.sample(hand, len(hand))])
    return [[next(deck) if depth else 0 for depth in hand] for hand in depths]
