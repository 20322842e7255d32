"""The one path from samples to answers, which prediction, evaluation and timing all take."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

import torch

from haltwise.data.samples import Batch, Sample
from haltwise.data.store import Input, Windows
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.depths import Depth, Outcome
from haltwise.errors import HaltwiseError
from haltwise.extension.writing import WritingTask
from haltwise.model.continuation import Continuation
from haltwise.model.stopping import Scorer, forced_depths
from haltwise.model.tokens import Readout, Tokens

_Item = TypeVar("_Item")
_BATCHES_A_CHUNK = 16
_SMALLEST_CHUNK = 128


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
    encoded = None if targets is None else list(map(bundle.task.encode, targets, samples))
    with _precision(bundle):
        state = network.core.start(network.encoder(batch.to(bundle.device)), threshold=1)
    while not state.is_done:
        with _precision(bundle):
            readout = network.core.finish(state := network.core.step(state, watcher))
        yield _outcomes(bundle, readout, batch, encoded)


@torch.inference_mode()
def _infer_samples(
    bundle: Bundle, samples: Sequence[Sample], depth: Depth, batch_size: int, targets: Sequence[Any] | None
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    for indices in length_batches([each.segments.ids.numel() for each in samples], batch_size):
        batch, its_depth = Batch.of(chosen := [samples[index] for index in indices]), depth.of(indices)
        encoded = None if targets is None else [bundle.task.encode(targets[index], samples[index]) for index in indices]
        with _precision(bundle):
            tokens = bundle.network.encoder(batch.to(bundle.device))
        if isinstance(bundle.task, WritingTask):
            found = _written(bundle, bundle.task, tokens, batch, chosen, its_depth, encoded)
        else:
            found = _outcomes(bundle, _run_core(bundle, tokens, its_depth), batch, encoded)
        outcomes.update(zip(indices, found, strict=True))
    return [outcomes[index] for index in range(len(samples))]


def _outcomes(bundle: Bundle, readout: Readout, batch: Batch, encoded: Sequence[Any] | None) -> list[Outcome]:
    with _precision(bundle):
        output = bundle.network.head(readout)
        losses = [None] * len(readout.values) if encoded is None else bundle.network.head.loss(output, encoded).tolist()
    answers, counts = bundle.task.decode(output, batch), [each.places.shape[0] for each in batch.segments]
    counts = (readout.segment.amax(dim=1) + 1).tolist() if readout.written else counts
    rows = zip(answers, readout.depths.tolist(), readout.sizes.tolist(), losses, counts, strict=True)
    return [Outcome(answer, depths[:count], sizes[:count], loss) for answer, depths, sizes, loss, count in rows]


def _written(
    bundle: Bundle,
    task: WritingTask,
    tokens: Tokens,
    batch: Batch,
    samples: Sequence[Sample],
    depth: Depth,
    encoded: Sequence[Any] | None,
) -> list[Outcome]:
    """A loss comes from a pass with the target in view; an answer and its depths come from writing."""
    network, read = bundle.network, []
    if encoded is not None:
        read = _outcomes(bundle, _run_core(bundle, network.head.extend(tokens, encoded), depth), batch, encoded)
    found = read
    if encoded is None or task.is_scored_by_writing:
        rule, threshold = _rule(bundle, depth)
        continuation = Continuation(network.core, tokens, rule, threshold=threshold, max_steps=depth.steps)
        with _precision(bundle):
            answers = task.compose(network.head, continuation, samples)
        found = [Outcome(*each, None) for each in zip(answers, continuation.depths, continuation.sizes, strict=True)]
    losses = zip(found, (each.loss for each in read), strict=False)
    return [replace(each, answer={**each.answer, "_loss": loss}, loss=loss) for each, loss in losses] or found


def _precision(bundle: Bundle) -> AbstractContextManager[object]:
    return nullcontext() if bundle.autocast is None else torch.autocast(bundle.device.type, bundle.autocast)


def _run_core(bundle: Bundle, tokens: Tokens, depth: Depth) -> Readout:
    rule, threshold = _rule(bundle, depth)
    with _precision(bundle):
        return bundle.network.core.forward(tokens, rule, threshold=threshold, max_steps=depth.steps)


def _rule(bundle: Bundle, depth: Depth) -> tuple[Scorer | None, float]:
    if depth.forced is not None:
        width = max(map(len, depth.forced))
        rows = [list(islice(cycle(depths), width)) for depths in depth.forced]
        return forced_depths(torch.tensor(rows, device=bundle.device)), 0.5
    if depth.is_gated:
        return partial((depth.rule or bundle.network.stop_rule).score, bundle.network), depth.threshold or 0
    return None, 1
