"""Where a model spends its steps: a row for each segment of each example."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from haltwise.data.discovery import DataSource
from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.data.store import SampleStore
from haltwise.evaluation.scoring import run_depth, score
from haltwise.evaluation.sweep import Sweep, sweep_of
from haltwise.inference.datasets import with_data
from haltwise.inference.folder import TRACE
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, open_model
from haltwise.interfaces.samples import Sample
from haltwise.outputs import check_output, write_outputs
from haltwise.progress import tracked
from haltwise.registry.registry import Plugins
from haltwise.report.exhibits import exhibit, placed, short_name
from haltwise.report.tracefile import COLUMNS, MEASURES, Details, Exhibit, Point, StreamDetails, as_csv, details_path
from haltwise_runtime.errors import encodable
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.predicting import BATCH_SIZE
from haltwise_runtime.running import infer

_LONGEST_TEXT = 200
_PRIVATE = ("text", "input")
NOISE_LEVELS = (0.0, 0.25, 0.5, 1.0)
_MOST_EXAMPLES, _MOST_PLACES = 2000, 10_000_000
_THRESHOLDS = 4


class Run(NamedTuple):
    loaded: LoadedModel
    store: SampleStore
    policy: HaltingPolicy
    outcomes: Sequence[Outcome]


def trace(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    out: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    stream: str | None = None,
    threshold: float | None = None,
    steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    details: bool = True,
    device: str | None = None,
    plugins: Plugins = (),
) -> pd.DataFrame:
    """A row for each segment of the test split, also written to the CSV file `out`.

    The `details` that a report needs, curves and pictures, take up to a dozen more passes over up to 2,000 examples.
    They go into the frame's `attrs`, and into a JSON file beside `out`.
    """
    path = None if out is None else check_output(out, ".csv", unlike=data)
    jobs = {}
    for each, its_data in with_data(open_model(model, stream, device, plugins), data):
        policy = each._loaded.policy_for(threshold, steps)
        jobs[each._stream] = each._loaded, sweep_of(each, its_data, split).store, policy
    frame, found = _trace(_run(jobs, batch_size), batch_size, details)
    if path is not None:
        write_outputs({path: as_csv(frame), details_path(path): found.model_dump_json().encode()})
    frame.attrs["details"] = found.model_dump_json()
    return frame


def validation_trace(streams: Mapping[str, tuple[LoadedModel, SampleStore]]) -> dict[str, bytes]:
    jobs = {stream: (loaded, store, loaded.policy) for stream, (loaded, store) in streams.items()}
    batch_size = min(loaded.config.data.batch_size for loaded, _ in streams.values())
    return stored_trace(_run(jobs, batch_size), batch_size, None)


def stored_trace(runs: Mapping[str, Run], batch_size: int, has_details: bool | None) -> dict[str, bytes]:
    """The files that a model folder keeps. With `trace.examples=0` they hold nothing of the user's inputs."""
    frame, found = _trace(runs, batch_size, has_details)
    kept = frame.drop(columns=[*_PRIVATE, "prediction"])
    telling = [stream for stream, run in runs.items() if run.loaded.task.target_kind != "label"]
    kept.loc[kept["stream"].isin(telling), "label"] = ""
    return {TRACE: as_csv(kept), details_path(Path(TRACE)).name: found.model_dump_json().encode()}


def _run(jobs: Mapping[str, tuple[LoadedModel, SampleStore, HaltingPolicy]], batch_size: int) -> dict[str, Run]:
    return {stream: Run(*job, run_depth(*job, batch_size, "Tracing")) for stream, job in jobs.items()}


def _trace(runs: Mapping[str, Run], batch_size: int, has_details: bool | None) -> tuple[pd.DataFrame, Details]:
    """`has_details` is `None` to leave that to each model's config."""
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    streams, first = {}, 0
    for stream, (loaded, store, policy, outcomes) in runs.items():
        for own, shared in _rows(loaded, store, outcomes, first):
            count = len(own["segment"])
            shared |= _settings(loaded, policy) | {"stream": stream}
            for name, column in columns.items():
                column += own[name] if name in own else [shared.get(name)] * count
        wanted, first = loaded.config.trace, first + len(store)
        streams[stream] = StreamDetails(
            examples=len(store),
            metric=loaded.task.metric,
            quality=score(loaded.task, outcomes, store.targets)["metrics"][loaded.task.metric],
            exhibits=_extremes(
                loaded,
                store,
                outcomes,
                policy.most_steps if any(each.passes for each in outcomes) else policy.max_steps,
                {None: wanted.examples, True: wanted.examples or 3, False: 0}[has_details],
            ),
            **(
                curves(loaded, store, policy, batch_size)
                if (wanted.curves if has_details is None else has_details)
                else {}
            ),
        )
    frame = pd.DataFrame(columns).astype({**dict.fromkeys(MEASURES, float), "correct": "boolean"})
    return frame.round(dict.fromkeys(("start", "end", "x0", "y0", "x1", "y1"), 4)), Details(streams=streams)


def _settings(loaded: LoadedModel, policy: HaltingPolicy) -> dict[str, Any]:
    config = loaded.config
    return {
        "task": config.task.name,
        "min_steps": min(config.core._least_steps, policy.max_steps),
        "max_steps": policy.max_steps,
        "threshold": policy.threshold,
        "objective": config.halting.objective,
        "stop_rule": "none" if policy.threshold is None else config.stop_rule.name,
        "penalty": config.halting.weight if loaded.calibration.has_gate else None,
    }


