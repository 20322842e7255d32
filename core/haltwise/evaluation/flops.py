"""Counts the arithmetic in matrix products and convolutions, at two FLOPs a multiply-add.

Only real tokens count, so time spent on padding or on gathering shows as lost efficiency. Every part may come from a
plugin, so torch counts each on a small case, and that is multiplied by what was executed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import final

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from haltwise.data.store import SampleStore
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.decoding import DecoderHead
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.core import Core
from haltwise.model.state import State
from haltwise.model.stopping import Scorer
from haltwise.model.tokens import Tokens
from haltwise_runtime.architecture import StoreKind
from haltwise_runtime.indexing import Indices
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.writing.stack import DecoderShape

_COUNTED_SHAPES = 12


@torch.no_grad()
def _count(work: Callable[[], object]) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # Fused attention is not counted.
        work()
    return int(counter.get_total_flops())


@final
class Flops:
    """What a model executes for some inputs, under any policy."""

    def __init__(self, loaded: LoadedModel, store: SampleStore) -> None:
        samples = (each for index in range(len(store)) for each in windows_of(store[index]))
        self._network, (self._shared, axes) = loaded.network, _encoder_and_head_flops(loaded, samples)
        self._core, self._inputs = CoreFlops(loaded.network.core, axes), len(store)
        self._is_pooled_only = loaded.graphs.manifest.trims if loaded.graphs else loaded.network.head.reads_pooled_only
        self._rule = cache(lambda rule: self._core.rule(partial(rule._scores, self._network)))

    def under(self, policy: HaltingPolicy, outcomes: Sequence[Outcome]) -> int:
        runs = [run for outcome in outcomes for run in outcome.parts or [outcome]]
        firsts, seconds = [(run.passes or [run])[0] for run in runs], [each for run in runs for each in run.passes[1:]]
        cap, rule = policy.max_steps, self._rule(policy.rule) if policy.is_gated else None
        of_pass = partial(self._core.of, store=policy.store, trimmed=cap if self._is_pooled_only else None)
        total = sum(of_pass(*each.executed, rule=rule, cap=cap) for each in firsts)
        total += sum(of_pass(*each.executed) for each in seconds)
        if written := sum(len(each.written) for each in runs):
            core = self._network.core
            total += written * _count(partial(self._network.head.beliefs, core.zeros(1, core.options.dim)))
        if isinstance(head := self._network.head, DecoderHead):
            total += sum(_written_flops(head.shape, each) for each in outcomes)
        passes = (policy.scale**2 + len(seconds) / len(runs)) * len(outcomes) / self._inputs
        return total + round(self._shared * passes)


def _written_flops(shape: DecoderShape, outcome: Outcome) -> int:
    """As if each window and pass wrote as much as any other."""
    runs = outcome.parts or [outcome]
    tokens = 1 + outcome.answer["_tokens"] // len(runs)
    return sum(shape.flops(sum(each.executed[1]), tokens) for run in runs for each in run.passes or [run])


@final
class CoreFlops:
    """A token's step has a cost of its own, and one for each token of its input that it attends to.

    At a change of block, halted tokens that are still seen also renew their keys. Written tokens are counted
    as in one pass, in which each is scored against all of its input.
    """

    def __init__(self, core: Core, axes: int = 1) -> None:
        self._fillers, self._axes, self._core = core.options.fillers, axes, copy(core)
        self._core.options = options = replace(core.options, fillers=0)
        one, two = (_count(partial(self._core.step, self._start(length))) // length for length in (1, 2))
        self._own, self._per_key = 2 * one - two, two - one
        self._keys = _count(partial(core.block._kv, core.zeros(1, options.dim), None))
        width = options.pooled_dim if options.exits == "pooled" else options.dim
        self._drift = _count(partial(core.drift.at(1), core.zeros(1, options.dim)))
        self._exit = _count(partial(core.exits.at(1), core.zeros(1, width)))

    def _start(self, tokens: int, segment_size: int = 1) -> State:
        line = Tokens.from_sequences(self._core.zeros(1, tokens, self._core.options.dim), segment_size=segment_size)
        return self._core.start(replace(line, positions=line.positions.expand(-1, -1, self._axes)))

    def rule(self, scorer: Scorer) -> Indices:
        """What asking costs, exits included: for an input, a segment, a token and a pair of tokens."""
        shapes = [(1, 1), (1, 2), (2, 2), (1, 3)]
        states = [self._start(tokens, tokens // segments).counted() for segments, tokens in shapes]
        asking = [partial(self._core._ask, scorer, each, np.ones(len(each.active.ids), np.bool_)) for each in states]
        terms = [[1, segments, tokens, tokens**2] for segments, tokens in shapes]
        return np.linalg.solve(terms, list(map(_count, asking))).round().astype(np.int64)

    def of(
        self,
        depths: Sequence[int],
        sizes: Sequence[int],
        *,
        store: StoreKind = "keep",
        trimmed: int | None = None,
        rule: Indices | None = None,
        cap: int = 0,
    ) -> int:
        """One input's. The step `trimmed` updates only pooled tokens, and the `rule` is asked at those before `cap`."""
        options, last = self._core.options, max(depths)
        halting = np.bincount(depths, sizes, last + 1)[1:].astype(np.int64)  # By step, as are the next few.
        running, steps = halting[::-1].cumsum()[::-1] + self._fillers, np.arange(1, last + 1)
        seen = np.full(last, running[0]) if store == "keep" else running
        updated, renewed = running.copy(), (seen - running) * [options.changes_block(step) for step in steps.tolist()]
        drifted = (renewed - np.pad(halting[:-1], (1, 0))).clip(min=0).sum()
        if last == trimmed and not options.pools_mean:
            updated[-1], renewed[-1] = options.leading_tokens, renewed[-1] + running[-1]
        total = updated @ (self._own + self._per_key * seen) + self._keys * renewed.sum() + self._drift * drifted
        count = options.max_steps - (not options.last_exit)
        exits = int(last <= count) if options.exits == "pooled" else halting[:count].sum()
        if store == "merge":
            total += 2 * options.dim * ((halting[:-1] + 1) * (halting[:-1] > 0)) @ running[:-1]
        if rule is not None:
            segments = np.bincount(depths, minlength=last + 1)[:0:-1].cumsum()[::-1]
            is_asked = (steps >= options.min_steps) & (steps < cap)
            total += rule @ np.array([np.ones_like(steps), segments, running, running**2]) @ is_asked
        return int(total + self._exit * exits)


@torch.no_grad()
def _encoder_and_head_flops(loaded: LoadedModel, samples: Iterable[Sample]) -> tuple[int, int]:
    """Counted on inputs alone, so that no padding is counted. Also the tokens' axes.

    Where inputs have many shapes, some are counted, and the others interpolated by their size.
    """
    counts: Counter[int] = Counter()
    by_size: dict[int, Sample] = {}
    for sample in samples:
        counts[size := sum(each.values.numel() for each in (sample, *sample.parts))] += 1
        if len(by_size) < _COUNTED_SHAPES or not min(by_size) <= size <= max(by_size):
            by_size.setdefault(size, sample)
    network, sizes, flops, axes = loaded.network, sorted(by_size), [], 1
    for size in sizes:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as encoder:
            tokens = network.encoder(Batch.of([by_size[size]]).to(loaded.device))
        head, axes = 0, tokens.positions.shape[2]
        if loaded.task._is_one_pass:  # Or its head's cost depends on how much is written.
            head = _count(partial(network.head, network.core.finish(network.core.start(tokens))))
        flops.append(encoder.get_total_flops() + head)
    return round(np.interp(list(counts), sizes, flops) @ list(counts.values())), axes
