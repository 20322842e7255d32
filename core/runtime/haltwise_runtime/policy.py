"""How a model halts on some inputs, and what came of it."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.architecture import StoreKind, Window


@final
@dataclass(frozen=True, kw_only=True)
class HaltingPolicy:
    """A segment halts when the `rule` scores it at `threshold` or more, or else after `max_steps` steps."""

    rule: Any  # A `StopRule`. An export's graphs hold their own.
    threshold: float | None  # `None` for a fixed depth.
    max_steps: int
    store: StoreKind
    pinned: bool
    window: Window = 0
    scale: float = 1.0  # Of the input's resolution.
    retry: float | None = None  # An input whose answer leads the next by fewer nats runs again, with nothing halted.
    merged: int = 0  # The most tokens for which one stands in, in a segment that is as idle as the threshold.
    top_k: int | None = None  # If set, the inputs of a batch are rivals, of which a rule that ranks keeps so many.
    forced: Sequence[Sequence[int]] | None = None  # In place of the rule: a depth for each segment of each input.

    @property
    def is_gated(self) -> bool:
        """A threshold of 1 never halts, so no rule is asked."""
        return self.threshold is not None and self.threshold < 1

    @property
    def most_steps(self) -> int:
        """In all passes."""
        return self.max_steps if self.retry is None and not self.merged else 2 * self.max_steps

    def at(self, threshold: float | None, rule: Any = None) -> "HaltingPolicy":
        """A threshold of 1 is always the model with nothing halted, merged or scaled."""
        policy = replace(self, threshold=threshold, rule=rule or self.rule)
        return replace(policy, scale=1.0, retry=None) if threshold == 1 else policy

    def fixed(self, steps: int, scale: float = 1.0) -> "HaltingPolicy":
        return replace(self, threshold=None, max_steps=steps, scale=scale, retry=None)

    def forcing(self, depths: Sequence[Sequence[int]]) -> "HaltingPolicy":
        return replace(self, threshold=None, window=0, scale=1.0, retry=None, forced=depths)

    def of(self, indices: Iterable[int]) -> "HaltingPolicy":
        """The same, for some of the inputs."""
        return self if self.forced is None else self.forcing([self.forced[index] for index in indices])


@dataclass(eq=False)
class Request:
    """One input under a policy. The requests of one batch may differ in threshold and cap."""

    sample: Any  # A `Sample`, of arrays or of tensors.
    policy: HaltingPolicy
    place: int = 0  # Among the inputs that the policy forces depths on.
    first_pass: "Outcome | None" = None  # Once it is on its second.

    def settle(self, outcome: "Outcome") -> "Outcome | None":
        """The outcome of all of its passes, given that of the latest; `None` if it now needs a second."""
        if self.first_pass is not None:
            return self.first_pass.followed_by(outcome)
        if not outcome.is_retried_by(self.policy):
            return outcome
        self.first_pass, self.policy = outcome, self.policy.at(1.0)
        return None

    @property
    def threshold(self) -> float:
        """1 never halts early."""
        return 1.0 if self.policy.threshold is None else self.policy.threshold

    @property
    def forced(self) -> Sequence[int] | None:
        return None if self.policy.forced is None else self.policy.forced[self.place]


class Finished(NamedTuple):
    """Requests that ended together: the head's output for them, and the depth and size of each one's segments."""

    requests: Sequence[Request]
    output: Any
    depths: list[list[int]]
    sizes: list[list[int]]
    batch: Any = None  # The `Batch` of their samples, if torch has made one.
    leads: Sequence[float] | None = None  # If any of them may be retried.

    def outcomes(self, answers: Sequence[dict[str, Any]], losses: Sequence[float] | None = None) -> list["Outcome"]:
        unknown = [None] * len(answers)
        rows = zip(answers, self.depths, self.sizes, losses or unknown, self.leads or unknown, strict=True)
        return [Outcome(answer, depths, sizes, loss, lead=lead) for answer, depths, sizes, loss, lead in rows]


@final
@dataclass(frozen=True, slots=True)
class Outcome:
    """One input's result. A segment on which no token falls has size 0 and depth 0."""

    answer: dict[str, Any]
    depths: list[int]
    sizes: list[int]
    loss: float | None
    parts: tuple["Outcome", ...] = ()  # The windows of a long input, whose depths and sizes it holds end to end.
    written: Sequence[str] = ()  # The tokens that it wrote, which are its last segments.
    lead: float | None = None  # In nats, of its least sure choice over the next best. Known if it could be retried.
    passes: tuple["Outcome", ...] = ()  # If there were two, whose depths it holds summed.
    stand_ins: tuple[list[int], list[int]] | None = None  # Their own depths and sizes, where idle tokens have any.

    @property
    def executed(self) -> tuple[list[int], list[int]]:
        """The depths and sizes of what went through the blocks in its last pass."""
        return self.stand_ins or (self.depths, self.sizes)

    def is_retried_by(self, policy: HaltingPolicy) -> bool:
        """Unless this pass was the full one already."""
        if policy.retry is None or self.lead is None or self.lead >= policy.retry:
            return False
        return policy.scale < 1 or any(0 < depth < policy.max_steps for depth in self.depths)

    def followed_by(self, second: "Outcome") -> "Outcome":
        depths = [one + other for one, other in zip(self.depths, second.depths, strict=True)]
        sizes = self.sizes if sum(self.sizes) == sum(second.sizes) else second.sizes
        passes = tuple(replace(each, answer={}) for each in (self, second))
        return replace(second, depths=depths, sizes=sizes, lead=self.lead, passes=passes)

    @property
    def shown_depths(self) -> list[int]:
        """With 0 for a segment that its window only overlaps, where the task says which those are."""
        if "_shown" not in self.answer:
            return self.depths
        shown = set(self.answer["_shown"])
        return [depth if index in shown else 0 for index, depth in enumerate(self.depths)]

    @property
    def mean_steps(self) -> float:
        return mean_steps([self])

    @property
    def first_depths(self) -> list[int]:
        """Without any second pass."""
        return [depth for run in self.parts or [self] for depth in (run.passes or [run])[0].depths]


