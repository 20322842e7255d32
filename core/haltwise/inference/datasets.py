"""Data for a trained model to be scored, calibrated or exported on: its examples, its splits and its streams."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltwise.data.cache import SampleCache
from haltwise.data.discovery import DataSource, find_examples
from haltwise.data.problems import reporting
from haltwise.data.splitnames import split_name
from haltwise.data.splits import select_split
from haltwise.data.store import SampleStore
from haltwise.inference.folder import read_record
from haltwise.inference.predictor import Model
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Example, files_in
from haltwise_runtime.predicting import input_examples


def data_examples(
    model: Model, data: DataSource, *, needs_targets: bool = True, skips_test: bool = False
) -> list[Example]:
    loaded = model._loaded
    request = replace(loaded.read_request, needs_targets=needs_targets, skips_test=skips_test)
    # A ClassLabel gives whichever the model knows, as it may have been trained on a file of the same data.
    knows_names = not all(str(label).isdigit() for label in loaded.states["task"].get("labels", ()))
    options = loaded.config.data.model_copy(update={"class_names": True}) if knows_names else loaded.config.data
    return find_examples(data, request, loaded.registry, options)


def unlabelled_examples(model: Model, data: DataSource, *, skips_test: bool = False) -> list[Example]:
    """Without labels, a folder may also be nothing but the inputs."""
    try:
        return data_examples(model, data, needs_targets=False, skips_test=skips_test)
    except HaltwiseError:
        is_folder = isinstance(data, str | os.PathLike) and (folder := Path(data).expanduser()).is_dir()
        if not (is_folder and (files := files_in(folder, model._loaded.modality.suffixes))):
            raise
        return input_examples(model._loaded, files)


def split_store(model: Model, data: DataSource, split: str | None, *, is_labelled: bool = True) -> SampleStore:
    """A split of some data, checked."""
    loaded, name = model._loaded, None if split is None else split_name(split)
    with reporting():
        examples = (data_examples if is_labelled else unlabelled_examples)(model, data)
        examples = select_split(examples, read_record(model._folder, model._stream), name)
        given = examples, loaded.modality, loaded.task, SampleCache.of(loaded.config.data)
        return SampleStore(*given, channels=loaded.channels, is_labelled=is_labelled)


def with_data(model: Model, data: DataSource) -> list[tuple[Model, DataSource]]:
    """Each stream that `data` is for, with its part of it. A joint model's data is a dict by stream."""
    if not (model.streams and isinstance(data, Mapping) and (len(model.streams) > 1 or model.streams[0] in data)):
        return [(model.stream(model._stream), data)]
    names = data if len(model.streams) > 1 else model.streams
    return [(model.stream(name), data[name]) for name in names]


def by_stream(model: Model, data: DataSource, report: Callable[[Model, DataSource], dict[str, Any]]) -> dict[str, Any]:
    """One stream's report as it is, and those of several under "streams"."""
    reports = {each._stream: report(each, its_data) for each, its_data in with_data(model, data)}
    return next(iter(reports.values())) if len(reports) == 1 else {"streams": reports}
