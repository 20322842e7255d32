"""Which inputs go through the model next."""

import heapq
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, final

from haltwise_runtime.pipeline import Pipeline, Stepper
from haltwise_runtime.policy import Outcome, Request

# An input that has waited twice as long as others outweighs four of them. By age alone, no two batches would meet.
_URGENCY = 2
_LEAST_BACKLOG = 8
_FULL_STEP = 100  # With so many tokens, a step is not worth putting off for more.


@final
@dataclass(eq=False, kw_only=True)
class QueuedRequest(Request):
    arrived: float = field(default_factory=time.monotonic)
    is_dropped: bool = False
    asking: Pipeline | None = None  # The model with this request's own options, if it has any.
    rivals: object = None  # The same for the passages of one query, which run together and with no others.

    @property
    def options(self) -> object:
        return self.asking and self.asking.task.options, self.rivals


Results = list[tuple[QueuedRequest, Outcome | Exception]]


class Batcher(ABC):
    """One thread may add to `waiting`, while another calls `turn`."""

    def __init__(self, model: Pipeline, batch_size: int) -> None:
        self.waiting: deque[QueuedRequest] = deque()
        self._model, self._batch_size = model, batch_size
        self.holds_lock = model.stepper is None or model.stepper.holds_lock

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    @abstractmethod
    def turn(self) -> Results:
        """Do a piece of work, and return the requests that it ended."""

    def _admitted(self, count: int) -> list[QueuedRequest]:
        """The oldest, for as long as they ask alike, in order of length."""
        requests = list[QueuedRequest]()
        while self.waiting and (not requests or self.waiting[0].options == requests[0].options):
            if len(requests) >= count and self.waiting[0].rivals is None:
                break
            if not (request := self.waiting.popleft()).is_dropped:
                requests.append(request)
        return sorted(requests, key=lambda each: each.sample.values.shape)

    def _whole_batch(self) -> Results:
        requests = self._admitted(self._batch_size)
        return self._to_end(requests) if requests else []

    def _to_end(self, requests: Sequence[QueuedRequest]) -> Results:
        """An input that fails takes no other with it."""
        try:
            return list(zip(requests, (requests[0].asking or self._model).run(requests), strict=True))
        except Exception as error:
            return [(requests[0], error)] if len(requests) == 1 else self._one_by_one(requests)

    def _one_by_one(self, requests: Sequence[QueuedRequest]) -> Results:
        return [result for each in requests for result in self._to_end([each])]


@final
class WholeBatches(Batcher):
    """A batch sheds its halted work, but takes no new inputs, and all are answered at its end."""

    def turn(self) -> Results:
        return self._whole_batch()


@final
class DepthWise(Batcher):
    """A turn is one step of one block, for running and new inputs together. An input is answered when it halts."""

    def __init__(self, model: Pipeline, stepper: Stepper, batch_size: int) -> None:
        super().__init__(model, batch_size)
        self._stepper, self._first = stepper, stepper.queue_of(1)
        self._is_stack = model.core.block_count > 1
        self._running: dict[Hashable, list[Any]] = {}  # The stepper's batches, by their queue.
        self._length = 1.0  # The tokens of a recent input.

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._running)

    def turn(self) -> Results:
        # In a stack no new input can join a running one, so under a backlog small steps would only cost throughput.
        is_saturated = self._is_stack and len(self.waiting) >= max(self._batch_size // 2, _LEAST_BACKLOG)
        if not self._running and (is_saturated or len(self.waiting) == 1):
            return self._whole_batch()
        queue = next(iter(self._running)) if is_saturated else self._most_awaited()
        batches, results = self._running.pop(queue, []), list[tuple[QueuedRequest, Outcome]]()
        requests = _requests(batches)
        new = self._admitted(self._room(len(requests))) if queue == self._first else []
        if not (requests := requests + new):
            return []
        try:
            batches += [self._stepper.start(new)] if new else []
            self._length = sum(each.token_count for each in batches) / len(requests)
            finished, left = self._stepper.advance(batches)
            for each in finished:
                results += zip(_requests([each]), self._model.outcomes(each), strict=True)
        except Exception:
            return self._one_by_one(requests)
        settled = [(request, request.settle(outcome)) for request, outcome in results]
        self.waiting.extendleft(request for request, outcome in settled if outcome is None)  # For a second pass.
        for its_queue, batch in left:
            self._running.setdefault(its_queue, []).append(batch)
        return [(request, outcome) for request, outcome in settled if outcome is not None]

    def _room(self, taken: int) -> int:
        """For new inputs. No more than two batches are ever under way, which bounds both memory and any one step."""
        elsewhere = sum(len(each.requests) for batches in self._running.values() for each in batches)
        return self._batch_size - taken - max(0, elsewhere - self._batch_size)

    def _most_awaited(self) -> Hashable:
        """The queue whose inputs have waited longest. A few may yield to many, whose step is of more use."""
        awaiting = {queue: _requests(batches) for queue, batches in self._running.items()}
        if new := [self.waiting[index] for index in range(min(len(self.waiting), self._room(0)))]:
            awaiting.setdefault(self._first, []).extend(new)
        now, counted = time.monotonic(), math.ceil(_FULL_STEP / self._length)

        def urgency(queue: Hashable) -> float:
            return sum(heapq.nlargest(counted, ((now - each.arrived) ** _URGENCY for each in awaiting[queue])))

        return max(awaiting, key=urgency)


def _requests(batches: Sequence[Any]) -> list[QueuedRequest]:
    return [request for each in batches for request in each.requests]
