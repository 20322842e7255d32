"""Where a model spends its steps: a row for each segment of each example."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, final

import pandas as pd

from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource
from haltwise.data.fingerprints import fingerprint
from haltwise.data.problems import first_cause
from haltwise.data.splitnames import split_name
from haltwise.data.splits import Record
from haltwise.data.store import SampleStore
from haltwise.evaluation import curves
from haltwise.evaluation.regions import Marked, Region, by_example, kinds_at, lying_on, read_regions
from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.selection import choose_depths, threshold_for_steps
from haltwise.evaluation.sweep import Sweep, sweep_of
from haltwise.inference.datasets import split_store, with_data
from haltwise.inference.folder import TRACE, plugins_needed, read_record, run_of
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, open_model
from haltwise.outputs import check_output, write_outputs
from haltwise.registry.registry import Plugins
from haltwise.report.exhibits import Placed, exhibit, input_names, placed
from haltwise.report.tracefile import (
    COLUMNS,
    LONGEST_TEXT,
    MEASURES,
    PLACE_COLUMNS,
    Details,
    Exhibit,
    StreamDetails,
    as_csv,
    details_path,
    setup_digest,
)
from haltwise_runtime.errors import HaltwiseError, attempt, encodable, notice
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.predicting import BATCH_SIZE

_PRIVATE = ("text", "input", "prediction")


@final
@dataclass(frozen=True)
class Run:
    loaded: LoadedModel
    store: SampleStore
    policy: HaltingPolicy
    outcomes: Sequence[Outcome]
    record: Record = field(default_factory=dict)
    split: str = "validation"
    asked: Mapping[str, float] = field(default_factory=dict)  # The depth, if it is not the model's own.
    marked: Mapping[int, Sequence[Marked]] | None = None  # By example: the user's regions, in place of the task's.


def trace(
    model: Model | str | os.PathLike[str],
    data: DataSource,
    out: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    stream: str | None = None,
    threshold: float | None = None,
    steps: int | None = None,
    budget: float | None = None,
    max_drop: float | None = None,
    regions: str | os.PathLike[str] | None = None,
    batch_size: int = BATCH_SIZE,
    details: bool = True,
    device: str | None = None,
    plugins: Plugins = (),
) -> pd.DataFrame:
    """A row for each segment of the test split, also written to the CSV file `out`. The data needs no labels.

    `budget` sets the threshold for that share of the cap, and `max_drop` for that loss of quality on validation.
    `regions` is a table of spans, times or boxes. The `details` that a report needs take about twenty more passes over
    up to 2,000 examples, and one over all. They go into the frame's `attrs`, and into a JSON file beside `out`.
    """
    path = (
        None if out is None else check_output(out, ".csv", unlike=data if regions is None else {"": data, "r": regions})
    )
    depths = {"threshold": threshold, "steps": steps, "budget": budget, "max_drop": max_drop}
    asked = {name: value for name, value in depths.items() if value is not None}
    check_match(asked)
    marked, opened = None if regions is None else read_regions(regions), open_model(model, stream, device, plugins)
    jobs = [(each, its_data, _store(each, its_data, split)) for each, its_data in with_data(opened, data)]
    everyones = None if marked is None else by_example(marked, [e for *_, store in jobs for e in store.examples])
    runs, first = {}, 0
    for each, its_data, store in jobs:
        loaded, record = each._loaded, read_record(each._folder, each._stream)
        policy = loaded.policy_for(_matched(each, its_data, store, budget, max_drop, threshold), steps)
        own = None if everyones is None else {n: everyones.get(first + n, ()) for n in range(len(store))}
        outcomes, first = run_depth(loaded, store, policy, batch_size, "Tracing"), first + len(store)
        runs[each._stream] = Run(loaded, store, policy, outcomes, record, split_name(split or "test"), asked, own)
    frame, found = _trace(runs, batch_size, details, is_kept=False)
    frame.attrs["details"] = found.model_copy(update={"run": run_of(opened._folder)}).model_dump_json()
    if path is not None:
        write_outputs({path: as_csv(frame), details_path(path): frame.attrs["details"].encode()})
    return frame


def check_match(asked: Mapping[str, float]) -> None:
    if len(asked) > 1 and asked.keys() & {"budget", "max_drop"}:
        raise HaltwiseError(f"give only one of {' and '.join(asked)}.")
    if not 0 < asked.get("budget", 1) <= 1:
        raise HaltwiseError(f"the budget is {asked['budget']:g}; it is a share of the cap, above 0 and up to 1.")
    if not asked.get("max_drop", 0) >= 0:
        raise HaltwiseError(f"max_drop is {asked['max_drop']:g}; it must be at least 0.")


def _store(model: Model, data: DataSource, split: str | None) -> SampleStore:
    """With labels, if they are there and all sound."""
    try:
        with attempt():
            return sweep_of(model, data, split).store
    except HaltwiseError as error:
        store = split_store(model, data, split, is_labelled=False)
        notice(f"tracing without labels, so quality is agreement with full depth. {first_cause(error)}")
        return store


def _matched(
    model: Model,
    data: DataSource,
    store: SampleStore,
    budget: float | None,
    max_drop: float | None,
    given: float | None,
) -> float | None:
    """The threshold. A budget reads no labels, so it is met on the traced examples themselves."""
    loaded = model._loaded
    if budget is None and max_drop is None:
        return given
    if model.threshold is None:
        raise HaltwiseError(
            f"{model._folder} runs at a fixed depth, so it has no threshold to set. Calibrate it first."
        )
    if budget is not None:
        return threshold_for_steps(Sweep(loaded, curves.sample_of(store), BATCH_SIZE), budget * model.max_steps)
    found = choose_depths(sweep_of(model, data, "validation"), max_drop or 0, halts=True)
    return float(found["chosen"]["threshold"])


def validation_trace(streams: Mapping[str, tuple[LoadedModel, SampleStore, Record]]) -> dict[str, bytes]:
    batch_size = min(loaded.config.data.batch_size for loaded, *_ in streams.values())
    runs = {
        stream: Run(
            loaded, store, loaded.policy, run_depth(loaded, store, loaded.policy, batch_size, "Tracing"), record
        )
        for stream, (loaded, store, record) in streams.items()
    }
    return stored_trace(runs, batch_size, None)


def stored_trace(runs: Mapping[str, Run], batch_size: int, has_details: bool | None) -> dict[str, bytes]:
    """The files that a model folder keeps. With `trace.examples=0` they hold nothing of the user's inputs."""
    frame, found = _trace(runs, batch_size, has_details, is_kept=True)
    kept = frame.drop(columns=list(_PRIVATE))
    kept.loc[kept["stream"].isin([stream for stream, run in runs.items() if _is_telling(run)]), "label"] = ""
    return {TRACE: as_csv(kept), details_path(Path(TRACE)).name: found.model_dump_json().encode()}


