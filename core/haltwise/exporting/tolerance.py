"""Chooses the layers that stay in float32, and the threshold, so that int8 and halting together keep a promise."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from haltwise.acceleration.inputs import evenly
from haltwise.acceleration.reading import MAX_DROP, Read, read_inputs, with_promise
from haltwise.data.discovery import DataSource
from haltwise.data.splits import Record
from haltwise.evaluation.calibration import figures
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.promise import Promise, check_variety
from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.search import describe_policy
from haltwise.evaluation.sweep import Sweep
from haltwise.exporting.building import Built, Layer, Traced
from haltwise.exporting.sensitivity import most_sensitive_first
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.samples import Sample
from haltwise.progress import say
from haltwise_runtime.calibration import Calibration, PolicyConfig
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.idling import PADDING_ALONE
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.policy import Outcome, Request
from haltwise_runtime.predicting import BATCH_SIZE

_PASS_SECONDS = 100  # It reads as many inputs as the model in torch can answer in that time.
_FLOAT_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # Of the weights. Beyond half, int8 would gain too little.
_FLOAT_COST = 2  # Of a product, against the same in int8.
_CAUTION = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)  # Added to the threshold's logit.
_PROBED_TOKENS = 400


class _Choice(NamedTuple):
    cost: float
    built: Built
    kept: Collection[Layer]
    rung: int
    outcomes: list[Outcome]


def read_goal(
    loaded: LoadedModel, data: DataSource, record: Record, max_drop: float | None, agreement: float | None
) -> Read:
    """By default, the promise that the model was saved with, or the tolerance under which it was trained."""
    calibration, read = loaded.calibration, partial(read_inputs, loaded, data, record, None, _PASS_SECONDS, fits=False)
    saved = calibration.report.get("goal", {}) if max_drop is None and agreement is None else {}
    if calibration.report.get("guaranteed") and "max_drop" in saved:
        return read(Promise("risk", saved["max_drop"]))
    usual_drop = saved.get("max_drop", calibration.validation.get("max_drop", MAX_DROP))
    return with_promise(loaded, read, max_drop, saved.get("agreement", agreement), None, usual_drop)


def unmeasured(traced: Traced, samples: Sequence[Sample]) -> tuple[Built, dict[str, Any]]:
    built, report = traced.in_int8(), {"layers": len(traced.layers), "float_layers": 0}
    assert built.loaded.graphs is not None
    for each in built.loaded.graphs.driver.run([Request(sample, built.loaded.policy) for sample in samples]):
        if np.isnan(each.output[0]).any():
            raise HaltwiseError("in int8 this model gives NaN. Give --data, to keep the layers at fault in float32.")
    notice("what int8 loses has not been measured. Give --data, to keep it within the model's tolerance.")
    return _reported(built, built.loaded.calibration, report), report


def within_tolerance(traced: Traced, exact: Built, sweep: Sweep, promise: Promise) -> tuple[Built, dict[str, Any]]:
    """The cheapest that keeps the promise, on the inputs of a sweep of the model in torch."""
    say(f"Measuring int8 on {len(sweep.store):,} inputs")
    rungs = _rungs(sweep.loaded)
    if (best := _cheapest(traced, exact, rungs, sweep, promise)) is None:
        plain = run_depth(traced.in_int8().loaded, sweep.store, sweep.loaded.halting.at(1.0), BATCH_SIZE, "In int8")
        raise HaltwiseError(
            f"in int8 this model cannot keep to {promise.flag}, even at full depth and with half of its weights in "
            f"float32. Wholly in int8, it reaches {promise.loosened_to(sweep, plain).flag} at full depth. "
            "Allow a greater loss with that flag, or leave out --int8."
        )
    check_variety(sweep)
    validation = {**rungs[best.rung].validation, "goal": promise.as_json(), "max_drop": promise.tolerance}
    chosen = replace(best.built.loaded, calibration=replace(rungs[best.rung], validation=validation))
    report = {"layers": len(traced.layers), "float_layers": len(best.kept), "is_policy_kept": best.rung == 0}
    measured = {"threshold": chosen.policy.threshold, "description": _described(chosen), "goal": promise.as_json()}
    measured |= {**figures(sweep, best.outcomes), "agreement": sweep.agreement(best.outcomes)}
    return _reported(best.built, chosen.calibration, report | measured), report | measured


def _cheapest(
    traced: Traced, exact: Built, rungs: Sequence[Calibration], sweep: Sweep, promise: Promise
) -> _Choice | None:
    """It keeps more and more in float32, for as long as the bolder halting that this allows could pay for it."""
    sizes, flops, saved, best = traced.layers, Flops(sweep.loaded, sweep.store), sweep.loaded.policy, None
    for kept in _kept_layers(traced, exact, sweep):
        price = 1 + (_FLOAT_COST - 1) * sum(sizes[each] for each in kept) / max(sum(sizes.values()), 1)
        if best is not None and price * flops.under(saved, sweep.under(saved)) >= best.cost:
            break
        built, worth_trying = traced.in_int8(kept), rungs if best is None else rungs[: best.rung]
        if found := _boldest(built.loaded, worth_trying, sweep, promise, is_first_try=not kept):
            cost = price * flops.under(replace(built.loaded, calibration=rungs[found[0]]).policy, found[1])
            best = best if best is not None and best.cost <= cost else _Choice(cost, built, kept, *found)
        if best is not None and best.rung == 0:
            break
    return best


def _kept_layers(traced: Traced, exact: Built, sweep: Sweep) -> Iterator[Sequence[Layer]]:
    """None at first, and then as many of the most sensitive as hold each share of the weights."""
    yield ()
    sizes, ranking = traced.layers, most_sensitive_first(traced, exact.loaded, _probes(sweep))
    totals = list(accumulate(sizes[each] for each in ranking))
    for count in dict.fromkeys(max(bisect_right(totals, share * sum(sizes.values())), 1) for share in _FLOAT_SHARES):
        yield ranking[:count]


def _rungs(loaded: LoadedModel) -> list[Calibration]:
    """The saved policy, and then ever more cautious ones, up to full depth."""
    saved, cap = loaded.calibration, loaded.core.max_steps
    if (threshold := loaded.policy.threshold) is None:
        deeper = range(loaded.policy.max_steps + (loaded.policy.scale == 1), cap + 1)
        return [saved, *(replace(saved, steps=each, scale=1.0) for each in deeper)]
    if loaded.core.merged:  # At a threshold of 1, its decoder would lose its guards.
        thresholds = dict.fromkeys([threshold, max(threshold, PADDING_ALONE)])
        return [*(replace(saved, threshold=each) for each in thresholds), replace(saved, steps=cap)]
    odds = max(threshold, 1e-3) / max(1 - threshold, 1e-12) * np.exp(_CAUTION)
    higher = [round(each / (1 + each), 9) for each in odds.tolist()]
    return [replace(saved, threshold=each) for each in dict.fromkeys([threshold, *higher, 1.0])]


def _boldest(
    loaded: LoadedModel, rungs: Sequence[Calibration], sweep: Sweep, promise: Promise, *, is_first_try: bool
) -> tuple[int, list[Outcome]] | None:
    """The first if it holds, or else one that halving finds."""

    @cache
    def outcomes(rung: int) -> list[Outcome]:
        return run_depth(loaded, sweep.store, replace(loaded, calibration=rungs[rung]).policy, BATCH_SIZE, "In int8")

    def holds(rung: int) -> bool:
        return promise.is_kept(sweep, outcomes(rung), is_one_of_many=rung > 0 or not is_first_try)

    rung = 0 if holds(0) else bisect_left(range(len(rungs)), True, 1, key=holds)
    return (rung, outcomes(rung)) if rung < len(rungs) else None


def _probes(sweep: Sweep) -> list[Sample]:
    lengths = [sum((each.parts or [each])[0].sizes) for each in sweep.at(1.0)]
    count = math.ceil(_PROBED_TOKENS * len(lengths) / sum(lengths))
    return [next(iter(windows_of(sweep.store[index]))) for index in evenly(range(len(lengths)), count)]


def _described(loaded: LoadedModel) -> str:
    policy = loaded.policy
    if policy.threshold in (None, 1):
        return describe_policy(PolicyConfig(steps=policy.max_steps, scale=policy.scale, retry=policy.retry))
    own = {"threshold": policy.threshold, "stop_rule": loaded.config.stop_rule, "merged": policy.merged or None}
    return describe_policy(loaded.calibration.policy.changed(**own))


def _reported(built: Built, calibration: Calibration, report: dict[str, Any]) -> Built:
    """What was measured or guaranteed in float32 no longer holds."""
    if calibration.report.get("guaranteed"):
        notice("the model's guarantee does not carry over to int8.")
    return built._replace(
        loaded=replace(built.loaded, calibration=replace(calibration, report=report | {"guaranteed": False}))
    )
