"""Sets a model's threshold from what its user wants: a depth, a latency, or a bound on what is lost."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, final

from haltwise.data.discovery import DataSource
from haltwise.evaluation.calibration_data import calibration_store
from haltwise.evaluation.fastest import choose_fastest, examples_to_certify
from haltwise.evaluation.promise import Promise, check_tolerance
from haltwise.evaluation.scoring import drop
from haltwise.evaluation.search import Search
from haltwise.evaluation.selection import (
    FINE_THRESHOLDS,
    choose_depths,
    examples_needed,
    highest_within,
    learn_then_test,
    statement,
    threshold_for_steps,
)
from haltwise.evaluation.sweep import Sweep
from haltwise.evaluation.timing import time_runs
from haltwise.inference.assembly import with_stop_rule
from haltwise.inference.datasets import with_data
from haltwise.inference.folder import write_stop_rules
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, open_model
from haltwise.outputs import claiming
from haltwise.registry.registry import Plugins
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.options import Component
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.policy import mean_steps as executed_steps
from haltwise_runtime.running import chunk_size

_TIMED_BATCHES, _TIMED_REPEATS = 100, 3
_TIMING_SECONDS = 60
_NO_GOALS = ("batch_size", "fastest")


@final
@dataclass(frozen=True)
class _Goal:
    max_drop: float | None
    confidence: float | None
    mean_steps: float | None
    latency_ms: float | None
    steps: int | None
    batch_size: int
    fastest: bool

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.max_drop, self.mean_steps, self.latency_ms, self.steps)) != 1:
            raise HaltwiseError("give one of --max-drop, --mean-steps, --latency-ms and --steps.")
        if self.confidence is not None and not self.max_drop:
            raise HaltwiseError("--confidence goes with a --max-drop above 0.")
        if self.fastest and self.max_drop is None:
            raise HaltwiseError("--fastest goes with --max-drop.")
        check_tolerance(self.max_drop, None)
        if self.confidence is not None and not 0 < self.confidence < 1:
            raise HaltwiseError(f"--confidence is {self.confidence:g}; it must lie between 0 and 1, such as 0.95.")
        if self.latency_ms is not None and not 0 < self.latency_ms < math.inf:
            raise HaltwiseError(f"--latency-ms is {self.latency_ms:g}; it must be above 0.")


def calibrate(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    *,
    max_drop: float | None = None,
    confidence: float | None = None,
    mean_steps: float | None = None,
    latency_ms: float | None = None,
    steps: int | None = None,
    fastest: bool = False,
    batch_size: int = 1,
    stop_rule: str | None = None,
    split: str | None = None,
    stream: str | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Choose the threshold for one goal, save it in the model's folder, and return what `calibrate --json` prints.

    `latency_ms` bounds the 95th percentile for a batch of `batch_size`. `stop_rule` also changes the rule.
    `steps` saves a fixed depth in place of halting, until the next calibration. `fastest` tries every kind of policy,
    fixed depths too, and saves the one that is quickest at `batch_size`.
    """
    goal = _Goal(max_drop, confidence, mean_steps, latency_ms, steps, batch_size, fastest)
    opened = open_model(model, stream, device, plugins)
    done = {
        each._stream: _calibrated(each, its_data, goal, stop_rule, split) for each, its_data in with_data(opened, data)
    }
    with claiming(opened._folder):
        write_stop_rules(opened._folder, done)
    opened._all.update(done)  # Only now, so that a refusal leaves a loaded model as it was.
    opened._origin.note_saving()
    reports = {name: dict(loaded.calibration.report) for name, loaded in done.items()}
    return next(iter(reports.values())) if len(reports) == 1 else {"streams": reports}


