"""Answers one request: admits it, reads its inputs, chooses their policy, and tells Prometheus."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, final

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from haltwise_runtime.errors import HaltwiseError, diverted_notices, notice
from haltwise_runtime.pipeline import Pipeline, Windows
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.predicting import prediction_of
from haltwise_runtime.running import LongInput, spans_of
from haltwise_runtime.samples import Sample
from haltwise_runtime.serving.batching import Batcher, DepthWise, WholeBatches
from haltwise_runtime.serving.latency import controller_for
from haltwise_runtime.serving.requests import Budget, NamedInput, RequestParser
from haltwise_runtime.serving.settings import Settings
from haltwise_runtime.serving.worker import Worker

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
_QUICK_CHARACTERS = 4000  # So little text is read sooner than a thread is woken.
_WINDOWS_AT_ONCE = 4
_READING_THREADS = 2


Parse = Callable[[Request, AsyncExitStack], Awaitable[tuple[list[NamedInput], Budget]]]


class Answers(NamedTuple):
    names: list[Any]
    outcomes: list[Outcome]
    policy: HaltingPolicy
    notices: list[str]

    def as_json(self) -> dict[str, Any]:
        predictions = list(map(vars, map(prediction_of, self.names, self.outcomes)))
        depth = {"threshold": self.policy.threshold, "max_steps": self.policy.max_steps}
        return {"predictions": predictions, **depth, "notices": self.notices}


@final
class Metrics:
    def __init__(self, cap: int) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("haltwise_requests", "Requests for answers.", ["status"], registry=registry)
        self.seconds = Histogram(
            "haltwise_request_seconds", "From a request's arrival to its answer.", buckets=_SECONDS, registry=registry
        )
        self.steps = Histogram(
            "haltwise_input_steps", "An input's mean steps a token.", buckets=range(1, cap + 1), registry=registry
        )
        self.queue = Gauge("haltwise_queue_inputs", "Inputs that are waiting or running.", registry=registry)
        self.threshold = Gauge("haltwise_threshold", "For a request that sets none.", registry=registry)


@final
class Service:
    """Everything here runs in the event loop, but for the reading of files."""

    worker: Worker

    def __init__(self, model: Pipeline, settings: Settings) -> None:
        self.model, self.settings, self.held = model, settings, 0
        self.batcher, self._usual = _batcher(model, settings), model.policy
        self._controller = controller_for(self._usual.threshold, settings)
        self.parser = RequestParser(model, most_bytes=int(settings.max_mb * 1e6), most_inputs=settings.max_queue)
        self.threads = ThreadPoolExecutor(_READING_THREADS, "haltwise-reading")
        self.metrics = Metrics(model.core.max_steps)
        self.metrics.queue.set_function(lambda: self.held)
        self.metrics.threshold.set_function(lambda: math.nan if (now := self.policy().threshold) is None else now)

    def policy(self, *, own: int = 0) -> HaltingPolicy:
        """For a request that asks for none. `own` of the inputs that are held are its own."""
        if self._controller is None:
            return self._usual
        threshold = self._controller.threshold(time.monotonic(), is_busy=self.held > own)
        # Under a lower threshold more inputs would end unsure, and their second passes would undo the saving.
        return self._usual if threshold == self._usual.threshold else replace(self._usual.at(threshold), retry=None)

    async def answer(self, request: Request, parse: Parse) -> Answers:
        async with AsyncExitStack() as stack:
            stack.enter_context(self._holding(1))
            inputs, budget = await parse(request, stack)
            stack.enter_context(self._holding(max(len(inputs) - 1, 0)))
            arrived, policy, notices = time.monotonic(), self._policy_for(budget, len(inputs)), dict[str, None]()
            with diverted_notices(lambda message, _: notices.setdefault(message)):
                model = self.model.asking(**budget.asked)
            work = asyncio.ensure_future(self._outcomes(model, inputs, policy, notices))
            leaving = asyncio.ensure_future(request.receive())  # After the body, the only news is a disconnection.
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                if not work.done():
                    raise ClientDisconnect
                outcomes = work.result()
            finally:
                work.cancel()
                leaving.cancel()
        if self._controller is not None:  # Without the upload, which no threshold would shorten.
            self._controller.note((now := time.monotonic()) - arrived, now)
        for each in outcomes:
            self.metrics.steps.observe(each.mean_steps)
        return Answers([each.name for each in inputs], outcomes, policy, [*notices])

    @contextmanager
    def _holding(self, count: int) -> Iterator[None]:
        if self.held + count > self.settings.max_queue:
            raise HTTPException(503, "the queue is full. Try again shortly.", {"Retry-After": "1"})
        self.held += count
        try:
            yield
        finally:
            self.held -= count

    def _policy_for(self, budget: Budget, count: int) -> HaltingPolicy:
        cap = max(self.model.core.max_steps, self._usual.max_steps)
        if budget.steps is not None and budget.max_steps is not None:
            raise HaltwiseError("give either steps, which are exact, or max_steps, not both.")
        if (budget.steps or 0) > cap:
            raise HaltwiseError(f"steps is {budget.steps}; this server takes at most {cap}.")
        is_own = budget.threshold is not None or budget.steps is not None
        policy = self.model.policy_for(budget.threshold, budget.steps) if is_own else self.policy(own=count)
        if budget.max_steps is None or budget.max_steps >= policy.most_steps:
            return policy
        if policy.merged and budget.max_steps < policy.max_steps:
            raise HaltwiseError(
                f"max_steps is {budget.max_steps}, but this model's decoder needs all {policy.max_steps}."
            )
        return replace(policy, max_steps=min(policy.max_steps, budget.max_steps), retry=None)

    async def _outcomes(
        self, model: Pipeline, inputs: Sequence[NamedInput], policy: HaltingPolicy, notices: dict[str, None]
    ) -> list[Outcome]:
        is_text = all(isinstance(each.source, str) for each in inputs)
        if is_text and sum(len(each.source) for each in inputs) < _QUICK_CHARACTERS:
            items = self._read(inputs, notices)
        else:
            items = await asyncio.get_running_loop().run_in_executor(self.threads, self._read, inputs, notices)
        short = iter(await self.worker.outcomes([each for each in items if isinstance(each, Sample)], policy, model))
        return [
            next(short)
            if isinstance(item, Sample)
            else await self._windows(given, index, LongInput(model, item), policy, notices)
            for index, (given, item) in enumerate(zip(inputs, items, strict=True))
        ]

    def _read(self, inputs: Sequence[NamedInput], notices: dict[str, None]) -> list[Sample | Windows]:
        items = []
        for index, given in enumerate(inputs):
            with _named(given, index, notices):
                items.append(self.model.read(given.source))
        return items

    async def _windows(
        self, given: NamedInput, index: int, whole: LongInput, policy: HaltingPolicy, notices: dict[str, None]
    ) -> Outcome:
        """A few at a time, so that a long recording shares the model with other requests."""

        def more() -> list[Sample]:
            with _named(given, index, notices):
                return whole.next_windows(_WINDOWS_AT_ONCE)

        while samples := await asyncio.get_running_loop().run_in_executor(self.threads, more):
            whole.add(spans_of(samples), await self.worker.outcomes(samples, whole.policy_from(policy), whole.model))
        return whole.outcome


@contextmanager
def _named(given: NamedInput, index: int, notices: dict[str, None]) -> Iterator[None]:
    """Messages name an upload as its sender did, and never by where the server put it."""

    def plain(message: str) -> str:
        names = {each: name for path, name in given.uploads.items() for each in (str(path), path.name)}
        return re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], message) if names else message

    try:
        with diverted_notices(lambda message, _: notices.setdefault(f"input {index}: {plain(message)}")):
            yield
    except HaltwiseError as error:
        raise HaltwiseError(f"input {index}: {plain(str(error))}") from error
    except (ValueError, TypeError, LookupError, AttributeError, EOFError) as error:  # As a plugin may refuse an input.
        raise HaltwiseError(f"input {index} cannot be read: {type(error).__name__}: {plain(str(error))}") from error


def _batcher(model: Pipeline, settings: Settings) -> Batcher:
    if model.task._ranks:  # A query's passages are a batch, and end together.
        return WholeBatches(model, settings.batch_size)
    if settings.batching == "depth" and (stepper := model.stepper):
        return DepthWise(model, stepper, settings.batch_size)
    if settings.batching == "depth":
        notice("this model is served in whole batches: it writes its answers token by token.")
    return WholeBatches(model, settings.batch_size)
