"""The one path from samples to answers, which prediction, evaluation and timing all take."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar, final

import torch

from haltwise.data.samples import Batch, Sample
from haltwise.data.store import Input, Windows
from haltwise.deploy.bundle import Bundle
from haltwise.errors import HaltwiseError, notice
from haltwise.extension.stop_rule import StopRule
from haltwise.model.stopping import Scorer, forced_depths
from haltwise.model.tokens import Readout, Tokens

_Item = TypeVar("_Item")
_BATCHES_A_CHUNK = 16
_SMALLEST_CHUNK = 128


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


def choose_depth(bundle: Bundle, threshold: float | None, steps: int | None) -> Depth:
    """The user's choice, checked; by default, what the model was saved with."""
    cap = bundle.config.core.max_steps
    if threshold is not None and steps is not None:
        raise HaltwiseError("give either a threshold or a number of steps, not both.")
    if (steps := bundle.steps if threshold is None and steps is None else steps) is not None:
        if not isinstance(steps, int) or steps < 1:
            raise HaltwiseError(f"steps is {steps!r}; it must be a whole number of at least 1.")
        if steps > cap and not bundle.config.core.schedule:
            notice(f"running {steps} steps, but the model was trained for at most {cap}: quality may fall.")
        return Depth(steps)
    if threshold is not None and not 0 <= threshold <= 1:
        raise HaltwiseError(f"the threshold is {threshold!r}; it must be between 0 and 1.")
    if threshold is not None and bundle.threshold is None:
        raise HaltwiseError("this model runs at a fixed depth, so it has no threshold. Give steps instead.")
    return Depth(cap, bundle.threshold if threshold is None else threshold)


def shuffle_depths(depths: Sequence[Sequence[int]], seed: int = 0) -> list[list[int]]:
    """The same depths, dealt out at random.

    An input's depths stay together in the deck, as the gate's do: a deck mixed through would give every input
    halted and running segments side by side, and make this baseline easier to beat.
    """
    generator = random.Random(seed)
    hands = [[depth for depth in hand if depth] for hand in generator.sample(list(depths), len(depths))]
    deck = iter([depth for hand in hands for depth in generator.sample(hand, len(hand))])
    return [[next(deck) if depth else 0 for depth in hand] for hand in depths]


def chunks(items: Sequence[_Item], batch_size: int) -> list[Sequence[_Item]]:
    """Stretches long enough to sort by length, and short enough to hold decoded in memory."""
    if not isinstance(batch_size, int) or batch_size < 1:
        raise HaltwiseError(f"the batch size is {batch_size!r}; it must be a whole number of at least 1.")
    size = max(batch_size * _BATCHES_A_CHUNK, _SMALLEST_CHUNK)
    return [items[start : start + size] for start in range(0, len(items), size)]


def length_batches(lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    """Indices, from the shortest to the longest."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def infer(
    bundle: Bundle, inputs: Sequence[Input], depth: Depth, batch_size: int, targets: Sequence[Any] | None = None
) -> list[Outcome]:
    """Outcomes in the order of `inputs`. With checked `targets`, those of a single window have losses."""
    short = {index: each for index, each in enumerate(inputs) if isinstance(each, Sample)}
    their_targets = None if targets is None else [targets[index] for index in short]
    outcomes = iter(_infer_samples(bundle, list(short.values()), depth.of(short), batch_size, their_targets))
    return [
        next(outcomes) if isinstance(each, Sample) else _infer_windows(bundle, each, depth.of([index]), batch_size)
        for index, each in enumerate(inputs)
    ]


def _infer_windows(bundle: Bundle, windows: Windows, depth: Depth, batch_size: int) -> Outcome:
    """Holds one batch of windows at a time."""
    parts, spans, waiting = [], [], iter(windows)
    forced = None if depth.forced is None else iter(depth.forced[0])
    while samples := list(islice(waiting, batch_size)):
        if forced is not None:
            depth = replace(depth, forced=[list(islice(forced, len(each.segments.places))) for each in samples])
        parts += _infer_samples(bundle, samples, depth, batch_size, None)
        spans += [(start, end) for (start,), (end,) in (each.segments.bounds for each in samples)]
    answer = bundle.task.join([part.answer for part in parts], spans)
    depths, sizes = [each for part in parts for each in part.depths], [each for part in parts for each in part.sizes]
    return Outcome(answer, depths, sizes, None, tuple(replace(part, answer={}) for part in parts))


@torch.inference_mode()
def infer_each_step(
    bundle: Bundle, samples: Sequence[Sample], watcher: Scorer, targets: Sequence[Any] | None
) -> Iterator[list[Outcome]]:
    """One batch at full depth, with the outcomes of stopping after each step. `watcher` is asked, but halts nothing."""
    network, batch = bundle.network, Batch.of(samples)
    with _precision(bundle):
        state = network.core.start(network.encoder(batch.to(bundle.device)), threshold=1)
    while not state.is_done:
        with _precision(bundle):
            readout = network.core.finish(state := network.core.step(state, watcher))
        yield _outcomes(bundle, readout, batch, samples, targets)


@torch.inference_mode()
def _infer_samples(
    bundle: Bundle, samples: Sequence[Sample], depth: Depth, batch_size: int, targets: Sequence[Any] | None
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    for indices in length_batches([each.segments.ids.numel() for each in samples], batch_size):
        batch = Batch.of(chosen := [samples[index] for index in indices])
        with _precision(bundle):
            readout = _run_core(bundle, bundle.network.encoder(batch.to(bundle.device)), depth.of(indices))
        their_targets = None if targets is None else [targets[index] for index in indices]
        outcomes.update(zip(indices, _outcomes(bundle, readout, batch, chosen, their_targets), strict=True))
    return [outcomes[index] for index in range(len(samples))]


def _outcomes(
    bundle: Bundle, readout: Readout, batch: Batch, samples: Sequence[Sample], targets: Sequence[Any] | None
) -> list[Outcome]:
    with _precision(bundle):
        output = bundle.network.head(readout)
        losses: Iterable[float | None] = [None] * len(samples)
        if targets is not None:
            losses = bundle.network.head.loss(output, list(map(bundle.task.encode, targets, samples))).tolist()
    answers, counts = bundle.task.decode(output, batch), (each.places.shape[0] for each in batch.segments)
    rows = zip(answers, readout.depths.tolist(), readout.sizes.tolist(), losses, counts, strict=True)
    return [Outcome(answer, depths[:count], sizes[:count], loss) for answer, depths, sizes, loss, count in rows]


def _precision(bundle: Bundle) -> AbstractContextManager[object]:
    return nullcontext() if bundle.autocast is None else torch.autocast(bundle.device.type, bundle.autocast)


def _run_core(bundle: Bundle, tokens: Tokens, depth: Depth) -> Readout:
    core = bundle.network.core
    if depth.forced is not None:
        width = max(map(len, depth.forced))
        rows = [[*depths, *[0] * (width - len(depths))] for depths in depth.forced]
        return core.forward(tokens, forced_depths(torch.tensor(rows, device=bundle.device)), max_steps=depth.steps)
    if depth.is_gated:
        rule = partial((depth.rule or bundle.network.stop_rule).score, bundle.network)
        return core.forward(tokens, rule, threshold=depth.threshold or 0, max_steps=depth.steps)
    return core.forward(tokens, max_steps=depth.steps)
