"""The one path from samples to answers, which prediction, evaluation and timing all take."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

import torch

from haltwise.data.store import Input, Windows
from haltwise.engine.cohort import Job
from haltwise.engine.driver import Finished
from haltwise.errors import HaltwiseError
from haltwise.inference.depths import Depth, Outcome
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.samples import Batch, Sample
from haltwise.interfaces.writing import WritingTask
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
    loaded: LoadedModel, inputs: Sequence[Input], depth: Depth, batch_size: int, targets: Sequence[Any] | None = None
) -> list[Outcome]:
    """Outcomes in the order of `inputs`. With checked `targets`, those of a single window have losses."""
    if loaded.driver is not None and targets is None and len(inputs) == 1 and isinstance(inputs[0], Sample):
        return _infer_batch(loaded, [inputs[0]], depth, None)  # There is nothing to sort, and latency is what counts.
    short = {index: each for index, each in enumerate(inputs) if isinstance(each, Sample)}
    their_targets = None if targets is None else [targets[index] for index in short]
    outcomes = iter(_infer_samples(loaded, list(short.values()), depth.of(short), batch_size, their_targets))
    return [
        next(outcomes) if isinstance(each, Sample) else _infer_windows(loaded, each, depth.of([index]), batch_size)
        for index, each in enumerate(inputs)
    ]


def _infer_windows(loaded: LoadedModel, windows: Windows, depth: Depth, batch_size: int) -> Outcome:
    """Holds one batch of windows at a time."""
    parts, spans, waiting = list[Outcome](), list[tuple[float, float]](), iter(windows)
    forced = None if depth.forced is None else iter(depth.forced[0])
    while samples := list(islice(waiting, batch_size)):
        if forced is not None:
            depth = replace(depth, forced=[list(islice(forced, len(each.segments.places))) for each in samples])
        parts += _infer_samples(loaded, samples, depth, batch_size, None)
        spans += map(span_of, samples)
    return joined(loaded, parts, spans)


def span_of(window: Sample) -> tuple[float, float]:
    (start,), (end,) = window.segments.bounds
    return start, end


def joined(loaded: LoadedModel, parts: Sequence[Outcome], spans: Sequence[tuple[float, float]]) -> Outcome:
    """A long input's outcome, from those of its windows."""
    answer = loaded.task.join([part.answer for part in parts], spans)
    depths, sizes = [each for part in parts for each in part.depths], [each for part in parts for each in part.sizes]
    return Outcome(answer, depths, sizes, None, tuple(replace(part, answer={}) for part in parts))


@torch.inference_mode()
def infer_each_step(
    loaded: LoadedModel, samples: Sequence[Sample], watcher: Scorer, targets: Sequence[Any] | None
) -> Iterator[list[Outcome]]:
    """One batch at full depth, with the outcomes of stopping after each step. `watcher` is asked, but halts nothing."""
    network, batch = loaded.network, Batch.of(samples)
    encoded = None if targets is None else list(map(loaded.task.encode, targets, samples))
    with precision(loaded):
        state = network.core.start(network.encoder(batch.to(loaded.device)), threshold=1)
    while not state.is_done:
        with precision(loaded):
            readout = network.core.finish(state := network.core.step(state, watcher))
        yield _outcomes(loaded, readout, batch, encoded)


