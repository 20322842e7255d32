"""Where a model spends its steps: a row for each segment of each example."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from haltwise.analysis.curves import curves
from haltwise.analysis.details import Details, Exhibit, StreamDetails, details_path
from haltwise.analysis.evaluation import run_depth
from haltwise.analysis.exhibits import exhibit
from haltwise.analysis.placing import placed, short_name
from haltwise.analysis.scoring import score
from haltwise.analysis.tracefile import COLUMNS, MEASURES, as_csv
from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.depths import Depth, Outcome, choose_depth
from haltwise.deploy.predictor import BATCH_SIZE, Model, open_model, split_store, with_data
from haltwise.extension.registry import Plugins
from haltwise.outputs import check_output, write_outputs

_LONGEST_TEXT = 200
_PRIVATE = ("text", "input")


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
        depth = choose_depth(each._bundle, threshold, steps)
        jobs[each._stream] = each._bundle, split_store(each, its_data, split), depth
    frame, found = _trace(jobs, batch_size, details)
    if path is not None:
        write_outputs({path: as_csv(frame), details_path(path): found.model_dump_json().encode()})
    frame.attrs["details"] = found.model_dump_json()
    return frame


def validation_trace(streams: Mapping[str, tuple[Bundle, SampleStore]], name: str) -> dict[str, bytes]:
    """The files that a model folder keeps. With `trace.examples=0` they hold nothing of the user's inputs."""
    jobs = {stream: (bundle, store, choose_depth(bundle, None, None)) for stream, (bundle, store) in streams.items()}
    frame, found = _trace(jobs, min(bundle.config.data.batch_size for bundle, _ in streams.values()), None)
    kept = frame.drop(columns=[*_PRIVATE, "prediction"])
    kept.loc[
        kept["stream"].isin([each for each, (bundle, _) in streams.items() if bundle.task.target_kind != "label"]),
        "label",
    ] = ""
    return {name: as_csv(kept), details_path(Path(name)).name: found.model_dump_json().encode()}


def _trace(
    jobs: Mapping[str, tuple[Bundle, SampleStore, Depth]], batch_size: int, has_details: bool | None
) -> tuple[pd.DataFrame, Details]:
    """`has_details` is `None` to leave that to each model's config."""
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    streams, first = {}, 0
    for stream, (bundle, store, depth) in jobs.items():
        outcomes = run_depth(bundle, store, depth, batch_size, "Tracing")
        for own, shared in _rows(bundle, store, outcomes, first):
            count = len(own["segment"])
            shared |= _settings(bundle, depth) | {"stream": stream}
            for name, column in columns.items():
                column += own[name] if name in own else [shared.get(name)] * count
        wanted, first = bundle.config.trace, first + len(store)
        streams[stream] = StreamDetails(
            examples=len(store),
            metric=bundle.task.metric,
            quality=score(bundle.task, outcomes, store.targets)["metrics"][bundle.task.metric],
            exhibits=_extremes(
                bundle,
                store,
                outcomes,
                depth.steps,
                {None: wanted.examples, True: wanted.examples or 3, False: 0}[has_details],
            ),
            **(
                curves(bundle, store, depth, batch_size)
                if (wanted.curves if has_details is None else has_details)
                else {}
            ),
        )
    frame = pd.DataFrame(columns).astype({**dict.fromkeys(MEASURES, float), "correct": "boolean"})
    return frame.round(dict.fromkeys(("start", "end", "x0", "y0", "x1", "y1"), 4)), Details(streams=streams)


def _settings(bundle: Bundle, depth: Depth) -> dict[str, Any]:
    config = bundle.config
    return {
        "task": config.task.name,
        "min_steps": min(config.core.min_steps, depth.steps),
        "max_steps": depth.steps,
        "threshold": depth.threshold,
        "objective": config.halting.objective,
        "stop_rule": "none" if depth.threshold is None else config.stop_rule.name,
        "penalty": config.halting.weight if bundle.has_gate else None,
    }


def _rows(
    bundle: Bundle, store: SampleStore, outcomes: Sequence[Outcome], first: int
) -> Iterator[tuple[dict[str, list[Any]], dict[str, Any]]]:
    """For each input, part or window: the columns that differ by segment, and those that do not."""
    task = bundle.task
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
        for piece in placed(bundle, example, store[index], outcome):
            run = [number for number, depth in enumerate(piece.depths) if depth]  # Others have no token.
            places, text = piece.segments.places[run].T.tolist(), piece.text
            own: dict[str, list[Any]] = dict(
                zip(("start", "end") if len(places) == 2 else ("x0", "y0", "x1", "y1"), places, strict=False)
            )
            own["segment"], numbered = list(range(numbered, numbered + len(run))), numbered + len(run)
            own["steps"], own["tokens"] = ([each[number] for number in run] for each in (piece.depths, piece.sizes))
            if text is not None:
                own["text"] = [
                    text[int(start) : int(end)].strip()[:_LONGEST_TEXT] for start, end in zip(*places, strict=True)
                ]
            if labels := task.segment_labels(answer, target, piece.segments):
                own["segment_label"] = [labels[number] for number in run]
            yield own, {**shared, "modality": piece.kind, "part": piece.part, "unit": piece.segments.unit}


def _extremes(bundle: Bundle, store: SampleStore, outcomes: Sequence[Outcome], cap: int, count: int) -> list[Exhibit]:
    """Of equally deep examples, those nearest the usual size."""
    usual, task = sorted(store.lengths)[len(store) // 2], bundle.task
    order = sorted(range(len(store)), key=lambda index: abs(store.lengths[index] - usual))
    shallowest = sorted(order, key=lambda index: outcomes[index].mean_steps)[: min(count, (len(store) + 1) // 2)]
    deepest = sorted((each for each in order if each not in shallowest), key=lambda index: -outcomes[index].mean_steps)[
        :count
    ]
    return [
        exhibit(
            bundle,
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
