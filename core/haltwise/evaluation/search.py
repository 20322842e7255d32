"""Finds the policy of each kind that executes least and keeps a promise."""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple, final

from scipy.special import logit

from haltwise.data.store import SampleStore
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.ladders import Kind, Ladder, ladders, stop_rules
from haltwise.evaluation.promise import Promise
from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.assembly import build_policy
from haltwise.inference.loaded import LoadedModel
from haltwise.progress import say
from haltwise_runtime.architecture import Unsupported
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.errors import notice
from haltwise_runtime.idling import PADDING_ALONE
from haltwise_runtime.options import Component
from haltwise_runtime.policy import HaltingPolicy, Outcome, mean_steps
from haltwise_runtime.predicting import BATCH_SIZE

_PROBED_INPUTS = 16
_PROBE_ERROR = 1.02
_PROMISING = 1.1  # A ladder whose best costs no more than this, against the best of all, is looked at closely.


class Trial(NamedTuple):
    kind: Kind
    config: PolicyConfig
    policy: HaltingPolicy
    outcomes: list[Outcome]
    cost: float  # Its FLOPs, over those of full depth.
    safer: Sequence[PolicyConfig] = ()  # Others like it, the most cautious first.


class _OutOfTime(Exception):
    pass


@final
class Search:
    def __init__(self, loaded: LoadedModel, store: SampleStore, promise: Promise, deadline: float = math.inf) -> None:
        """It starts no try that would end after the `deadline`, on the monotonic clock."""
        self.loaded, self.promise, self._deadline, self._store = loaded, promise, deadline, store
        self.rules = stop_rules(loaded, has_leads=Sweep(loaded, store).has_leads)
        self._rule = cache(lambda text: build_policy(loaded, PolicyConfig.model_validate_json(text)).rule)
        watched = [self.policy(PolicyConfig(stop_rule=each)).rule for each in self.rules]
        self.sweep, self._flops = Sweep(loaded, store, BATCH_SIZE, watched), Flops(loaded, store)
        started = time.monotonic()
        self._full = self.sweep.at(1.0)
        self.pass_seconds = time.monotonic() - started
        self._may_retry = self.sweep.has_leads and all(each.lead is not None for each in self._full)
        self._depths: list[tuple[PolicyConfig, float]] = []  # The mean steps of all that was tried.
        self.full = self.trial("fixed", PolicyConfig(steps=self.sweep.cap))
        self.kept: list[Trial] = []  # The cheapest of each ladder and kind.

    def policy(self, config: PolicyConfig) -> HaltingPolicy:
        """Equal configs share their rule, by which the sweep knows them."""
        rule: Component = config.stop_rule or self.loaded.config.stop_rule
        return config.build(self.loaded.config.core, self._rule(PolicyConfig(stop_rule=rule).model_dump_json()))

    def trial(self, kind: Kind, config: PolicyConfig, safer: Sequence[PolicyConfig] = ()) -> Trial:
        policy = self.policy(config)
        # A bar of 0 retries nothing, but has each input's lead noted, from which any other bar's outcomes follow.
        outcomes = self.sweep.under(replace(policy, retry=config.retry or 0.0) if self._may_retry else policy)
        self._depths.append((config, mean_steps(outcomes)))
        return Trial(kind, config, policy, outcomes, self._cost(policy, outcomes, self._full), safer)

    def _cost(self, policy: HaltingPolicy, outcomes: Sequence[Outcome], full: Sequence[Outcome]) -> float:
        return self._flops.under(policy, outcomes) / self._flops.under(policy.fixed(self.sweep.cap), full)

    def best(self, *kinds: Kind) -> list[Trial]:
        """The cheapest first."""
        return sorted((each for each in self.kept if each.kind in kinds), key=lambda each: each.cost)

    def by_threshold(self, config: PolicyConfig | None) -> list[dict[str, float]]:
        """The depths of those that were tried and differ from it in their threshold alone."""
        same = config and config.changed(threshold=None)
        return [
            {"threshold": each.threshold, "mean_steps": steps}
            for each, steps in self._depths
            if each.threshold and each.changed(threshold=None) == same
        ]

    def run(self) -> None:
        self._keep([self._shallowest()])
        try:
            for ladder in ladders(self.loaded, self._store, self.rules):
                with suppress(Unsupported):
                    self._climb(ladder)
                self.sweep.forget_halting()
        except _OutOfTime:
            notice("time ran out before every policy had been tried. A longer --max-time may find a faster one.")

    def _shallowest(self) -> Trial:
        """Of the fixed depths. Where each costs a pass, it is found by halving."""
        early = self.sweep.depths[:-1]

        def holds(steps: int) -> bool:
            return self.promise.is_kept(self.sweep, self.sweep.fixed(steps), is_one_of_many=False)

        if self.sweep.is_surveyed:
            steps = next(filter(holds, early), self.sweep.cap)
        else:
            steps = self.sweep.depths[bisect_left(early, True, key=holds)]
        deeper = [PolicyConfig(steps=each) for each in reversed(early) if each > steps]
        return self.trial("fixed", PolicyConfig(steps=steps), deeper)

    def _keep(self, trials: Sequence[Trial]) -> None:
        for kind in dict.fromkeys(each.kind for each in trials):
            best = min((each for each in trials if each.kind == kind), key=lambda each: each.cost)
            if best.cost < self._bar(kind) and best.cost < 1:
                say(f"  {best.cost:.0%} of the FLOPs: {describe_policy(best.config)}")
            self.kept += [best] if best.cost < 1 or kind == "fixed" else []

    def _bar(self, kind: Kind) -> float:
        return min((each.cost for each in self.best(kind)), default=1.0)

    def _climb(self, ladder: Ladder) -> None:
        """Halve toward the boldest rung that holds. A second pass may mend a bolder one, so look round the best."""
        tried: dict[int, list[Trial] | None] = {}  # By rung: what kept the promise there.

        def breaks(index: int) -> bool:
            tried[index] = found = self._try(ladder, index, [t for each in tried.values() for t in each or ()])
            return found is not None and not any(each.config.retry is None for each in found)

        try:
            bisect_left(range(len(ladder.rungs)), True, key=breaks)
            while costs := [(trial.cost, index) for index, each in tried.items() for trial in each or ()]:
                cost, best = min(costs)
                untried = [n for n in (best + 1, best - 1) if 0 <= n < len(ladder.rungs) and n not in tried]
                if not untried or cost > _PROMISING * min(each.cost for each in self.kept):
                    break
                breaks(untried[0])
        finally:
            self._keep([trial for each in tried.values() for trial in each or ()])

    def _try(self, ladder: Ladder, index: int, found: Sequence[Trial]) -> list[Trial] | None:
        """The rung if it keeps the promise, or else with a second pass. `None` if it is too dear to matter."""
        config, cost = ladder.rungs[index], 0.0
        is_replayed = config.window == "input" or self.policy(config).rule._ranks
        if not (is_replayed and self.sweep.is_surveyed):  # Or else its outcomes are known already.
            self._check_time(0)
            bar = min([self._bar(ladder.kind), *(each.cost for each in found if each.kind == ladder.kind)])
            if (cost := self._probed_cost(self.policy(config))) >= min(bar * _PROBE_ERROR, 1):
                return None
            self._check_time(cost)
        trial = self.trial(ladder.kind, config, ladder.rungs[:index])
        if self.promise.is_kept(self.sweep, trial.outcomes, is_one_of_many=True):
            return [trial]
        return self._retried(trial) if self._may_retry else []

    def _probed_cost(self, policy: HaltingPolicy) -> float:
        some = range(0, len(self._store), max(1, len(self._store) // _PROBED_INPUTS))
        outcomes = run_depth(self.loaded, self._store.part(some), policy, BATCH_SIZE, "Trying a policy")
        return self._cost(policy, outcomes, [self._full[index] for index in some])

    def _check_time(self, cost: float) -> None:
        if time.monotonic() + cost * self.pass_seconds > self._deadline:
            raise _OutOfTime

    def _retried(self, first: Trial) -> list[Trial]:
        """With the fewest second passes that keep the promise, of as many as could still save anything."""
        leads = sorted(each.lead or 0.0 for each in first.outcomes)[: math.ceil(len(first.outcomes) * (1 - first.cost))]
        configs = [first.config.changed(retry=round(each, 4)) for each in leads if each > 1e-4]

        def holds(config: PolicyConfig) -> bool:
            return self.promise.is_kept(self.sweep, self.sweep.under(self.policy(config)), is_one_of_many=True)

        index = bisect_left(configs, True, key=holds)
        kind: Kind = "whole inputs" if first.kind == "static" else first.kind
        return [self.trial(kind, each, configs[:index:-1]) for each in configs[index : index + 1]]


def describe_policy(config: PolicyConfig) -> str:
    rule, threshold = config.stop_rule, config.threshold or 0
    if rule is not None and rule.options.get("ranked"):
        parts = [f"{1 - threshold:.1%} of the segments merge at each step"]
    elif config.merged:
        parts = ["padding halts" if threshold >= PADDING_ALONE else f"padding and pauses halt at {threshold:g}"]
        parts += [f"one token for {config.merged}"]
    elif rule is not None and rule.name == "outranked":
        parts = [f"passages halt once they trail the top k by {logit(threshold):.2f}"]
    elif config.threshold is not None:
        who = "whole inputs halt" if config.window == "input" else "segments halt"
        parts = [f"{who} by {rule.name if rule else 'its rule'} at {threshold:.7g}"]
        parts += [f"window {config.window}"] if config.window not in (None, 0, "input") else []
        parts += [f"store {config.store}"] if config.store not in (None, "keep") else []
    else:
        parts = [f"a fixed depth of {config.steps}"] if config.steps else []
    parts += [f"{config.scale:.0%} of the resolution"] if config.scale < 1 else []
    parts += [f"a second pass for unsure answers (retry {config.retry:.2f})"] if config.retry else []
    return ", ".join(parts)
