"""One set of examples at many depths."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logit

from haltwise.data.discovery import DataSource
from haltwise.data.problems import first_cause
from haltwise.data.store import SampleStore
from haltwise.evaluation.rivals import Rivals
from haltwise.evaluation.scoring import run_depth, score
from haltwise.halting.rules import Confidence
from haltwise.inference.datasets import split_store
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model
from haltwise.interfaces.network import Network, StopRule
from haltwise.interfaces.samples import Sample
from haltwise.model.stopping import Running
from haltwise.progress import tracked
from haltwise_runtime.architecture import Window
from haltwise_runtime.errors import HaltwiseError, attempt, notice
from haltwise_runtime.idling import IDLEST_PAUSE, PADDING_ALONE
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.policy import HaltingPolicy, Outcome, Request, mean_steps, on_scale, shuffle_depths
from haltwise_runtime.predicting import BATCH_SIZE
from haltwise_runtime.ranking import MOST_RIVALS
from haltwise_runtime.running import length_batches, spans_of

_Ranges = NDArray[np.float32]  # The lowest and the highest score among an input's segments: rule, input, step, 2.


@final
class Sweep:
    """One pass at full depth gives every fixed depth, and with that every input whose segments all halt together.

    Any other input is run for real, because halting one segment changes what the others compute.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        store: SampleStore,
        batch_size: int | None = None,
        rules: Sequence[StopRule] = (),
        *,
        keeps_scores: bool = False,
    ) -> None:
        """The pass notes the scores of these `rules`: by default, the model's own and its `rival`.

        If it `keeps_scores`, the first rule's are kept for each segment too.
        """
        self._keeps_scores = keeps_scores
        self.segment_logits: dict[int, NDArray[np.float32]] = {}  # By input that has been surveyed: segment, step.
        self.loaded, self.store, self.cap = loaded, store, loaded.config.core.max_steps
        self.depths = range(self.cap if loaded.core.merged else 1, self.cap + 1)  # A decoder can read no earlier step.
        self.has_leads = not loaded.graphs and _has_beliefs(loaded.network)  # An export holds one rule.
        has_rival = self.has_leads and not isinstance(loaded.network.stop_rule, Confidence)
        self.rival = Confidence(Confidence.Options()) if has_rival else None  # It needs no training.
        self._batch_size = batch_size or loaded.config.data.batch_size
        self._rules = list(rules) or [loaded.network.stop_rule, *filter(None, [self.rival])]
        self._known: dict[HaltingPolicy, list[Outcome]] = {}
        self._rivals: dict[int, Rivals] = {}  # By query that has been surveyed.

    def under(self, policy: HaltingPolicy) -> list[Outcome]:
        if not policy.is_gated and policy.scale == 1:
            policy = self.loaded.halting.fixed(policy.max_steps)
        if policy.merged and policy.is_gated and (policy.threshold or 0) > IDLEST_PAUSE:
            policy = policy.at(PADDING_ALONE)
        is_alike = not self.loaded.core.merged  # A second pass is the full one, unless a decoder guards it.
        if policy.retry and is_alike and not any(each.parts for each in self.at(1.0)):
            pairs = zip(self.under(replace(policy, retry=0.0)), self.at(1.0), strict=True)
            return [first.followed_by(full) if first.is_retried_by(policy) else first for first, full in pairs]
        if policy not in self._known:
            self._known[policy] = self._complete(policy, self._steps_under(policy))
        return self._known[policy]

    def at(self, threshold: float, rule: StopRule | None = None) -> list[Outcome]:
        """Under the model's own rule, or its `rival`."""
        return self.under(self.loaded.halting.at(threshold, rule))

    def fixed(self, steps: int) -> list[Outcome]:
        return self.under(self.loaded.halting.fixed(steps))

    def _steps_under(self, policy: HaltingPolicy) -> NDArray[np.int64]:
        """The fixed depth that it amounts to for each input, or 0."""
        is_unknown = policy.is_gated and (policy.rule not in self._rules or self.loaded.task._ranks)
        if policy.scale < 1 or policy.retry or is_unknown:
            return np.zeros(len(self.store), np.int64)
        if not policy.is_gated:
            return np.full(len(self.store), policy.max_steps)
        (_, ranges, are_logits), index = self._survey, self._rules.index(policy.rule)
        bar = on_scale(np.array(policy.threshold, np.float64), are_logits=are_logits[index])
        is_all_sure, is_any_sure = np.moveaxis(ranges[index] >= bar, 2, 0)
        first = (is_all_sure if policy.window == "input" else is_any_sure).argmax(axis=1)
        return np.where(is_all_sure[np.arange(len(first)), first], first + 1, 0)

    def forced(self, depths: Sequence[Sequence[int]]) -> list[Outcome]:
        """With a given depth for every segment."""
        alike = [max(each) if len(set(each) - {0}) == 1 else 0 for each in depths]
        return self._complete(self.loaded.halting.forcing(depths), np.array(alike))

    def shuffled(self, outcomes: Sequence[Outcome]) -> tuple[HaltingPolicy, list[Outcome]]:
        """With the depths of these, or of their first passes, dealt out at random."""
        dealt = shuffle_depths([each.first_depths for each in outcomes])
        return self.loaded.halting.forcing(dealt), self.forced(dealt)

    def by_step(self, index: int) -> list[Outcome]:
        """One input's outcome after each step, if the one pass gave those."""
        surveyed = self._survey[0]
        return [surveyed[index, step] for step in range(1, self.cap + 1) if (index, step) in surveyed]

    def steps_at(self, threshold: float) -> float:
        return mean_steps(self.at(threshold))

    def scores(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        return score(self.loaded.task, outcomes, self.store.targets)

    def agreement(self, outcomes: Sequence[Outcome]) -> float:
        return self.loaded.task.agreement(*([each.answer for each in side] for side in (outcomes, self.at(1.0))))

    def classes(self, outcomes: Sequence[Outcome]) -> Counter[str]:
        """How often each label or tag is the answer. Other tasks have none."""
        task, counts = self.loaded.task, Counter[str]()
        with suppress(HaltwiseError):
            for outcome in outcomes if task.target_kind in ("label", "tags") else ():
                counts.update(task.count(task.as_target(outcome.answer)))
        return counts

    @cached_property
    def full_classes(self) -> Counter[str]:
        return self.classes(self.at(1.0))

    def risks(self, outcomes: Sequence[Outcome]) -> list[float]:
        task = self.loaded.task
        risks = [task.risk(ours.answer, full.answer) for ours, full in zip(outcomes, self.at(1.0), strict=True)]
        if not all(0 <= each <= 1 for each in risks):
            raise HaltwiseError(f"{type(task).__name__}.risk must lie from 0 to 1, or nothing can be guaranteed.")
        return risks

    def forget(self, threshold: float) -> None:
        if threshold < 1:
            self._known.pop(self.loaded.halting.at(threshold), None)

    def forget_halting(self) -> None:
        self._known = {policy: each for policy, each in self._known.items() if not policy.is_gated}

    @property
    def is_surveyed(self) -> bool:
        """Whether fixed depths and exits of whole inputs cost no further pass."""
        return len(self._survey[0]) == len(self.store) * self.cap

    def stand_in_for_labels(self) -> None:
        """Make full depth's answers the targets of a store that has none."""
        task = self.loaded.task
        for index, outcome in enumerate(self.at(1.0)):
            *_, sample = windows_of(self.store[index])
            self.store.targets[index] = task.check(task.as_target(outcome.answer), sample)

    def _complete(self, policy: HaltingPolicy, steps: NDArray[np.int64]) -> list[Outcome]:
        """`steps` has the fixed depth that `policy` amounts to for each input, or 0."""
        surveyed = self._survey[0]
        found = {
            index: surveyed[key] for index, step in enumerate(steps.tolist()) if (key := (index, step)) in surveyed
        }
        if policy.is_gated and policy.rule._ranks and policy.rule in self._rules:
            found |= {index: each.under(policy, self._rules.index(policy.rule)) for index, each in self._rivals.items()}
        if rest := [index for index in range(len(self.store)) if index not in found]:
            outcomes = run_depth(self.loaded, self.store.part(rest), policy.of(rest), self._batch_size, "Trying depths")
            found.update(zip(rest, outcomes, strict=True))
        return [found[index] for index in range(len(self.store))]

    @cached_property
    def _survey(self) -> tuple[dict[tuple[int, int], Outcome], _Ranges, list[bool]]:
        """The outcome by input and step, the scores, and which are logits.

        Long inputs, written answers and exports are left out.
        """
        store, outcomes = self.store, dict[tuple[int, int], Outcome]()
        ranges = np.zeros((len(self._rules), len(store), self.cap, 2), np.float32)
        are_logits, policy = [False] * len(self._rules), self.loaded.halting.at(1.0)
        policy = replace(policy, retry=0.0 if self.has_leads else None)
        is_left_out = not store.task._is_one_pass or self.loaded.graphs
        batches = [] if is_left_out else length_batches(store.lengths, self._batch_size)
        if batches and store.task._ranks:
            for index in tracked(range(len(store)), "Running every depth"):
                outcomes |= self._survey_query(index, policy)
            return outcomes, ranges, are_logits
        for batch in tracked(batches, "Running every depth"):
            samples = {index: each for index in batch if isinstance(each := store[index], Sample)}
            if samples:
                targets = [store.targets[index] for index in samples] if store.is_labelled else None
                watcher = _Watcher(self.loaded.network, self._rules, len(samples), are_logits)
                watcher.window = policy.window if self._keeps_scores else None
                steps = list(
                    _each_step(self.loaded, [Request(each, policy) for each in samples.values()], watcher, targets)
                )
                for step, found in enumerate(steps + steps[-1:] * (self.cap - len(steps)), 1):  # A cap may be lower.
                    outcomes |= {(index, step): each for index, each in zip(samples, found, strict=True)}
                ranges[:, list(samples)] = watcher.ranges
                if self._keeps_scores:
                    self.segment_logits |= zip(samples, watcher.segment_logits(steps[0]), strict=True)
        return outcomes, ranges, are_logits

    def _survey_query(self, index: int, policy: HaltingPolicy) -> dict[tuple[int, int], Outcome]:
        query = self.store[index]
        if isinstance(query, Sample) or len(samples := list(query)) > MOST_RIVALS:
            return {}
        watcher = _Watcher(self.loaded.network, self._rules, len(samples), [False] * len(self._rules))
        steps = list(_each_step(self.loaded, [Request(each, policy) for each in samples], watcher, None))
        self._rivals[index] = rivals = Rivals(self.loaded, query, spans_of(samples), steps, watcher.ranges[..., 0])
        if self._keeps_scores:
            self.segment_logits[index] = rivals.gaps()
        return {(index, step): rivals.at([step] * len(samples)) for step in range(1, len(steps) + 1)}


def sweep_of(model: Model, data: DataSource, split: str | None) -> Sweep:
    """A model that was chosen without labels can be measured without them, with its own answers in their place."""
    loaded = model._loaded
    try:
        with attempt():
            return Sweep(loaded, split_store(model, data, split), BATCH_SIZE)
    except HaltwiseError as error:
        if "agreement" not in loaded.calibration.validation.get("goal", ()):
            raise
        sweep = Sweep(loaded, split_store(model, data, split, is_labelled=False), BATCH_SIZE)
        notice(f"{loaded.task.metric} is against full depth's answers, for want of labels. {first_cause(error)}")
    sweep.stand_in_for_labels()
    return sweep


@final
class _Watcher:
    """Notes what each rule would have said, in a run in which nothing halts before its cap."""

    def __init__(self, network: Network, rules: Sequence[StopRule], inputs: int, are_logits: list[bool]) -> None:
        self._network, self._rules, self._are_logits = network, rules, are_logits
        self._memories: dict[int, torch.Tensor | None] = {}
        self._owners = torch.empty(0)  # The input of each row of those.
        self.ranges: _Ranges = np.full((len(rules), inputs, network.core.options.max_steps, 2), np.nan, np.float32)
        self.ranges[:, :, -1] = np.inf  # At the cap everything halts.
        self.window: Window | None = None  # Once it is set, each segment's score under the first rule is noted.
        self._noted: list[tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]] = []

    def __call__(self, running: Running) -> torch.Tensor:
        inputs, starts = np.unique(running.inputs.numpy(force=True), return_index=True)
        for index, rule in enumerate(self._rules):
            memory = self._memories.get(index)
            memory = None if memory is None else memory[torch.isin(self._owners, running.inputs)]
            scores = rule._scores(self._network, replace(running, memory=memory))
            self._are_logits[index] = scores._are_logits
            self._memories[index], values = scores.memory, scores.values.float().numpy(force=True)
            ends = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)], axis=1)
            self.ranges[index, inputs, running.step - 1] = ends
            if index == 0 and self.window is not None:
                self._note(running, values if scores._are_logits else logit(values.clip(0, 1)), starts)
            if scores.shares is not None:  # A rule that mixes the steps' read-outs gives no fixed depth's answer.
                self.ranges[index, inputs] = np.nan, np.inf
        self._owners = running.inputs
        return torch.zeros_like(running.inputs)

    def _note(self, running: Running, logits: NDArray[Any], starts: NDArray[Any]) -> None:
        """A segment halts by the least score within its window."""
        if self.window == "input":
            logits = np.minimum.reduceat(logits, starts).repeat(np.diff([*starts, len(logits)]))
        elif self.window:
            around = np.append(logits, np.float64(np.inf))[running.neighbours(self.window).numpy(force=True)]
            logits = np.minimum(logits, around.min(axis=1, initial=np.inf))
        self._noted.append((running.step, running.inputs.numpy(force=True), running.segments.numpy(force=True), logits))

    def segment_logits(self, outcomes: Sequence[Outcome]) -> list[NDArray[np.float32]]:
        """For each input, by segment and step. Where the rule was not asked, it is minus infinity."""
        counts = [len(each.depths) for each in outcomes]
        found = np.full((len(counts), max(counts), self.ranges.shape[2]), -np.inf, np.float32)
        for step, inputs, segments, logits in self._noted:
            found[inputs, segments, step - 1] = logits
        return [each[:count] for each, count in zip(found, counts, strict=True)]


@torch.inference_mode()
def _each_step(
    loaded: LoadedModel, requests: Sequence[Request], watcher: _Watcher, targets: Sequence[Any] | None
) -> Iterator[list[Outcome]]:
    """One batch at full depth, with the outcomes of stopping after each step."""
    runner, task, samples = loaded.runner, loaded.task, [each.sample for each in requests]
    encoded = None if targets is None else dict(zip(requests, map(task.encode, targets, samples), strict=True))
    batch, tokens = runner.encode(requests)
    with runner.precision():
        state = runner.start(requests, tokens)
    while not state.is_done:
        with runner.precision():
            finished = runner.finish(requests, state := loaded.network.core.step(state, watcher), batch)
        yield runner.outcomes(finished, task.decode, encoded)


def _has_beliefs(network: Network) -> bool:
    options = network.core.options
    read_out = network.core.zeros(1, options.pooled_dim if network.head.is_pooled else options.dim)
    return network.head.beliefs(read_out) is not None
