"""Times the cheapest policies that keep a promise, and gives a model the fastest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, get_args

import torch

from haltwise.data.store import SampleStore
from haltwise.evaluation.ladders import Kind
from haltwise.evaluation.promise import check_variety
from haltwise.evaluation.scoring import drop
from haltwise.evaluation.search import Search, Trial, describe_policy
from haltwise.evaluation.selection import examples_needed, learn_then_test, statement
from haltwise.evaluation.sweep import Sweep
from haltwise.evaluation.timing import Timed, batches_of, time_runs
from haltwise.inference.assembly import with_stop_rule
from haltwise.inference.loaded import LoadedModel
from haltwise.progress import say
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.errors import notice
from haltwise_runtime.policy import Outcome, mean_steps

_CLEAR_GAIN = 1.03  # Within timing's noise, the simpler policy is taken.
_IMPLAUSIBLE_GAIN = 1.25  # In time, beyond that in FLOPs.
_FINALISTS = 3
_REPEATS = 3
_CERTIFIED_RUNGS = 5


def choose_fastest(
    search: Search,
    batch_size: int,
    seconds: float,
    source: Callable[[Sequence[Any]], object] | None = None,
    guarantee: tuple[SampleStore, float] | None = None,
) -> tuple[LoadedModel, list[Outcome]]:
    """The model, and its outcomes on the search's inputs. Timing takes about so many `seconds`.

    A `guarantee` has inputs that nothing has used, and a confidence.
    """
    simple = [*search.best("fixed"), *search.best("static")[:2]]
    rival_depths = simple if search.loaded.task._ranks else []
    simple = [search.full] if rival_depths else simple  # A reranker's best passages must keep the source's scores.
    adaptive = [*search.best("whole inputs")[:1], *search.best("segments")[:_FINALISTS]]
    adaptive = [each for each in adaptive if each.cost < simple[0].cost]
    say("Timing the best policies")
    if source is not None and not _uncut(search):
        notice("the source is not timed: it would cut these long inputs short.")
        source = None
    times = _seconds(search, [search.full, *rival_depths, *simple, *adaptive], source, batch_size, seconds)
    if any(
        times[each.policy] * _IMPLAUSIBLE_GAIN < each.cost * times[search.full.policy] for each in simple + adaptive
    ):
        notice("some times are better than their FLOPs explain. If other work was running, the speed-ups are noise.")
    chosen, certificate = _quickest(times, simple[:1], simple, adaptive), dict[str, Any]()
    if guarantee is not None:
        say("Certifying the fastest")
        sweep, confidence, tolerance = Sweep(search.loaded, guarantee[0]), guarantee[1], search.promise.tolerance
        certified = [_certified(search, each, sweep, confidence) for each in (simple[0], chosen)]
        if certified[1].config != chosen.config:
            notice(f"these inputs cannot certify the fastest policy ({describe_policy(chosen.config)}). More might.")
        if untimed := [each for each in certified if each.policy not in times]:
            again = _seconds(search, [search.full, *untimed], None, batch_size, seconds / 3)
            times |= {
                name: each * times[search.full.policy] / again[search.full.policy] for name, each in again.items()
            }
        chosen = _quickest(times, certified[:1], certified[1:])
        risk = fmean(sweep.risks(sweep.under(chosen.policy)))
        certificate = {"risk": risk, "guarantee": statement(search.loaded.task, tolerance, confidence)}
        certificate["certifying_examples"] = len(sweep.store)
    check_variety(search.sweep)

    rivals = {"full": search.full} | {
        kind: min(trials, key=lambda each: times.get(each.policy, math.inf))
        for kind in get_args(Kind)
        if (trials := search.best(kind))
    }
    rivals |= {} if chosen is search.full else {chosen.kind: chosen}
    reference = times.get("source", times[search.full.policy])
    rows = [_row(search, name, each, times.get(each.policy), reference) for name, each in rivals.items()]
    if source is not None:
        rows.insert(0, rows[0] | {"name": "source", "ms": 1000 * reference, "speedup": 1.0, "policy": None})
    ours = _row(search, chosen.kind, chosen, times[chosen.policy], reference)
    report = {
        **{key: value for key, value in ours.items() if key != "name"},
        "kind": chosen.kind,
        "description": describe_policy(chosen.config),
        "threshold": chosen.config.threshold,
        "max_steps": search.sweep.cap,
        "examples": len(search.sweep.store),
        "goal": search.promise.as_json(),
        "guaranteed": guarantee is not None,
        **certificate,
        "batch_size": batch_size,
        "device": str(search.loaded.device),
        "threads": torch.get_num_threads(),
        "rows": rows,
    }
    return _with_choice(search, chosen, rivals, report), chosen.outcomes


def _quickest(times: Mapping[object, float], *simplest_first: Sequence[Trial]) -> Trial:
    """A gain must show in FLOPs as well, so that noise cannot choose a policy that saves nothing."""
    chosen, *others = (min(trials, key=lambda each: times[each.policy]) for trials in simplest_first if trials)
    for other in others:
        if min(times[chosen.policy] / times[other.policy], chosen.cost / other.cost) > _CLEAR_GAIN:
            chosen = other
    return chosen


def _seconds(
    search: Search, trials: Sequence[Trial], source: Timed | None, batch_size: int, seconds: float
) -> dict[object, float]:
    """For an input, by policy. Whole batches are taken from among all, so that they are padded as all would be."""
    store, every = search.sweep.store, range(len(search.sweep.store))
    runs: dict[object, Timed] = {each.policy: (search.loaded, each.policy) for each in trials}
    runs |= {} if source is None else {"source": source}
    a_round = search.pass_seconds * (sum(each.cost for each in trials) + (source is not None))
    batches = batches_of(store, _uncut(search) or every, batch_size)
    stride = min(math.ceil(a_round / (seconds / 1.5)), len(batches))  # One batch is also run to warm up.
    indices = [index for batch in batches[(stride - 1) // 2 :: stride] for index in batch]
    repeats = min(max(int(seconds / a_round) - 1, 1), _REPEATS)
    times, _ = time_runs(runs, store, indices, batch_size, repeats)
    return {name: each.seconds / len(indices) for name, each in times.items()}


def _uncut(search: Search) -> list[int]:
    """The inputs that a source would read whole."""
    return [index for index, each in enumerate(search.full.outcomes) if search.loaded.task._ranks or not each.parts]


def examples_to_certify(tolerance: float, confidence: float) -> int:
    return examples_needed(tolerance, _of_each_ladder(confidence))


def _of_each_ladder(confidence: float) -> float:
    """Both the fastest policy and the fixed depths are tested, so each has half of the chance of error."""
    return (1 + confidence) / 2


def _certified(search: Search, goal: Trial, sweep: Sweep, confidence: float) -> Trial:
    """The boldest that the sweep's new inputs certify, on the way from full depth to the `goal`."""
    stride = max(1, math.ceil(len(goal.safer) / _CERTIFIED_RUNGS))
    configs = [*goal.safer[len(goal.safer) % stride :: stride], goal.config]

    def risks_of(config: PolicyConfig) -> list[float]:
        return sweep.risks(sweep.under(search.policy(config)))

    full = search.full
    config = learn_then_test(configs, risks_of, search.promise.tolerance, _of_each_ladder(confidence), full.config)
    return full if config == full.config else goal if config == goal.config else search.trial(goal.kind, config)


