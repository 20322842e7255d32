"""From what the user names, a trace, a model or an MLflow run, to its rows and their details."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

from haltwise.progress import tracked
from haltwise.report.profiles import Profile, profiles
from haltwise.report.tracefile import Details, checked, details_path, read_details, read_trace
from haltwise_runtime.errors import HaltwiseError, notice

if TYPE_CHECKING:  # A model brings torch, whose import takes seconds that traces have no need of.
    from haltwise.inference.predictor import Model

Source: TypeAlias = "str | os.PathLike[str] | Model | pd.DataFrame"
Sources: TypeAlias = "Source | Sequence[Source] | Mapping[str, Source]"
MOST_PROFILES = 12


def read_profiles(sources: Sources, tracking_uri: str | None) -> list[Profile]:
    """One trace is in memory at a time."""
    if isinstance(sources, Mapping):
        named: list[tuple[str | None, Source]] = list(sources.items())
    else:
        listed = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
        named = list(zip(_names(listed), listed, strict=True))
    found: list[Profile] = []
    _check_count(len(named))
    for name, source in tracked(named, "Reading the traces"):
        own_name, frame, details = _read(source, tracking_uri)
        found += islice(profiles(name or own_name, frame, details, is_only=len(named) == 1), MOST_PROFILES + 1)
        _check_count(len(found))
    return _distinct(found)


def _check_count(count: int) -> None:
    if not 1 <= count <= MOST_PROFILES:
        raise HaltwiseError(f"a report compares from 1 to {MOST_PROFILES} models, streams or parts.")


def _read(source: Source, tracking_uri: str | None) -> tuple[str, pd.DataFrame, Details]:
    if isinstance(source, pd.DataFrame):
        frame = checked(source.reset_index(drop=True), "the DataFrame")
        details = Details.model_validate_json(source.attrs.get("details", "{}"))
        return str(frame["modality"].iloc[0]) if frame["modality"].nunique() == 1 else "trace", frame, details
    if (path := _path(source)) is None:
        raise HaltwiseError(f"a source is a trace, a model or an MLflow run, but got a {type(source).__name__}.")
    if not path.exists():
        return _read_run(str(source), tracking_uri)
    if path.is_dir():
        from haltwise.inference.folder import TRACE, read_descriptions

        reports = (each.get("stop_rule", {}).get("calibration") for each in read_descriptions(path).values())
        if any(each and not each.get("is_traced") for each in reports):
            notice(
                f"{path} was calibrated after its trace was made. For its depths now, give one from `haltwise trace`."
            )
        if not (path := path / TRACE).is_file():
            raise HaltwiseError(f"{path.parent} has no {TRACE}. Make a trace with `haltwise trace`, and give that.")
    frame = read_trace(path)
    if streams := getattr(source, "streams", ()):
        frame = frame[frame["stream"].isin(streams)]
    return "", frame, read_details(details_path(path)) if details_path(path).exists() else Details()


def _read_run(source: str, tracking_uri: str | None) -> tuple[str, pd.DataFrame, Details]:
    run = source.removeprefix("runs:/").removesuffix("/model")
    if "/" in run or run.lower().endswith(".csv"):
        raise HaltwiseError(f"{source}: no such file or folder.")
    from haltwise.tracking.store import fetch_model

    with TemporaryDirectory() as scratch:
        if (found := fetch_model(tracking_uri, run, Path(scratch))) is None:
            raise HaltwiseError(f"{source} is no file or folder, nor the id or name of an MLflow run with a model.")
        return found[0], *_read(found[1], None)[1:]


def _path(source: Source) -> Path | None:
    path = getattr(source, "_folder", source)
    return Path(path).expanduser() if isinstance(path, str | os.PathLike) else None


def _names(sources: Sequence[Source]) -> list[str | None]:
    """A path's last part, or its last two where that is not enough."""
    known = [path and path.absolute() for path in map(_path, sources)]
    lasts = [(path.name if path.is_dir() else path.stem) if path and path.exists() else None for path in known]
    return [
        (last if lasts.count(last) == 1 else f"{path.parent.name}/{last}") if path and last else None
        for path, last in zip(known, lasts, strict=True)
    ]


def _distinct(found: Sequence[Profile]) -> list[Profile]:
    seen: Counter[str] = Counter()
    named = []
    for each in found:
        seen[each.name] += 1
        named.append(each if seen[each.name] == 1 else replace(each, name=f"{each.name} #{seen[each.name]}"))
    return named
