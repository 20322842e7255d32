"""The policies worth trying on a model, as ladders that each go from cautious to bold."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from haltwise.data.store import SampleStore
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.samples import Batch, Sample
from haltwise_runtime.architecture import StoreKind
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.idling import PADDING_ALONE
from haltwise_runtime.options import Component

Kind = Literal["fixed", "static", "whole inputs", "segments"]
"""What a policy adapts to. The first two treat all inputs alike."""

_LOGITS, _MERGE_LOGITS = np.arange(13, -5.1, -0.25), np.arange(7, -0.1, -0.25)
_GAPS = np.geomspace(12, 0.05, 120)  # By which a passage or a sentence trails.
_MERGE_RATES = 24  # Up to one that would leave nothing by two thirds of the depth.
_SMALLEST_SCALE = 0.4
_BY_SEGMENT: dict[StoreKind, tuple[int, ...]] = {"keep": (2, 1, 3, 0), "hide": (1,), "merge": (1,)}  # With windows.
_IDLING = ((0.8, 1), (0.75, 1.5), (0.7, 1.5), (0.6, 2), (0.5, 3), (0.4, 3))  # Thresholds, and factors on `merged`.
_EASED = Component.model_validate({"name": "margin", "easing": 6.0})


class Ladder(NamedTuple):
    kind: Kind
    rungs: Sequence[PolicyConfig]


def stop_rules(loaded: LoadedModel, *, has_leads: bool) -> list[Component]:
    """Those that can say when an answer has settled."""
    own, gate = loaded.config.stop_rule, loaded.calibration.has_gate
    if loaded.graphs:
        return [] if loaded.calibration.threshold is None else [own]
    if loaded.task._ranks or loaded.core.matching:
        return [own] if loaded.core.matching or loaded.network.stop_rule._ranks else []
    rules = [Component(name="margin" if has_leads and _is_built_in(loaded, "margin") else "change")]
    if own.name not in ("margin", "redundancy") and (gate or not loaded.network.stop_rule.needs_gate):
        rules.append(own)
    elif gate and (objective := loaded.objective_class):
        rules.append(Component(name=objective.default_stop_rule))  # An earlier search saved another in its place.
    return list({each.name: each for each in rules}.values())


def ladders(loaded: LoadedModel, store: SampleStore, rules: Sequence[Component]) -> Iterator[Ladder]:
    """The likeliest to win come first, for time may run out."""
    samples = [each for index in range(min(len(store), 8)) if isinstance(each := store[index], Sample)]
    is_segmented, head = any(len(each.segments.places) > 1 for each in samples) or not samples, loaded.network.head
    if merged := loaded.core.merged:
        yield _idling(PolicyConfig(stop_rule=loaded.config.stop_rule, retry=loaded.calibration.policy.retry), merged)
        return
    if loaded.task._ranks:
        yield from (Ladder("segments", _by_threshold(_GAPS, stop_rule=rule)) for rule in rules)
        return
    if loaded.graphs or not loaded.task._is_one_pass:  # These halt only as they were made to.
        saved = {"store": loaded.calibration.policy.store, "window": loaded.calibration.policy.window}
        yield from (Ladder("segments", _by_threshold(_LOGITS, stop_rule=rule, **saved)) for rule in rules)
        return
    if loaded.core.matching:
        yield from (
            Ladder("segments", _by_threshold(_GAPS[::2], stop_rule=rules[0], store=e)) for e in ("hide", "keep")
        )
        return
    for rule in rules:
        yield Ladder("whole inputs", _by_threshold(_LOGITS, stop_rule=rule, window="input"))
    if is_segmented and head.is_pooled and _is_built_in(loaded, "redundancy"):
        yield from _merging(loaded.config.core.max_steps)
    if head.is_pooled and loaded.modality.is_scalable and samples:
        yield _scaling(loaded, samples[0])
    if head.is_pooled:  # Its answer is the same for every segment, so only a segment's own gate tells them apart.
        rules = [each for each in rules if each.name != "margin" and loaded.network.gates != "input"]
    elif _is_built_in(loaded, "margin"):
        rules = [_EASED if each.name == "margin" else each for each in rules]
    for kind, windows in _BY_SEGMENT.items() if is_segmented else ():
        for rule, window in product(rules, windows):
            yield Ladder("segments", _by_threshold(_LOGITS, stop_rule=rule, store=kind, window=window))


def _is_built_in(loaded: LoadedModel, rule: str) -> bool:
    return loaded.registry.find("stop_rule", rule).plugin.is_built_in


def _by_threshold(logits: Sequence[float] | np.ndarray, **settings: Any) -> list[PolicyConfig]:
    return [PolicyConfig(threshold=round(1 / (1 + math.exp(-each)), 9), **settings) for each in logits]


def _idling(saved: PolicyConfig, usual: int) -> Ladder:
    """Fewer stand-ins, and then pauses too."""
    padding = [saved.changed(threshold=PADDING_ALONE, merged=each) for each in (max(usual // 2, 1), usual)]
    bolder = [saved.changed(threshold=each, merged=round(usual * more)) for each, more in _IDLING]
    return Ladder("segments", [*padding, *bolder])


def _merging(cap: int) -> Iterator[Ladder]:
    yield Ladder("segments", _by_threshold(_MERGE_LOGITS, stop_rule={"name": "redundancy"}, store="merge", window=0))
    ranked = PolicyConfig(
        stop_rule=Component.model_validate({"name": "redundancy", "ranked": True}), store="merge", window=0
    )
    rates = np.linspace(0, min(1.5 / cap, 0.5), _MERGE_RATES + 1)[1:]
    yield Ladder("static", [ranked.changed(threshold=round(1 - each, 4)) for each in rates.tolist()])


def _scaling(loaded: LoadedModel, sample: Sample) -> Ladder:
    """By a row of tokens at a time."""
    stride = loaded.network.encoder(Batch.of([sample]).to(loaded.device)).stride
    rows = max(sample.segments.ids.shape) // stride
    scales = [each / rows for each in range(rows - 1, math.ceil(_SMALLEST_SCALE * rows) - 1, -1)]
    return Ladder("static", [PolicyConfig(scale=each) for each in scales])