def on_scale(thresholds: NDArray[np.float64], *, are_logits: bool) -> NDArray[Any]:
    """Thresholds as they are compared with scores. Nothing reaches an infinite one."""
    if not are_logits:
        return thresholds.astype(np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(np.log(thresholds / (1 - thresholds)))


def settled(
    requests: Sequence[Request],
    run: Callable[[Sequence[Request]], Iterable[Finished]],
    decode: Callable[[Finished], Sequence[Outcome]],
) -> list[Outcome]:
    """Each one's outcome, after a second pass for those that need it."""
    found: dict[Request, Outcome] = {}
    while unsettled := [each for each in requests if each not in found]:
        for finished in run(unsettled):
            pairs = zip(finished.requests, decode(finished), strict=True)
            found |= {request: whole for request, outcome in pairs if (whole := request.settle(outcome))}
    return [found[each] for each in requests]


def count_pinned_tokens(depths: list[int], sizes: list[int], pinned: list[int], depth: int) -> None:
    """In place, for one input: the `pinned` tokens of each segment are counted with one that went to their `depth`."""
    for index, count in enumerate(pinned):
        if count and count == sizes[index]:
            depths[index] = depth
        elif count and depths[index] < depth:
            sizes[index] -= count
            sizes[depths.index(depth)] += count


def mean_steps(outcomes: Sequence[Outcome]) -> float:
    """Executed steps for each real token."""
    executed = sum(depth * size for each in outcomes for depth, size in zip(each.depths, each.sizes, strict=True))
    return executed / sum(sum(each.sizes) for each in outcomes)


def shuffle_depths(depths: Sequence[Sequence[int]], seed: int = 0) -> list[list[int]]:
    """The same depths, dealt out at random.

    An input's depths stay together in the deck, as the gate's do: a deck mixed through would give every input
    halted and running segments side by side, and make this baseline easier to beat.
    """
    generator = random.Random(seed)
    hands = [[depth for depth in hand if depth] for hand in generator.sample(list(depths), len(depths))]
    deck = iter([depth for hand in hands for depth in generator.sample(hand, len(hand))])
    return [[next(deck) if depth else 0 for depth in hand] for hand in depths]