@torch.inference_mode()
def _infer_samples(
    loaded: LoadedModel, samples: Sequence[Sample], depth: Depth, batch_size: int, targets: Sequence[Any] | None
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    for indices in length_batches([each.segments.ids.numel() for each in samples], batch_size):
        encoded = None if targets is None else [loaded.task.encode(targets[index], samples[index]) for index in indices]
        found = _infer_batch(loaded, [samples[index] for index in indices], depth.of(indices), encoded)
        outcomes.update(zip(indices, found, strict=True))
    return [outcomes[index] for index in range(len(samples))]


def _infer_batch(
    loaded: LoadedModel, samples: Sequence[Sample], depth: Depth, encoded: Sequence[Any] | None
) -> list[Outcome]:
    if loaded.driver is not None:
        jobs, found = jobs_of(samples, depth), dict[Job, Outcome]()
        targets = None if encoded is None else dict(zip(jobs, encoded, strict=True))
        for finished in list(loaded.driver.run(jobs)):  # Decoding wakes torch's threads, which would slow a next step.
            found.update(zip(finished.jobs, outcomes_of(loaded, finished, targets), strict=True))
        return [found[job] for job in jobs]
    with precision(loaded):
        tokens = loaded.network.encoder((batch := Batch.of(samples)).to(loaded.device))
    if isinstance(loaded.task, WritingTask):
        return _written(loaded, loaded.task, tokens, batch, samples, depth, encoded)
    return _outcomes(loaded, run_core(loaded, tokens, depth), batch, encoded)


def jobs_of(samples: Sequence[Sample], depth: Depth) -> list[Job]:
    forced: Sequence[Sequence[int] | None] = depth.forced or [None] * len(samples)
    return [Job(sample, depth.steps, depth.threshold, each) for sample, each in zip(samples, forced, strict=True)]


def outcomes_of(loaded: LoadedModel, finished: Finished, targets: Mapping[Job, Any] | None = None) -> list[Outcome]:
    jobs, output, depths, sizes = finished
    answers = loaded.task.decode(output, _batch_view([job.sample for job in jobs]))
    losses = (
        [None] * len(jobs)
        if targets is None
        else loaded.network.head.loss(output, [targets[job] for job in jobs]).tolist()
    )
    return list(map(Outcome, answers, depths, sizes, losses))


def _batch_view(samples: Sequence[Sample]) -> Batch:
    """One sample is not copied, which is safe where nothing writes to the batch."""
    if len(samples) > 1:
        return Batch.of(samples)
    (sample,) = samples
    return Batch(sample.values[None], sample.segments.ids[None], (sample.segments,), (sample.is_blank,))


def _outcomes(loaded: LoadedModel, readout: Readout, batch: Batch, encoded: Sequence[Any] | None) -> list[Outcome]:
    with precision(loaded):
        output = loaded.network.head(readout)
        losses = [None] * len(readout.values) if encoded is None else loaded.network.head.loss(output, encoded).tolist()
    answers, counts = loaded.task.decode(output, batch), [each.places.shape[0] for each in batch.segments]
    counts = (readout.segment.amax(dim=1) + 1).tolist() if readout.written else counts
    rows = zip(answers, readout.depths.tolist(), readout.sizes.tolist(), losses, counts, strict=True)
    return [Outcome(answer, depths[:count], sizes[:count], loss) for answer, depths, sizes, loss, count in rows]


def _written(
    loaded: LoadedModel,
    task: WritingTask,
    tokens: Tokens,
    batch: Batch,
    samples: Sequence[Sample],
    depth: Depth,
    encoded: Sequence[Any] | None,
) -> list[Outcome]:
    """A loss comes from a pass with the target in view; an answer and its depths come from writing."""
    network, read = loaded.network, []
    if encoded is not None:
        read = _outcomes(loaded, run_core(loaded, network.head.extend(tokens, encoded), depth), batch, encoded)
        if not task.is_scored_by_writing:
            return list(map(_with_loss, read, read))
    rule, threshold = _rule(loaded, depth)
    continuation = Continuation(network.core, tokens, rule, threshold=threshold, max_steps=depth.steps)
    with precision(loaded):
        answers = task.compose(network.head, continuation, samples)
    found = [Outcome(*each, None) for each in zip(answers, continuation.depths, continuation.sizes, strict=True)]
    return found if encoded is None else list(map(_with_loss, found, read))


def _with_loss(outcome: Outcome, read: Outcome) -> Outcome:
    return replace(outcome, answer={**outcome.answer, "_loss": read.loss}, loss=read.loss)


def precision(loaded: LoadedModel) -> AbstractContextManager[object]:
    return nullcontext() if loaded.autocast is None else torch.autocast(loaded.device.type, loaded.autocast)


def run_core(loaded: LoadedModel, tokens: Tokens, depth: Depth) -> Readout:
    rule, threshold = _rule(loaded, depth)
    with precision(loaded):
        return loaded.network.core.forward(tokens, rule, threshold=threshold, max_steps=depth.steps)


def _rule(loaded: LoadedModel, depth: Depth) -> tuple[Scorer | None, float]:
    if depth.forced is not None:
        width = max(map(len, depth.forced))
        rows = [list(islice(cycle(depths), width)) for depths in depth.forced]
        return forced_depths(torch.tensor(rows, device=loaded.device)), 0.5
    if depth.is_gated:
        return partial((depth.rule or loaded.network.stop_rule).score, loaded.network), depth.threshold or 0
    return None, 1