def _is_telling(run: Run) -> bool:
    """Whether its labels and answers may give an input away."""
    return run.loaded.task.target_kind != "label"


def _trace(
    runs: Mapping[str, Run], batch_size: int, has_details: bool | None, *, is_kept: bool
) -> tuple[pd.DataFrame, Details]:
    """`has_details` is `None` to leave that to each model's config."""
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    streams, first = {}, 0
    for stream, run in runs.items():
        settings, names = _settings(run) | {"stream": stream}, input_names(run.store.examples)
        for own, shared in _rows(run, names, first):
            count, shared = len(own["segment"]), shared | settings
            for name, column in columns.items():
                column += own[name] if name in own else [shared.get(name)] * count
        streams[stream] = _details(run, names, batch_size, has_details, not (is_kept and _is_telling(run)))
        first += len(run.store)
    frame = pd.DataFrame(columns).astype({**dict.fromkeys(MEASURES, float), "correct": "boolean"})
    return frame.round(dict.fromkeys(PLACE_COLUMNS[6], 4)), Details(streams=streams)


def _details(run: Run, names: Sequence[str], batch_size: int, wanted: bool | None, has_answers: bool) -> StreamDetails:
    loaded, store, options, overall = run.loaded, run.store, run.loaded.config.trace, None
    if store.is_labelled:
        quality = loaded.task.resampler([each.answer for each in run.outcomes], store.targets)
        overall = curves.point(run.policy.threshold or 0, run.outcomes, quality)
    has_curves = options.curves if wanted is None else wanted
    return StreamDetails(
        examples=len(store),
        metric=loaded.task.metric if store.is_labelled else "agreement",
        quality=overall.quality if overall else None,
        overall=overall,
        exhibits=_extremes(run, names, {None: options.examples, True: options.examples or 3, False: 0}[wanted]),
        has_common_colours=True,
        has_own_regions=run.marked is None and (loaded.task._transcribes or not store.is_labelled),
        **curves.measure(loaded, store, run.policy, run.outcomes, batch_size, has_answers=has_answers)
        if has_curves
        else {},
    )