def _rows(
    loaded: LoadedModel, store: SampleStore, outcomes: Sequence[Outcome], first: int
) -> Iterator[tuple[dict[str, list[Any]], dict[str, Any]]]:
    """For each input, part or window: the columns that differ by segment, and those that do not."""
    task = loaded.task
    for index, (example, target, outcome) in enumerate(zip(store.examples, store.targets, outcomes, strict=True)):
        answer, numbered = outcome.answer, 0
        shared = {
            "example": first + index,
            "input": short_name(example),
            "label": task.caption(task.as_answer(target))[:_LONGEST_TEXT],
            "prediction": task.caption(answer)[:_LONGEST_TEXT],
            "loss": outcome.loss,
            "correct": task.is_correct(answer, target),
        }
        for piece in placed(loaded, example, store[index], outcome):
            run = [number for number, depth in enumerate(piece.depths) if depth]  # Others have no token.
            places, text = piece.segments.places[run].T.tolist(), piece.text
            own: dict[str, list[Any]] = dict(
                zip(("start", "end") if len(places) == 2 else ("x0", "y0", "x1", "y1"), places, strict=False)
            )
            own["segment"], numbered = list(range(numbered, numbered + len(run))), numbered + len(run)
            own["steps"], own["tokens"] = ([each[number] for number in run] for each in (piece.depths, piece.sizes))
            if text is not None:
                own["text"] = [
                    encodable(text[int(start) : int(end)].strip()[:_LONGEST_TEXT])
                    for start, end in zip(*places, strict=True)
                ]
            if labels := task.segment_labels(answer, target, piece.segments):
                own["segment_label"] = [encodable(labels[number]) for number in run]
            yield own, {**encodable(shared), "modality": piece.kind, "part": piece.part, "unit": piece.segments.unit}


def _extremes(
    loaded: LoadedModel, store: SampleStore, outcomes: Sequence[Outcome], cap: int, count: int
) -> list[Exhibit]:
    """Of equally deep examples, those nearest the usual size."""
    usual, task = sorted(store.lengths)[len(store) // 2], loaded.task
    order = sorted(range(len(store)), key=lambda index: abs(store.lengths[index] - usual))
    shallowest = sorted(order, key=lambda index: outcomes[index].mean_steps)[: min(count, (len(store) + 1) // 2)]
    deepest = sorted((each for each in order if each not in shallowest), key=lambda index: -outcomes[index].mean_steps)[
        :count
    ]
    return [
        exhibit(
            loaded,
            store.examples[index],
            store[index],
            outcomes[index],
            cap,
            kind=kind,
            label=task.caption(task.as_answer(store.targets[index]))[:_LONGEST_TEXT],
            correct=task.is_correct(outcomes[index].answer, store.targets[index]),
        )
        for kind, indices in (("shallowest", shallowest), ("deepest", deepest))
        for index in indices
    ]


def curves(loaded: LoadedModel, store: SampleStore, policy: HaltingPolicy, batch_size: int) -> dict[str, Any]:
    """The fields of `StreamDetails` that hold curves, measured on a sample of the examples."""
    count = min(len(store), _MOST_EXAMPLES, max(1, _MOST_PLACES * len(store) // sum(store.lengths)))
    sweep = Sweep(loaded, store.part(sorted(random.Random(0).sample(range(len(store)), count))), batch_size)

    def point(setting: float, outcomes: Sequence[Outcome]) -> Point:
        scores = sweep.scores(outcomes)
        return Point(setting=setting, mean_steps=scores["mean_steps"], quality=scores["metrics"][loaded.task.metric])

    found: dict[str, Any] = {"curve_examples": count, "adaptive": [], "shuffled": [], "noise": []}
    found["fixed"] = [point(steps, sweep.fixed(steps)) for steps in range(sweep.depths[0], policy.max_steps + 1)]
    if policy.threshold is None:
        return found
    for threshold in tracked(_spread_thresholds(loaded, policy.threshold), "Thresholds"):
        found["adaptive"].append(point(threshold, outcomes := sweep.at(threshold)))
        found["shuffled"] += [] if policy.merged else [point(threshold, sweep.shuffled(outcomes)[1])]
    samples = [each for index in range(count) if isinstance(each := sweep.store[index], Sample)]
    if len(samples) == count:
        found["noise"].append(point(0, sweep.at(policy.threshold)))
        for level in tracked(NOISE_LEVELS[1:], "Noise"):
            with borrowed_generators():
                reseed("noise")
                noisy = [loaded.modality.perturb(each, level) for each in samples]
            targets = sweep.store.targets if loaded.task.metric == "loss" else None
            found["noise"].append(
                point(level, infer(loaded, noisy, policy, batch_size, partial(loaded.run, targets=targets)))
            )
    return found


def _spread_thresholds(loaded: LoadedModel, own: float) -> list[float]:
    """The one in use, and a few whose depths on validation were evenly spread."""
    tried = [each for each in loaded.calibration.validation.get("by_threshold", ()) if each["threshold"] < 1]
    steps = np.array([each["mean_steps"] for each in tried])
    wanted = np.linspace(steps.min(), steps.max(), _THRESHOLDS) if tried else ()
    return sorted({own, *(tried[np.abs(steps - each).argmin()]["threshold"] for each in wanted)})