def _row(search: Search, name: str, trial: Trial, seconds: float | None, reference: float) -> dict[str, Any]:
    sweep, task = search.sweep, search.loaded.task
    row = {
        "name": name,
        "policy": trial.config.as_json(),
        "agreement": sweep.agreement(trial.outcomes),
        "mean_steps": mean_steps(trial.outcomes),
        "flops_share": trial.cost,
        "ms": seconds and 1000 * seconds,
        "speedup": seconds and reference / seconds,
    }
    if not sweep.store.is_labelled:
        return row
    ours, full = (sweep.scores(each.outcomes)["metrics"] for each in (trial, search.full))
    return row | {"metric": task.metric, "metrics": ours, "full_metrics": full, "drop": drop(task, ours, full)}


def _with_choice(search: Search, chosen: Trial, rivals: dict[str, Trial], report: dict[str, Any]) -> LoadedModel:
    """Where a fixed depth has won, the best halting is saved behind it, for `bench` and for other thresholds."""
    loaded, is_fixed = search.loaded, chosen.config.threshold is None and not chosen.config.retry
    adaptive = [rivals[kind] for kind in ("segments", "whole inputs") if kind in rivals]
    halting = min(adaptive, key=lambda each: each.cost).config if adaptive else None
    halting = halting if is_fixed else chosen.config
    if halting is not None and halting.stop_rule is not None:
        loaded = with_stop_rule(loaded, halting.stop_rule)
    validation = {
        "examples": len(search.sweep.store),
        "max_drop": search.promise.tolerance,
        "goal": search.promise.as_json(),
        "fixed_steps": rivals["fixed"].policy.max_steps,
        "rivals": {name: rivals[name].config.as_json() for name in ("static", "whole inputs") if name in rivals},
        "by_threshold": search.by_threshold(halting),
    }
    is_taught = loaded.calibration.has_gate or loaded.core.matching
    can_halt = search.rules and (is_taught or loaded.calibration.threshold is not None)
    calibration = replace(
        loaded.calibration,
        threshold=(1.0 if can_halt else None) if halting is None else halting.threshold,
        policy=PolicyConfig() if halting is None else halting.changed(stop_rule=None, threshold=None),
        steps=chosen.policy.max_steps if is_fixed else None,
        scale=chosen.config.scale if is_fixed else 1.0,
        validation=validation,
        report=report | {"stop_rule": loaded.config.stop_rule.name},
    )
    return replace(loaded, calibration=calibration)
