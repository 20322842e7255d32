"""One set of examples at many depths."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray

from haltwise.data.store import SampleStore
from haltwise.evaluation.scoring import run_depth, score
from haltwise.halting.rules import Confidence
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.running import length_batches
from haltwise.interfaces.network import Network, StopRule
from haltwise.interfaces.policy import HaltingPolicy, Outcome, Request, mean_steps
from haltwise.interfaces.samples import Sample
from haltwise.model.stopping import Running, as_scores
from haltwise.progress import tracked

_Ranges = NDArray[np.float32]  # The lowest and the highest score among an input's segments: rule, input, step, 2.


@final
class Sweep:
    """One pass at full depth gives every fixed depth, and with that every input whose segments all halt together.

    Any other input is run for real, because halting one segment changes what the others compute.
    """

    def __init__(self, loaded: LoadedModel, store: SampleStore, batch_size: int | None = None) -> None:
        self.loaded, self.store, self.cap = loaded, store, loaded.config.core.max_steps
        self.rival = None if loaded.driver else _confidence_rule(loaded.network)  # An export holds one rule.
        self._batch_size = batch_size or loaded.config.data.batch_size
        self._rules = [loaded.network.stop_rule, *filter(None, [self.rival])]
        self._known: dict[tuple[float, bool], list[Outcome]] = {}  # By threshold, and whether it is the rival's.
        self._fixed: dict[int, list[Outcome]] = {}

    def at(self, threshold: float, rule: StopRule | None = None) -> list[Outcome]:
        """Under the model's own rule, or its `rival`."""
        if threshold >= 1:
            return self.fixed(self.cap)
        if (key := (threshold, rule is not None)) not in self._known:
            lowest, highest = np.moveaxis(self._survey[1][0 if rule is None else 1] >= np.float32(threshold), 2, 0)
            first = highest.argmax(axis=1)
            steps = np.where(lowest[np.arange(len(first)), first], first + 1, 0)
            self._known[key] = self._complete(self.loaded.halting.at(threshold, rule), steps)
        return self._known[key]

    def fixed(self, steps: int) -> list[Outcome]:
        if steps not in self._fixed:
            self._fixed[steps] = self._complete(self.loaded.halting.fixed(steps), np.full(len(self.store), steps))
        return self._fixed[steps]

    def forced(self, depths: Sequence[Sequence[int]]) -> list[Outcome]:
        """With a given depth for every segment."""
        alike = [max(each) if len(set(each) - {0}) == 1 else 0 for each in depths]
        return self._complete(self.loaded.halting.forcing(depths), np.array(alike))

    def steps_at(self, threshold: float) -> float:
        return mean_steps(self.at(threshold))

    def scores(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        return score(self.loaded.task, outcomes, self.store.targets)

    def forget(self, threshold: float) -> None:
        self._known.pop((threshold, False), None)

    def _complete(self, policy: HaltingPolicy, steps: NDArray[np.int64]) -> list[Outcome]:
        """`steps` has the fixed depth that `policy` amounts to for each input, or 0."""
        surveyed = self._survey[0]
        found = {
            index: surveyed[key] for index, step in enumerate(steps.tolist()) if (key := (index, step)) in surveyed
        }
        if rest := [index for index in range(len(self.store)) if index not in found]:
            outcomes = run_depth(self.loaded, self.store.part(rest), policy.of(rest), self._batch_size, "Trying depths")
            found.update(zip(rest, outcomes, strict=True))
        return [found[index] for index in range(len(self.store))]

    @cached_property
    def _survey(self) -> tuple[dict[tuple[int, int], Outcome], _Ranges]:
        """The outcome by input and step, and the scores. Windows, written answers and exports are left out."""
        store, outcomes = self.store, dict[tuple[int, int], Outcome]()
        ranges = np.zeros((len(self._rules), len(store), self.cap, 2), np.float32)
        is_left_out = not store.task._is_one_pass or self.loaded.driver
        batches = [] if is_left_out else length_batches(store.lengths, self._batch_size)
        for batch in tracked(batches, "Running every depth"):
            samples = {index: each for index in batch if isinstance(each := store[index], Sample)}
            if samples:
                targets = [store.targets[index] for index in samples] if store.is_labelled else None
                watcher = _Watcher(self.loaded.network, self._rules, len(samples))
                steps = list(_each_step(self.loaded, list(samples.values()), watcher, targets))
                for step, found in enumerate(steps + steps[-1:] * (self.cap - len(steps)), 1):  # A cap may be lower.
                    outcomes |= {(index, step): each for index, each in zip(samples, found, strict=True)}
                ranges[:, list(samples)] = watcher.ranges
        return outcomes, ranges


@final
class _Watcher:
    """Notes what each rule would have said, in a run in which nothing halts before its cap."""

    def __init__(self, network: Network, rules: Sequence[StopRule], inputs: int) -> None:
        self._network, self._rules = network, rules
        self._memories: dict[int, torch.Tensor | None] = {}
        self._owners = torch.empty(0)  # The input of each row of those.
        self.ranges: _Ranges = np.full((len(rules), inputs, network.core.options.max_steps, 2), -np.inf, np.float32)
        self.ranges[:, :, -1] = np.inf  # At the cap everything halts.

    def __call__(self, running: Running) -> torch.Tensor:
        inputs, starts = np.unique(running.inputs.numpy(force=True), return_index=True)
        for index, rule in enumerate(self._rules):
            memory = self._memories.get(index)
            memory = None if memory is None else memory[torch.isin(self._owners, running.inputs)]
            scores = as_scores(rule.score(self._network, replace(running, memory=memory)))
            self._memories[index], values = scores.memory, scores.values.float().numpy(force=True)
            ends = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)], axis=1)
            # A rule that mixes the steps' read-outs gives no fixed depth's answer.
            self.ranges[index, inputs, running.step - 1] = ends if scores.shares is None else (-np.inf, np.inf)
        self._owners = running.inputs
        return torch.zeros_like(running.inputs)


@torch.inference_mode()
def _each_step(
    loaded: LoadedModel, samples: Sequence[Sample], watcher: _Watcher, targets: Sequence[Any] | None
) -> Iterator[list[Outcome]]:
    """One batch at full depth, with the outcomes of stopping after each step."""
    runner, task, requests = loaded.runner, loaded.task, [Request(each, loaded.halting.at(1)) for each in samples]
    encoded = None if targets is None else dict(zip(requests, map(task.encode, targets, samples), strict=True))
    batch, tokens = runner.encode(requests)
    with runner.precision():
        state = runner.start(requests, tokens)
    while not state.is_done:
        with runner.precision():
            finished = runner.finish(requests, state := loaded.network.core.step(state, watcher), batch)
        yield runner.outcomes(finished, task.decode, encoded)


def _confidence_rule(network: Network) -> StopRule | None:
    """The training-free rival of a model's own rule, if its head allows one."""
    options = network.core.options
    read_out = network.core.zeros(1, options.pooled_dim if network.head.is_pooled else options.dim)
    if isinstance(network.stop_rule, Confidence) or network.head.beliefs(read_out) is None:
        return None
    return Confidence(Confidence.Options())
