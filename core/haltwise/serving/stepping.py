"""Drives the core a step at a time, for requests that come and go. An export's `Driver` has the same methods."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import NamedTuple, final

import numpy as np

from haltwise.interfaces.policy import Finished, Request
from haltwise.interfaces.runner import Runner
from haltwise.model.indexing import Flags
from haltwise.model.state import State


class RunningBatch(NamedTuple):
    requests: Sequence[Request]
    state: State

    @property
    def token_count(self) -> int:
        return len(self.state.layout.cells)

    def select(self, chosen: Flags) -> "RunningBatch":
        return RunningBatch(list(compress(self.requests, chosen)), self.state.select(chosen))


@final
class TorchStepper:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._core = runner, runner.network.core

    def queue_of(self, step: int) -> Hashable:
        """Inputs take a step together if they need one block. A plugin's rule must also be told one step for all."""
        block = self._core.options.block_at(step)
        return block if self._runner.network.stop_rule._takes_mixed_steps else (block, step)

    def start(self, requests: Sequence[Request]) -> RunningBatch:
        _, tokens = self._runner.encode(requests)
        with self._runner.precision():
            return RunningBatch(requests, self._runner.start(requests, tokens))

    def advance(self, batches: Sequence[RunningBatch]) -> tuple[list[Finished], list[tuple[Hashable, RunningBatch]]]:
        """One step for batches of one queue. Returns the requests that ended, and the others with their next queue."""
        runner, requests = self._runner, [request for each in batches for request in each.requests]
        with runner.precision():
            state = self._core.step(State.concat([each.state for each in batches]), runner.rule(requests))
            batch, is_done = RunningBatch(requests, state), state.active.counts == 0
            finished = [runner.finish(*batch.select(is_done))] if is_done.any() else []
        steps = zip(state.steps.tolist(), is_done.tolist(), strict=True)
        queues = [None if has_ended else self.queue_of(step + 1) for step, has_ended in steps]
        awaited = (queue for queue in dict.fromkeys(queues) if queue is not None)
        return finished, [(queue, batch.select(np.array([each == queue for each in queues]))) for queue in awaited]
