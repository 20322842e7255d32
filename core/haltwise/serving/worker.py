"""The one thread that runs the model, and the way to await it."""

import asyncio
import threading
from collections.abc import Sequence
from functools import partial
from typing import final

import torch

from haltwise.data.samples import Sample
from haltwise.deploy.depths import Depth, Outcome
from haltwise.serving.batching import Batcher, Results, Ticket


@final
class Worker:
    def __init__(self, batcher: Batcher) -> None:
        """Call it in the event loop."""
        self._batcher, self._loop = batcher, asyncio.get_running_loop()
        self._has_news, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="haltwise-model", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    async def outcomes(self, samples: Sequence[Sample], depth: Depth) -> list[Outcome]:
        """If it is cancelled, the inputs that have not begun never do."""
        futures = [self._loop.create_future() for _ in samples]
        tickets = [
            Ticket(sample, depth.steps, depth.threshold, on_result=partial(_settle, future))
            for sample, future in zip(samples, futures, strict=True)
        ]
        self._batcher.waiting.extend(tickets)
        self._has_news.set()
        try:
            results = [await each for each in futures]
        finally:
            for ticket in tickets:
                ticket.is_dropped = True
        for failure in (each for each in results if isinstance(each, Exception)):
            raise failure
        return results

    def close(self) -> None:
        self._is_closing = True
        self._has_news.set()
        self._thread.join()

    @torch.inference_mode()
    def _work(self) -> None:
        while self._has_news.wait() and not self._is_closing:
            self._has_news.clear()
            while self._batcher.has_work and not self._is_closing:
                if results := self._batcher.turn():
                    self._loop.call_soon_threadsafe(_deliver, results)
            if self._is_closing:
                return


def _deliver(results: Results) -> None:
    for ticket, result in results:
        ticket.on_result(result)


def _settle(future: "asyncio.Future[Outcome | Exception]", result: Outcome | Exception) -> None:
    if not future.done():
        future.set_result(result)
