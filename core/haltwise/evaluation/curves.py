"""What a report needs beyond a trace's rows: quality at other depths, and each segment's course, step by step."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.data.store import SampleStore
from haltwise.evaluation.regions import kinds_at
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.samples import Sample
from haltwise.progress import tracked
from haltwise.report.statistics import jackknife
from haltwise.report.tracefile import LONGEST_TEXT, SCORE_LOGITS, UNKNOWN_SCORE, Courses, Point, packed
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.policy import HaltingPolicy, Outcome, mean_steps
from haltwise_runtime.running import infer

NOISE_LEVELS = (0.0, 0.25, 0.5, 1.0)
_MOST_EXAMPLES, _MOST_PLACES = 2000, 10_000_000
_THRESHOLDS = 4
_UNTRIED_THRESHOLDS = (0.2, 0.5, 0.8, 0.95, 0.99)


def sample_size(store: SampleStore) -> int:
    return min(len(store), _MOST_EXAMPLES, max(1, _MOST_PLACES * len(store) // sum(store.lengths)))


def sample_of(store: SampleStore) -> SampleStore:
    return store.part(sorted(random.Random(0).sample(range(len(store)), sample_size(store))))


def point(setting: float, outcomes: Sequence[Outcome], quality: Callable[[Sequence[int]], float]) -> Point:
    found = jackknife(quality, len(outcomes))
    return Point(setting=setting, mean_steps=mean_steps(outcomes), quality=found.value, low=found.low, high=found.high)


def measure(
    loaded: LoadedModel,
    store: SampleStore,
    policy: HaltingPolicy,
    outcomes: Sequence[Outcome],
    batch_size: int,
    *,
    has_answers: bool,
) -> dict[str, Any]:
    """Fields of `StreamDetails`: the curves of a sample of the examples, and the courses of all."""
    sweep, size = Sweep(loaded, sample_of(store), batch_size, keeps_scores=True), sample_size(store)
    parts = (store.part(range(at, min(at + size, len(store)))) for at in range(0, len(store), size))
    sweeps = [sweep] if size == len(store) else (Sweep(loaded, each, batch_size, keeps_scores=True) for each in parts)
    return {**_curves(sweep, policy, batch_size), "courses": _courses(sweeps, policy, outcomes, has_answers)}


def _curves(sweep: Sweep, policy: HaltingPolicy, batch_size: int) -> dict[str, Any]:
    loaded, store = sweep.loaded, sweep.store

    def at(setting: float, outcomes: Sequence[Outcome]) -> Point:
        """Without labels, quality is agreement with full depth."""
        answers, task = [each.answer for each in outcomes], loaded.task
        if store.is_labelled:
            return point(setting, outcomes, task.resampler(answers, store.targets))
        full = [each.answer for each in sweep.at(1.0)]
        return point(setting, outcomes, lambda drawn: task.agreement(*([e[n] for n in drawn] for e in (answers, full))))

    found: dict[str, Any] = {"curve_examples": len(store), "adaptive": [], "shuffled": [], "noise": []}
    found["fixed"] = [at(steps, sweep.fixed(steps)) for steps in range(sweep.depths[0], policy.max_steps + 1)]
    if policy.threshold is None:
        return found
    for threshold in tracked(_spread_thresholds(loaded, policy.threshold), "Thresholds"):
        found["adaptive"].append(at(threshold, outcomes := sweep.at(threshold)))
        found["shuffled"] += [] if policy.merged else [at(threshold, sweep.shuffled(outcomes)[1])]
    samples = [each for index in range(len(store)) if isinstance(each := store[index], Sample)]
    for level in tracked(NOISE_LEVELS, "Noise") if len(samples) == len(store) else ():
        outcomes = sweep.at(policy.threshold)
        if level:
            with borrowed_generators():
                reseed("noise")
                noisy = [loaded.modality.perturb(each, level) for each in samples]
            targets = store.targets if loaded.task.metric == "loss" and store.is_labelled else None
            outcomes = infer(loaded, noisy, policy, batch_size, partial(loaded.run, targets=targets))
        depth = jackknife(partial(_depth_of, outcomes), len(outcomes))
        found["noise"].append(at(level, outcomes).model_copy(update={"low": depth.low, "high": depth.high}))
    return found


def _depth_of(outcomes: Sequence[Outcome], drawn: Sequence[int]) -> float:
    return mean_steps([outcomes[index] for index in drawn])


def _spread_thresholds(loaded: LoadedModel, own: float) -> list[float]:
    """The one in use, and a few whose depths on validation were evenly spread, if several were tried there."""
    tried = [each for each in loaded.calibration.validation.get("by_threshold", ()) if each["threshold"] < 1]
    if len(tried) < 2:
        return sorted({own, *_UNTRIED_THRESHOLDS})
    steps = np.array([each["mean_steps"] for each in tried])
    wanted = np.linspace(steps.min(), steps.max(), _THRESHOLDS)
    return sorted({own, *(tried[np.abs(steps - each).argmin()]["threshold"] for each in wanted)})


def _courses(
    sweeps: Iterable[Sweep], policy: HaltingPolicy, outcomes: Sequence[Outcome], has_answers: bool
) -> Courses | None:
    """From one pass in which nothing halts. There are none for long inputs, written answers and exports."""
    levels, kinds, answers, names, traced = [], [], [], {"": 0}, iter(outcomes)
    is_exact = not (policy.retry or policy.merged) and policy.scale == 1
    for sweep in sweeps:
        task, cap = sweep.loaded.task, sweep.cap
        for index, outcome in zip(range(len(sweep.store)), traced, strict=False):
            rows, by_step = np.flatnonzero(outcome.shown_depths), sweep.by_step(index)
            own, found = np.full((len(rows), cap), UNKNOWN_SCORE), np.zeros((len(rows), cap), np.int64)
            answers.append([task.caption(each.answer)[:LONGEST_TEXT] for each in by_step if has_answers])
            if by_step and len(by_step[0].depths) == len(outcome.depths):
                if policy.threshold is not None:
                    own = SCORE_LOGITS.searchsorted(sweep.segment_logits[index][rows], side="right")
                    is_exact &= bool((own == own[0]).all())
                segments = next(iter(windows_of(sweep.store[index]))).segments
                for step, each in enumerate([] if outcome.parts else by_step):
                    if regions := task.find_regions(each.answer, None, segments):
                        named = kinds_at(segments.places.numpy()[rows], regions)
                        found[:, step] = [names.setdefault(kind, len(names)) for kind in named]
            levels.append(own.astype(np.uint8))
            kinds.append(found.astype(np.uint16))
    scores = np.concatenate(levels)
    if (scores == UNKNOWN_SCORE).all() and not any(answers):
        return None
    found_there = packed(np.concatenate(kinds)) if len(names) > 1 else ""
    return Courses(
        steps=cap, scores=packed(scores), found=found_there, kinds=list(names), answers=answers, is_exact=is_exact
    )
