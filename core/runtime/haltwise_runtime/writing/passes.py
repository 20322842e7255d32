"""Takes a batch through the core in small groups, and through the decoder in large ones."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from haltwise_runtime.idling import with_shared_depths
from haltwise_runtime.numpyfiles import untensored
from haltwise_runtime.policy import Finished, Outcome, Request, settled
from haltwise_runtime.writing.stack import DecoderShape, Memory

Encode = Callable[[Sequence[Request]], Iterable[Finished]]
Write = Callable[[Sequence[Request], Sequence[Memory]], list[dict[str, Any]]]
"""An answer's `_lead` says how sure it is, and its `_loss` is that of its target."""

_LEAST_HELD = 1 << 26  # In numbers.


def written_outcomes(
    requests: Sequence[Request], encode: Encode, write: Write, shape: DecoderShape, together: int = 1
) -> list[Outcome]:
    """So many inputs take the core `together`. On a CPU one fills its caches, and more would only add padding.

    The decoder takes as many as outweigh it: beyond that, it spends its time on their keys and not on its weights.
    """
    gathered = partial(_gathered, encode, together, max(shape.weights, _LEAST_HELD))
    return settled(requests, gathered, partial(_outcomes, write))


def _gathered(encode: Encode, together: int, most: int, requests: Sequence[Request]) -> Iterator[Finished]:
    """Each one's `output` is the memories of its inputs."""
    held = list[tuple[Request, Memory, list[int], list[int]]]()
    for start in range(0, len(requests), together):
        for each in encode(requests[start : start + together]):
            rows, counts = each.output
            real = [own[own > 0] for own in untensored(counts)]  # Padding comes last.
            memories = (Memory(its[: len(own)], own) for its, own in zip(rows, real, strict=True))
            held += zip(each.requests, memories, each.depths, each.sizes, strict=True)
        if start + together >= len(requests) or sum(math.prod(each[1].rows.shape) for each in held) > most:
            yield Finished(*map(list, zip(*held, strict=True)))
            held = []


def _outcomes(write: Write, finished: Finished) -> list[Outcome]:
    outcomes = finished.outcomes(write(finished.requests, finished.output))
    return [
        replace(with_shared_depths(each, memory.counts), lead=each.answer["_lead"], loss=each.answer.get("_loss"))
        for each, memory in zip(outcomes, finished.output, strict=True)
    ]
