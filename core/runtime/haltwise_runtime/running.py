"""The one path from samples to answers, which prediction, evaluation, timing and validation all take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.pipeline import Pipeline, Windows
from haltwise_runtime.policy import HaltingPolicy, Outcome, Request
from haltwise_runtime.samples import Sample

_Item = TypeVar("_Item")
_BATCHES_A_CHUNK = 16
_SMALLEST_CHUNK = 128


def infer(
    model: Pipeline,
    inputs: Sequence[Sample | Windows],
    policy: HaltingPolicy,
    batch_size: int,
    run: Callable[[Sequence[Request]], list[Outcome]] | None = None,
) -> list[Outcome]:
    """Outcomes in the order of `inputs`. For those of a single window, `run` takes the place of the model's own."""
    requests = [Request(each, policy, index) for index, each in enumerate(inputs) if isinstance(each, Sample)]
    found = dict[int, Outcome]()
    for indices in length_batches([math.prod(each.sample.segments.ids.shape) for each in requests], batch_size):
        batch = [requests[index] for index in indices]
        found.update(zip((each.place for each in batch), (run or model.run)(batch), strict=True))
    return [
        found[index] if isinstance(each, Sample) else _infer_windows(model, each, policy.of([index]), batch_size)
        for index, each in enumerate(inputs)
    ]


def _infer_windows(model: Pipeline, windows: Windows, policy: HaltingPolicy, batch_size: int) -> Outcome:
    """Holds one batch of windows at a time."""
    parts, spans, waiting = list[Outcome](), list[tuple[float, float]](), iter(windows)
    forced = None if policy.forced is None else iter(policy.forced[0])
    while samples := list(islice(waiting, batch_size)):
        if forced is not None:
            policy = policy.forcing([list(islice(forced, len(each.segments.places))) for each in samples])
        parts += infer(model, samples, policy, batch_size)
        spans += map(span_of, samples)
    return joined(model, parts, spans)


def span_of(window: Sample) -> tuple[float, float]:
    (start,), (end,) = window.segments.bounds
    return start, end


def joined(model: Pipeline, parts: Sequence[Outcome], spans: Sequence[tuple[float, float]]) -> Outcome:
    """A long input's outcome, from those of its windows."""
    answer = model.task.join([part.answer for part in parts], spans)
    depths, sizes = [each for part in parts for each in part.depths], [each for part in parts for each in part.sizes]
    return Outcome(answer, depths, sizes, None, tuple(replace(part, answer={}) for part in parts))


def chunks(items: Sequence[_Item], batch_size: int) -> list[Sequence[_Item]]:
    size = chunk_size(batch_size)
    return [items[start : start + size] for start in range(0, len(items), size)]


def chunk_size(batch_size: int) -> int:
    """Enough inputs to sort by length, and few enough to hold decoded in memory."""
    if not isinstance(batch_size, int) or batch_size < 1:
        raise HaltwiseError(f"the batch size is {batch_size!r}; it must be a whole number of at least 1.")
    return max(batch_size * _BATCHES_A_CHUNK, _SMALLEST_CHUNK)


def length_batches(lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    """Indices, from the shortest to the longest."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
