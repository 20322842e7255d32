"""From what the user names, a trace, a model or an MLflow run, to its rows and their details."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from haltwise.progress import tracked
from haltwise.report.explorer import MOST_SEGMENTS
from haltwise.report.profiles import Profile, profiles
from haltwise.report.tracefile import Details, checked, details_path, read_details, read_trace, setup_digest
from haltwise_runtime.description import DESCRIPTION
from haltwise_runtime.errors import HaltwiseError, notice

if TYPE_CHECKING:  # A model brings torch, whose import takes seconds that traces have no need of.
    from haltwise.inference.predictor import Model

Source: TypeAlias = "str | os.PathLike[str] | Model | pd.DataFrame"
Sources: TypeAlias = "Source | Sequence[Source] | Mapping[str, Source | Sequence[Source]]"
MOST_PROFILES = 200
_SEED = re.compile(r"(?:^|[/-])seed-(\d+)$")


def read_profiles(
    sources: Sources, tracking_uri: str | None, retrace: Callable[[str, Any], pd.DataFrame] | None = None
) -> list[Profile]:
    """One trace is in memory at a time. `retrace` makes a model's, in place of the one that it has stored."""
    _check_count(len(named := _named(sources)))
    found: list[Profile] = []
    with TemporaryDirectory() as scratch:
        listed = [each for name, source in named for each in _members(name, source, tracking_uri, Path(scratch))]
        _check_count(len(listed))
        for name, source in tracked(listed, "Reading the traces"):
            path = _path(source)
            if retrace and not (path and path.is_dir()):
                raise HaltwiseError(
                    f"{name or 'a DataFrame'} is a trace, which cannot be run on --data. Give its model; or give only "
                    "traces, each from `haltwise trace` with the --regions, --budget or --max-drop that you want."
                )
            frame, details = _read(retrace(name, source) if retrace else source)
            name = name or (str(frame["modality"].iloc[0]) if frame["modality"].nunique() == 1 else "trace")
            place = str(path.absolute()) if path and not path.is_relative_to(scratch) else ""
            own = profiles(
                name, frame, details, is_only=len(listed) == 1, path=place, room=MOST_SEGMENTS // len(listed)
            )
            found += islice(own, MOST_PROFILES + 1)
            _check_count(len(found))
    return distinct(found)


def _check_count(count: int) -> None:
    if not 1 <= count <= MOST_PROFILES:
        raise HaltwiseError(f"a report compares from 1 to {MOST_PROFILES} models, streams or parts.")


def _named(sources: Sources) -> list[tuple[str, Source]]:
    """With no name where none is known yet."""
    if isinstance(sources, Mapping):
        return [(name, each) for name, given in sources.items() for each in _listed(given)]
    return list(zip(_names(listed := _listed(sources)), listed, strict=True))


def _listed(sources: "Source | Sequence[Source]") -> Sequence[Source]:
    return sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]


def _members(name: str, source: Source, tracking_uri: str | None, scratch: Path) -> list[tuple[str, Source]]:
    """Itself, or the seeds that it stands for. A run is downloaded."""
    if isinstance(source, pd.DataFrame):
        return [(name, source)]
    if (path := _path(source)) is None:
        raise HaltwiseError(f"a source is a trace, a model or an MLflow run, but got a {type(source).__name__}.")
    if path.exists():
        seeds = (
            [] if (path / DESCRIPTION).exists() else [each for each in path.glob("seed-*") if _SEED.match(each.name)]
        )
        seeds.sort(key=lambda each: (len(each.name), each.name))
        return [(f"{name}/{each.name}", each) for each in seeds] or [(name, source)]
    run = str(source).removeprefix("runs:/").removesuffix("/model")
    if "/" in run or run.lower().endswith(".csv"):
        raise HaltwiseError(f"{source}: no such file or folder.")
    from haltwise.tracking.store import fetch_models

    if not (folders := fetch_models(tracking_uri, run, scratch)):
        raise HaltwiseError(f"{source} is no file or folder, nor the id or name of an MLflow run with a model.")
    return [(name + own.removeprefix(without_seed(own)) if name else own, each) for own, each in folders.items()]


def without_seed(name: str) -> str:
    return _SEED.sub("", name)


def _read(source: Source) -> tuple[pd.DataFrame, Details]:
    if isinstance(source, pd.DataFrame):
        details = Details.model_validate_json(source.attrs.get("details", "{}"))
        return checked(source.reset_index(drop=True), "the DataFrame"), details
    path = _path(source)
    assert path is not None
    frame, details = _read_folder(path) if path.is_dir() else _read_file(path)
    streams = getattr(source, "streams", ())
    return frame[frame["stream"].isin(streams)] if streams else frame, details


def _read_file(path: Path) -> tuple[pd.DataFrame, Details]:
    return read_trace(path), read_details(details_path(path)) if details_path(path).exists() else Details()


def _read_folder(folder: Path) -> tuple[pd.DataFrame, Details]:
    from haltwise.inference.folder import TRACE, read_descriptions, read_record, run_of

    described = read_descriptions(folder)
    reports = (each.get("stop_rule", {}).get("calibration") for each in described.values())
    if any(each and not each.get("is_traced") for each in reports):
        notice(f"{folder} was calibrated after its trace was made. For its depths now, add --data.")
    if not (folder / TRACE).is_file():
        raise HaltwiseError(f"{folder} has no {TRACE}. Add --data, or give a trace from `haltwise trace`.")
    frame, details = _read_file(folder / TRACE)
    if "seed" not in frame:  # In format 1, only the model knows these.
        stream, first = next(iter(described.items()))
        setup = setup_digest(first["config"], first.get("source"), record := read_record(folder, stream))
        if len(described) == 1 and frame["example"].nunique() == len(record["validation"]):
            frame = frame.assign(
                fingerprint=frame["example"].map({str(n): e for n, e in enumerate(record["validation"])})
            )
        frame = frame.assign(seed=str(first["config"]["seed"]), setup=setup, split="validation")
    return frame, details.model_copy(update={"run": run_of(folder)})


def _path(source: Source) -> Path | None:
    path = None if isinstance(source, pd.DataFrame) else getattr(source, "_folder", source)
    return Path(path).expanduser() if isinstance(path, str | os.PathLike) else None


def _names(sources: Sequence[Source]) -> list[str]:
    """A path's last part, or its last two where that is not enough."""
    known = [path and path.absolute() for path in map(_path, sources)]
    lasts = [(path.name if path.is_dir() else path.stem) if path and path.exists() else "" for path in known]
    return [
        f"{path.parent.name}/{last}" if path and last and (lasts.count(last) > 1 or _SEED.match(last)) else last
        for path, last in zip(known, lasts, strict=True)
    ]


def distinct(found: Sequence[Profile]) -> list[Profile]:
    seen: Counter[str] = Counter()
    named = []
    for each in found:
        seen[each.name] += 1
        named.append(each if seen[each.name] == 1 else replace(each, name=f"{each.name} #{seen[each.name]}"))
    return named