def _calibrated(model: Model, data: DataSource, goal: _Goal, stop_rule: str | None, split: str | None) -> LoadedModel:
    if goal.steps is not None:
        return _at_fixed_depth(model, data, goal.steps, split)
    if goal.max_drop is not None and (graphs := model._loaded.graphs) and graphs.manifest.precision == "int8":
        notice("the drop counts from full depth in int8. To bound int8's own loss as well, export again with --data.")
    if goal.fastest:
        return _fastest(model, data, goal, stop_rule, split)
    loaded, core = _with_rule(model._loaded, stop_rule), model._loaded.config.core
    # With a second pass, a lower threshold might cost more. But a decoder needs it against loops.
    plain = loaded.calibration.policy.changed(scale=1.0, **({} if core.merged else {"retry": None}))
    loaded = replace(loaded, calibration=replace(loaded.calibration, policy=plain))
    if goal.mean_steps is not None and not core._least_steps <= goal.mean_steps <= core.max_steps:
        raise HaltwiseError(
            f"--mean-steps is {goal.mean_steps:g}; this model takes {core._least_steps} to {core.max_steps}."
        )
    is_guaranteed = goal.confidence is not None
    needs_labels = goal.max_drop is not None and not is_guaranteed
    sweep = Sweep(loaded, calibration_store(model, data, split, needs_labels=needs_labels, needs_unseen=is_guaranteed))
    threshold, found, validation = None, dict[str, Any](), loaded.calibration.validation
    if goal.max_drop is not None and goal.confidence is not None:
        threshold, found = _with_guarantee(sweep, goal.max_drop, goal.confidence)
    elif goal.latency_ms is not None:
        threshold, found = _within_latency(sweep, goal.latency_ms, goal.batch_size)
    elif goal.mean_steps is not None:
        threshold = threshold_for_steps(sweep, goal.mean_steps)
    if sweep.store.is_labelled:
        tolerance = goal.max_drop if needs_labels and goal.max_drop is not None else loaded.config.halting.max_drop
        choice = choose_depths(sweep, tolerance, halts=True, threshold=threshold)
        threshold = choice["chosen"]["threshold"]
        if split in (None, "validation"):  # The baselines of `bench` are never chosen on the test split.
            keeps_curve = not needs_labels and stop_rule is None and "by_threshold" in validation
            validation = choice | ({"by_threshold": validation["by_threshold"]} if keeps_curve else {})
    assert threshold is not None
    report = {
        "threshold": threshold,
        "stop_rule": loaded.config.stop_rule.name,
        **figures(sweep, sweep.at(threshold)),
        "guaranteed": is_guaranteed,
        "goal": {name: value for name, value in vars(goal).items() if value is not None and name not in _NO_GOALS},
        **found,
    }
    chosen = replace(
        loaded.calibration, threshold=threshold, steps=None, scale=1.0, validation=validation, report=report
    )
    return replace(loaded, calibration=chosen)


def _at_fixed_depth(model: Model, data: DataSource, steps: int, split: str | None) -> LoadedModel:
    model._loaded.policy_for(None, steps)
    sweep = Sweep(model._loaded, calibration_store(model, data, split, needs_labels=False, needs_unseen=False))
    report = {"threshold": None, **figures(sweep, sweep.fixed(steps)), "guaranteed": False, "goal": {"steps": steps}}
    return replace(model._loaded, calibration=replace(model._loaded.calibration, steps=steps, scale=1.0, report=report))


def _fastest(model: Model, data: DataSource, goal: _Goal, stop_rule: str | None, split: str | None) -> LoadedModel:
    assert goal.max_drop is not None
    chunk_size(goal.batch_size)
    loaded = model._loaded if stop_rule is None else _with_rule(model._loaded, stop_rule)
    is_guaranteed = goal.confidence is not None
    store = calibration_store(model, data, split, needs_labels=not is_guaranteed, needs_unseen=is_guaranteed)
    promise, guarantee = Promise("risk" if is_guaranteed else "drop", goal.max_drop), None
    if goal.confidence is not None:  # What chooses a policy cannot also certify it.
        certifying = examples_to_certify(goal.max_drop, goal.confidence)
        if len(store) < (needed := certifying + promise.examples_needed):
            raise HaltwiseError(
                f"choosing a policy and then certifying it needs at least {needed:,} unseen examples, and there are "
                f"{len(store):,}. Add more, which need no labels, or leave out --fastest."
            )
        order, count = random.Random(0).sample(range(len(store)), len(store)), certifying + (len(store) - needed) // 2
        store, guarantee = store.part(sorted(order[count:])), (store.part(sorted(order[:count])), goal.confidence)
    (search := Search(loaded, store, promise)).run()
    chosen, _ = choose_fastest(search, goal.batch_size, _TIMING_SECONDS, None, guarantee)
    if split in (None, "validation"):
        return chosen
    return replace(chosen, calibration=replace(chosen.calibration, validation=loaded.calibration.validation))


