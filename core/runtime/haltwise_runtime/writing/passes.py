"""Takes a batch through the core in small groups, and through the decoder in large ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from haltwise_runtime.idling import with_shared_depths
from haltwise_runtime.numpyfiles import untensored
from haltwise_runtime.policy import Finished, Outcome, Request, settled
from haltwise_runtime.writing.stack import Memory

Encode = Callable[[Sequence[Request]], Iterable[Finished]]
Write = Callable[[Sequence[Request], Sequence[Memory]], list[dict[str, Any]]]
"""An answer's `_lead` says how sure it is, and its `_loss` is that of its target."""

_MEMORY_BYTES = 256 << 20  # The stores are as large again.


def written_outcomes(requests: Sequence[Request], encode: Encode, write: Write, together: int = 1) -> list[Outcome]:
    """So many inputs take the core `together`. On a CPU one fills its caches, and more would only add padding."""
    return settled(requests, partial(_gathered, encode, together), partial(_outcomes, write))


def _gathered(encode: Encode, together: int, requests: Sequence[Request]) -> Iterator[Finished]:
    """Each one's `output` is the memories of its inputs."""
    held = list[tuple[Request, Memory, list[int], list[int]]]()
    for start in range(0, len(requests), together):
        for each in encode(requests[start : start + together]):
            rows, counts = each.output
            memories = (Memory(its[own > 0], untensored(own[own > 0])) for its, own in zip(rows, counts, strict=True))
            held += zip(each.requests, memories, each.depths, each.sizes, strict=True)
        if start + together >= len(requests) or sum(each[1].rows.nbytes for each in held) > _MEMORY_BYTES:
            yield Finished(*map(list, zip(*held, strict=True)))
            held = []


def _outcomes(write: Write, finished: Finished) -> list[Outcome]:
    outcomes = finished.outcomes(write(finished.requests, finished.output))
    return [
        replace(with_shared_depths(each, memory.counts), lead=each.answer["_lead"], loss=each.answer.get("_loss"))
        for each, memory in zip(outcomes, finished.output, strict=True)
    ]
