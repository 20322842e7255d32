"""The one path from samples to answers, which prediction, evaluation, timing and validation all take."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import torch

from haltwise.data.store import Input, Windows
from haltwise.errors import HaltwiseError
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.policy import HaltingPolicy, Outcome, Request
from haltwise.interfaces.samples import Sample

_Item = TypeVar("_Item")
_BATCHES_A_CHUNK = 16
_SMALLEST_CHUNK = 128


def infer(
    loaded: LoadedModel,
    inputs: Sequence[Input],
    policy: HaltingPolicy,
    batch_size: int,
    targets: Sequence[Any] | None = None,
) -> list[Outcome]:
    """Outcomes in the order of `inputs`. With checked `targets`, those of a single window have losses."""
    requests = [Request(each, policy, index) for index, each in enumerate(inputs) if isinstance(each, Sample)]
    found, task = dict[int, Outcome](), loaded.task
    with torch.inference_mode():
        for indices in length_batches([each.sample.segments.ids.numel() for each in requests], batch_size):
            batch = [requests[index] for index in indices]
            encoded = None if targets is None else {e: task.encode(targets[e.place], e.sample) for e in batch}
            found.update(zip((each.place for each in batch), task.infer(loaded.runner, batch, encoded), strict=True))
    return [
        found[index] if isinstance(each, Sample) else _infer_windows(loaded, each, policy.of([index]), batch_size)
        for index, each in enumerate(inputs)
    ]


def _infer_windows(loaded: LoadedModel, windows: Windows, policy: HaltingPolicy, batch_size: int) -> Outcome:
    """Holds one batch of windows at a time."""
    parts, spans, waiting = list[Outcome](), list[tuple[float, float]](), iter(windows)
    forced = None if policy.forced is None else iter(policy.forced[0])
    while samples := list(islice(waiting, batch_size)):
        if forced is not None:
            policy = policy.forcing([list(islice(forced, len(each.segments.places))) for each in samples])
        parts += infer(loaded, samples, policy, batch_size)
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
