"""The one thread that runs the model, and the way to await it."""

import asyncio
from collections.abc import Sequence
from concurrent import futures
from typing import final

from haltwise_runtime.pipeline import Pipeline
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.samples import Sample
from haltwise_runtime.serving.batching import Batcher, QueuedRequest, Results

_PATIENCE_SECONDS = 0.01
_LOOP_ROUNDS = 5  # In so many, a request goes from its socket to the queue, and an answer back.


@final
class Worker:
    """Torch gives up the interpreter lock at each operation, and a busy event loop would make a short turn ten times
    as long. So the loop stands still for the first few milliseconds of a turn, and goes on beside a longer one.
    """

    def __init__(self, batcher: Batcher) -> None:
        """Call it in the event loop."""
        self._batcher, self._thread = batcher, futures.ThreadPoolExecutor(1, "haltwise-model")
        self._awaited: dict[QueuedRequest, asyncio.Future[Outcome | Exception]] = {}
        self._has_news, self._is_in_torch = asyncio.Event(), batcher.holds_lock
        self._task = asyncio.create_task(self._work())

    @property
    def is_alive(self) -> bool:
        return not self._task.done()

    async def outcomes(
        self, samples: Sequence[Sample], policy: HaltingPolicy, asking: Pipeline | None = None
    ) -> list[Outcome]:
        """If it is cancelled, the inputs that have not begun never do."""
        loop = asyncio.get_running_loop()
        rivals = None if policy.top_k is None else object()
        own = {QueuedRequest(sample, policy, asking=asking, rivals=rivals): loop.create_future() for sample in samples}
        self._awaited |= own
        self._batcher.waiting.extend(own)
        self._has_news.set()
        try:
            results = [await each for each in own.values()]
        finally:
            for request in own:
                request.is_dropped = True
                del self._awaited[request]
        for failure in (each for each in results if isinstance(each, Exception)):
            raise failure
        return results

    def close(self) -> None:
        self._task.cancel()
        self._thread.shutdown()

    async def _work(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            while self._batcher.has_work:
                turns = self._thread.submit(self._take_turns, asyncio.get_running_loop())
                if self._is_in_torch and futures.wait([turns], _PATIENCE_SECONDS).done:
                    for _ in range(_LOOP_ROUNDS):
                        await asyncio.sleep(0)
                await asyncio.wrap_future(turns)

    def _take_turns(self, loop: asyncio.AbstractEventLoop) -> None:
        """One in torch. An export needs the lock seldom, so it goes on without waiting for the loop."""
        while self._batcher.has_work and not self._task.cancelling():
            if results := self._batcher.turn():
                loop.call_soon_threadsafe(self._deliver, results)
            if self._is_in_torch:
                return

    def _deliver(self, results: Results) -> None:
        for request, result in results:
            if request in self._awaited and not self._awaited[request].done():
                self._awaited[request].set_result(result)