def _settings(run: Run) -> dict[str, Any]:
    loaded, config, policy = run.loaded, run.loaded.config, run.policy
    depth = run.asked or (loaded.calibration.report or {}).get("goal")
    code = [each["digest"] for each in plugins_needed(loaded) if each["package"] != "haltwise"]
    is_gated = policy.threshold is not None and loaded.network.stop_rule.needs_gate
    return {
        "task": config.task.name,
        "min_steps": min(config.core._least_steps, policy.max_steps),
        "max_steps": policy.max_steps,
        "threshold": policy.threshold,
        "objective": config.halting.objective,
        "stop_rule": "none" if policy.threshold is None else config.stop_rule.name,
        "penalty": config.halting.weight if loaded.calibration.has_gate else None,
        "gates": config.halting.gates if is_gated else None,
        "split": run.split,
        "matched": "".join(f"{key} {run.asked[key]:g}" for key in ("budget", "max_drop") if key in run.asked),
        "seed": config.seed,
        "setup": setup_digest(
            config.model_dump(mode="json") | {"code": code}, loaded.source, run.record, depth, loaded.task.adjustable
        ),
    }


def _rows(run: Run, names: Sequence[str], first: int) -> Iterator[tuple[dict[str, list[Any]], dict[str, Any]]]:
    """For each input, part or window: the columns that differ by segment, and those that do not."""
    task, store, unused = run.loaded.task, run.store, list[Marked]()
    for index, (example, target, outcome) in enumerate(zip(store.examples, store.targets, run.outcomes, strict=True)):
        answer, numbered = outcome.answer, 0
        shared = {
            "example": first + index,
            "input": names[index],
            "fingerprint": fingerprint(source_of(example)),
            "prediction": task.caption(answer)[:LONGEST_TEXT],
            "loss": outcome.loss,
            **_verdict(run, index),
        }
        left = [] if run.marked is None else list(run.marked[index])
        for piece in placed(run.loaded, example, store[index], outcome):
            ran = [number for number, depth in enumerate(piece.depths) if depth]  # Others have no token.
            own = _placed_columns(piece, ran)
            own["segment"], numbered = list(range(numbered, numbered + len(ran))), numbered + len(ran)
            if store.is_labelled and (labels := task.segment_labels(answer, target, piece.segments)):
                own["segment_label"] = [encodable(labels[number]) for number in ran]
            places = piece.segments.places.numpy()[ran]
            left = [each for each in left if not (ran and _meets(each, piece, places))]
            own["region"] = encodable(kinds_at(places, _regions(run, index, piece)))
            yield own, {**encodable(shared), "modality": piece.kind, "part": piece.part, "unit": piece.segments.unit}
        unused += left
    if unused:
        notice(
            f"{len(unused):,} region(s) lie on no segment of their input. Places are in the trace's own columns and "
            f"unit, here the {store.unit}.",
            where=unused[0].where,
        )


def _regions(run: Run, index: int, piece: Placed) -> Sequence[Region]:
    if run.marked is None:
        return run.loaded.task.find_regions(run.outcomes[index].answer, run.store.targets[index], piece.segments)
    return [region for each in run.marked[index] if (region := _within(each, piece))]


def _within(marked: Marked, piece: Placed) -> Region | None:
    return marked.on(PLACE_COLUMNS[piece.segments.places.shape[1]] if piece.modality else ())


def _meets(marked: Marked, piece: Placed, places: Any) -> bool:
    return (region := _within(marked, piece)) is not None and bool(lying_on(places, [region]).any())


def _placed_columns(piece: Placed, ran: list[int]) -> dict[str, list[Any]]:
    places, text = piece.segments.places[ran].T.tolist(), piece.text
    own = dict(zip(PLACE_COLUMNS.get(len(places), ()), places, strict=False))
    own["steps"], own["tokens"] = ([each[number] for number in ran] for each in (piece.depths, piece.sizes))
    if text is not None:
        own["text"] = [encodable(text[int(a) : int(b)].strip()[:LONGEST_TEXT]) for a, b in zip(*places, strict=True)]
    return own


def _verdict(run: Run, index: int) -> dict[str, Any]:
    task, target = run.loaded.task, run.store.targets[index]
    if not run.store.is_labelled:
        return {}
    label = task.caption(task.as_answer(target))[:LONGEST_TEXT]
    return {"label": label, "correct": task.is_correct(run.outcomes[index].answer, target)}


def _extremes(run: Run, names: Sequence[str], count: int) -> list[Exhibit]:
    """Of equally deep examples, those nearest the usual size."""
    store, outcomes = run.store, run.outcomes
    usual, depths = sorted(store.lengths)[len(store) // 2], [each.mean_steps for each in outcomes]
    order = sorted(range(len(store)), key=lambda index: abs(store.lengths[index] - usual))
    shallowest = sorted(order, key=depths.__getitem__)[: min(count, (len(store) + 1) // 2)]
    deepest = sorted((each for each in order if each not in shallowest), key=lambda index: -depths[index])[:count]
    return [
        exhibit(
            run.loaded,
            store.examples[n],
            store[n],
            outcomes[n],
            partial(_regions, run, n),
            kind=kind,
            name=names[n],
            **_verdict(run, n),
        )
        for kind, indices in (("shallowest", shallowest), ("deepest", deepest))
        for n in indices
    ]