def figures(sweep: Sweep, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    found = {"examples": len(outcomes), "mean_steps": executed_steps(outcomes), "max_steps": sweep.cap}
    if not sweep.store.is_labelled:
        return found
    task, (ours, full) = sweep.loaded.task, (sweep.scores(each)["metrics"] for each in (outcomes, sweep.at(1.0)))
    return {**found, "metric": task.metric, "metrics": ours, "full_metrics": full, "drop": drop(task, ours, full)}


def _with_rule(loaded: LoadedModel, name: str | None) -> LoadedModel:
    """Another rule leaves behind the rest of a policy that was found for the old one."""
    config = loaded.config
    if loaded.graphs and (name not in (None, config.stop_rule.name) or loaded.calibration.threshold is None):
        raise HaltwiseError(
            "an export holds only the stop rule that it was made with. Calibrate the model, and export again."
        )
    if name not in (None, config.stop_rule.name):
        loaded = with_stop_rule(loaded, Component(name=name))
        loaded = replace(loaded, calibration=replace(loaded.calibration, policy=PolicyConfig()))
    network = loaded.network
    if network.stop_rule.needs_gate and not loaded.calibration.has_gate:
        way_out = "or pass --stop-rule confidence, which needs none"
        raise HaltwiseError(f"this model has no gate. Train one with `haltwise train distil --init`, {way_out}.")
    if network.core.exits.are_untrained:
        notice("this model's exits are untrained, so halting will cost it much. Run `haltwise train distil --init`.")
    objective = loaded.objective_class if name else None
    if objective and network.stop_rule.needs_gate and name != objective.default_stop_rule:
        notice(f"this gate was trained for the rule {objective.default_stop_rule!r}, and may do worse under {name!r}.")
    return loaded


def _with_guarantee(sweep: Sweep, tolerance: float, confidence: float) -> tuple[float, dict[str, Any]]:
    task, needed = sweep.loaded.task, examples_needed(tolerance, confidence)
    if len(sweep.store) < needed:
        reachable = math.ceil(-1000 * math.expm1(math.log1p(-confidence) / len(sweep.store))) / 1000
        raise HaltwiseError(
            f"a guarantee of {tolerance:g} at confidence {confidence:g} needs at least {needed:,} unseen examples, and "
            f"there are {len(sweep.store):,}. Add more, which need no labels, or ask for "
            f"--max-drop {reachable:g} or more."
        )

    def risks_at(threshold: float) -> list[float]:
        risks = sweep.risks(sweep.at(threshold))
        sweep.forget(threshold)
        return risks

    threshold = learn_then_test(_until_shallowest(sweep), risks_at, tolerance, confidence, 1.0)
    risk = math.fsum(risks_at(threshold)) / len(sweep.store)
    return threshold, {"risk": risk, "guarantee": statement(task, tolerance, confidence)}


def _until_shallowest(sweep: Sweep) -> Iterator[float]:
    for threshold in FINE_THRESHOLDS:
        is_last = sweep.steps_at(threshold) <= sweep.loaded.config.core._least_steps
        yield threshold
        if is_last:
            return


def _within_latency(sweep: Sweep, budget_ms: float, batch_size: int) -> tuple[float, dict[str, Any]]:
    loaded, store = sweep.loaded, sweep.store
    if len(store) < batch_size:
        raise HaltwiseError(
            f"{len(store):,} examples cannot fill a batch of {batch_size:,}. Give more, or a smaller one."
        )
    timed = sorted(random.Random(0).sample(range(len(store)), min(len(store), _TIMED_BATCHES * batch_size)))

    def p95(policy: HaltingPolicy) -> float:
        return time_runs({"": (loaded, policy)}, store, timed, batch_size, _TIMED_REPEATS)[0][""].latency_ms(95)

    latency_at = cache(lambda threshold: p95(loaded.halting.at(threshold)))
    if (sides := highest_within(budget_ms, latency_at, halvings=8)) is None:
        fixed = loaded.halting.fixed(steps := loaded.config.core.min_steps)
        raise HaltwiseError(
            f"{budget_ms:g} ms cannot be met on {loaded.device} at batch {batch_size}: the 95th percentile is "
            f"{latency_at(0.0):.2f} ms at the lowest threshold, and {p95(fixed):.2f} ms with --steps {steps}."
        )
    return sides[0], {"latency_ms": latency_at(sides[0]), "batch_size": batch_size, "device": str(loaded.device)}
