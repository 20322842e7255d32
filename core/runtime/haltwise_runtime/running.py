"""The one path from samples to answers, which prediction, evaluation, timing and validation all take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar, final

from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.pipeline import Answer, Pipeline, Windows
from haltwise_runtime.policy import HaltingPolicy, Outcome, Request
from haltwise_runtime.ranking import MOST_RIVALS
from haltwise_runtime.samples import Sample

_Item = TypeVar("_Item")
_BATCHES_A_CHUNK = 16
_SMALLEST_CHUNK = 128
_STREAMED_WINDOWS = 8


class Progress(NamedTuple):
    """Through a long input."""

    share: float | None  # If its length is known.
    answer: Callable[[], Answer] | None  # Joins it so far, for a task whose answers only grow at their end.


Watch = Callable[[Progress], None]


def infer(
    model: Pipeline,
    inputs: Sequence[Sample | Windows],
    policy: HaltingPolicy,
    batch_size: int,
    run: Callable[[Sequence[Request]], list[Outcome]] | None = None,
    watch: Watch | None = None,
) -> list[Outcome]:
    """Outcomes in the order of `inputs`. For those of a single window, `run` takes the place of the model's own."""
    requests = [Request(each, policy, index) for index, each in enumerate(inputs) if isinstance(each, Sample)]
    found = dict[int, Outcome]()
    for indices in length_batches([math.prod(each.sample.segments.ids.shape) for each in requests], batch_size):
        batch = [requests[index] for index in indices]
        found.update(zip((each.place for each in batch), (run or model.run)(batch), strict=True))
    return [
        found[index] if isinstance(each, Sample) else _infer_windows(model, each, policy.of([index]), batch_size, watch)
        for index, each in enumerate(inputs)
    ]


def _infer_windows(
    model: Pipeline, windows: Windows, policy: HaltingPolicy, batch_size: int, watch: Watch | None
) -> Outcome:
    """Holds one batch of windows at a time."""
    whole, extent = LongInput(model, windows), watch and model.modality._extent(windows.source)
    forced = None if policy.forced is None else iter(policy.forced[0])
    policy = whole.policy_from(policy)
    while samples := whole.next_windows(batch_size):
        if forced is not None:
            policy = policy.forcing([list(islice(forced, len(each.segments.places))) for each in samples])
        whole.add(spans_of(samples), infer(whole.model, samples, policy, len(samples)))
        if watch:
            share = min(whole.spans[-1][1] / extent, 1) if extent else None
            watch(Progress(share, whole.joined if model.task._only_grows else None))
    return whole.outcome


@final
class LongInput:
    """Its windows on their way through a model, and what has come of them."""

    def __init__(self, model: Pipeline, windows: Windows) -> None:
        self.model = model  # As the next windows need it.
        self.spans: list[tuple[float, float]] = []
        self._waiting, self._parts, self._is_settled = iter(windows), list[Outcome](), False

    def policy_from(self, policy: HaltingPolicy) -> HaltingPolicy:
        """For its windows, all of which `next_windows` gives at once must then run as one batch."""
        return replace(policy, top_k=self.model.task.options.top_k) if self.model.task._ranks else policy

    def next_windows(self, most: int) -> list[Sample]:
        """One at a time, for as long as an answer may change how the others are asked for."""
        if (
            not self._is_settled
            and (asked := self.model.task._going_on([e.answer for e in self._parts[-1:]])) is not None
        ):
            self.model, self._is_settled = self.model.asking(**asked), True
        most = min(most, _STREAMED_WINDOWS) if self.model.task._only_grows else most
        most = MOST_RIVALS if self.model.task._ranks else most
        return list(islice(self._waiting, most if self._is_settled else 1))

    def add(self, spans: Sequence[tuple[float, float]], outcomes: Sequence[Outcome]) -> None:
        self.spans += spans
        self._parts += outcomes

    def joined(self) -> dict[str, Any]:
        return self.model.task.join([each.answer | {"_steps": max(each.depths)} for each in self._parts], self.spans)

    @property
    def outcome(self) -> Outcome:
        depths, sizes = ([one for each in self._parts for one in getattr(each, name)] for name in ("depths", "sizes"))
        return Outcome(self.joined(), depths, sizes, None, tuple(replace(each, answer={}) for each in self._parts))


def spans_of(windows: Sequence[Sample]) -> list[tuple[float, float]]:
    return [each.segments._span for each in windows]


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
