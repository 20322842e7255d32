"""A network in torch, a step at a time, for the server."""

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import ClassVar, NamedTuple, final

import numpy as np
import torch

from haltwise.interfaces.runner import Runner
from haltwise.model.state import State
from haltwise_runtime.indexing import Flags
from haltwise_runtime.policy import Finished, Request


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
    holds_lock: ClassVar[bool] = True

    def __init__(self, runner: Runner) -> None:
        self._runner, self._core = runner, runner.network.core

    def queue_of(self, step: int) -> Hashable:
        """Inputs take a step together if they need one block. A plugin's rule must also be told one step for all."""
        block = self._core.options.block_at(step)
        return block if self._runner.network.stop_rule._takes_mixed_steps else (block, step)

    @torch.inference_mode()
    def start(self, requests: Sequence[Request]) -> RunningBatch:
        _, tokens = self._runner.encode(requests)
        with self._runner.precision():
            return RunningBatch(requests, self._runner.start(requests, tokens))

    @torch.inference_mode()
    def advance(self, batches: Sequence[RunningBatch]) -> tuple[list[Finished], list[tuple[Hashable, RunningBatch]]]:
        runner, requests = self._runner, [request for each in batches for request in each.requests]
        with runner.precision():
            state = self._core.step(State.concat([each.state for each in batches]), runner.rule(requests))
            batch, is_done = RunningBatch(requests, state), state.active.counts == 0
            finished = [runner.finish(*batch.select(is_done))] if is_done.any() else []
        steps = zip(state.steps.tolist(), is_done.tolist(), strict=True)
        queues = [None if has_ended else self.queue_of(step + 1) for step, has_ended in steps]
        awaited = (queue for queue in dict.fromkeys(queues) if queue is not None)
        return finished, [(queue, batch.select(np.array([each == queue for each in queues]))) for queue in awaited]
