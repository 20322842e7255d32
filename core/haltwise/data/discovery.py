"""From what the user gave as `data` to examples: finds the splits by name, and a reader for each."""

import os
import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from haltwise.config.schema import Data
from haltwise.data.datasets import dataset_examples
from haltwise.data.formats.arrays import array_examples, as_arrays
from haltwise.data.problems import reporting
from haltwise.data.splitnames import SPLIT_NAMES, split_name
from haltwise.errors import HaltwiseError, notice
from haltwise.interfaces.examples import Example
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.options import parse_options
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise.interfaces.task import Task
from haltwise.registry.hooks import summary
from haltwise.registry.registry import Registry

_OneSource = str | os.PathLike[str] | Dataset[Any] | Sized
DataSource = _OneSource | Mapping[str, _OneSource]


def read_request(
    options: Data,
    task: type[Task],
    modalities: Iterable[type[Modality]],
    parts: Mapping[str, Iterable[type[Modality]]] = {},
) -> ReadRequest:
    modalities, target = list(modalities), options.target_column
    if isinstance(target, tuple) and not task.takes_flags:
        raise HaltwiseError(
            "data.target_column names several columns, but this task takes one. See the preset multilabel."
        )
    return ReadRequest(
        target_kind=task.target_kind,
        allows_empty_targets=task.allows_empty_targets,
        suffixes=frozenset(suffix for each in modalities for suffix in each.suffixes),
        is_inline=modalities[0].is_inline if len(modalities) == 1 else None,
        input_columns=tuple(name for each in modalities for name in each.columns),
        target_columns=task.columns,
        excerpt_columns=tuple(name for each in modalities for name in each.excerpt_columns),
        input_column=options.input_column,
        target_column=target if isinstance(target, str) else None,
        flag_columns=target if isinstance(target, tuple) else (),
        parts={name: read_request(options, task, possible) for name, possible in parts.items()},
        takes_flags=task.takes_flags,
        labels_places=task.labels_places,
        group_column=options.group_column,
    )


def find_examples(data: DataSource, request: ReadRequest, registry: Registry, options: Data) -> list[Example]:
    """Every example, with its split where the data names one."""
    with reporting():
        return _find(data, request, registry, options)


def _find(data: DataSource, request: ReadRequest, registry: Registry, options: Data) -> list[Example]:
    if (arrays := as_arrays(data, request)) is not None:
        return [_with_usual_split(example) for example in array_examples(arrays, request, "the arrays")]
    if isinstance(data, Mapping):
        parts = [(split_name(name), _find(part, request, registry, options)) for name, part in data.items()]
        return [replace(example, split=name) for name, examples in parts for example in examples]
    if not isinstance(data, str | os.PathLike):
        return dataset_examples(data, request)
    path = Path(data).expanduser()
    if not path.exists():
        raise HaltwiseError(f"{path}: no such file or folder.")
    readers, others = _readers(path, request, registry, options)
    if not any(each.finds_splits and each.recognises(path, request) for each in readers.values()):
        _hint_at_other_task(path, others, request)
        if splits := _split_paths(path, readers, request):
            return [
                replace(each, split=name) for name, part in splits.items() for each in _read(part, readers, request)
            ]
    return [_with_usual_split(example) for example in _read(path, readers, request)]


def _readers(
    path: Path, request: ReadRequest, registry: Registry, options: Data
) -> tuple[dict[str, Reader], dict[str, Reader]]:
    """Those that may read this data, and those of other tasks."""
    classes = registry.load_all("reader")
    if options.reader and (request.is_training or options.reader in classes):
        cls = registry.find("reader", options.reader).load()
        named = {options.reader: cls(parse_options(cls.Options, options.options, "data.options"))}
        if request.is_training or named[options.reader].recognises(path, request) or _split_paths(path, named, request):
            return named, {}
    elif options.options and not options.reader:
        raise HaltwiseError("data.options is set, but for no reader. Name it in data.reader.")
    everyone = {
        name: cls(cls.Options())
        for name, cls in classes.items()
        if not any(field.is_required() for field in cls.Options.model_fields.values())
    }
    readers = {name: each for name, each in everyone.items() if each.target_kind in (None, request.target_kind)}
    return readers, {name: each for name, each in everyone.items() if name not in readers}


def _hint_at_other_task(path: Path, others: Mapping[str, Reader], request: ReadRequest) -> None:
    for name, other in others.items():
        if request.is_training and other.finds_splits and other.recognises(path, request):
            notice(
                f"this looks like {name} data, whose targets are of the kind {other.target_kind!r}, but the config "
                f"wants {request.target_kind!r}. The presets include classify, multilabel, tag, transcribe and detect."
            )


def _split_paths(folder: Path, readers: Mapping[str, Reader], request: ReadRequest) -> dict[str, Path]:
    """Folders called `train`, and files called `train.csv` or `reviews_train.csv`. A file wins over a folder."""
    found: dict[str, list[Path]] = {}
    others = []
    for child in sorted(folder.iterdir()) if folder.is_dir() else ():
        if child.name.startswith("."):
            continue
        words = [child.name.lower()] if child.is_dir() else re.split(r"[-_. ]", child.stem.lower())
        names = {SPLIT_NAMES[word] for word in (words[0], words[-1]) if word in SPLIT_NAMES}
        is_readable = any(reader.recognises(child, request) for reader in readers.values()) if names else False
        if len(names) == 1 and is_readable:
            found.setdefault(names.pop(), []).append(child)
        elif child.is_dir():
            others.append(child)
    if others and len(found) == 1 and all(path.is_dir() for paths in found.values() for path in paths):
        (only,), *_ = found.values()
        if not any(child.is_dir() for child in only.iterdir()):
            return {}  # A class called "train", beside "bus" and "car".
    splits = {}
    for name, paths in found.items():
        paths = [path for path in paths if path.is_file()] or paths
        if len(paths) > 1:
            listed = " and ".join(path.name for path in paths)
            raise HaltwiseError(f"{folder}: both {listed} could be the {name} split. Move one away, or name a file.")
        splits[name] = paths[0]
    return splits


def _read(path: Path, readers: Mapping[str, Reader], request: ReadRequest) -> list[Example]:
    willing = {name: reader for name, reader in readers.items() if reader.recognises(path, request)}
    if not willing:
        offers = "".join(f"\n  {name}: {summary(type(reader))}" for name, reader in readers.items())
        raise HaltwiseError(f"{path}: no reader recognises this. The readers are:{offers}")
    highest = max(reader.priority for reader in willing.values())
    names = [name for name, reader in willing.items() if reader.priority == highest]
    if len(names) > 1:
        raise HaltwiseError(f"{path}: the readers {' and '.join(names)} both recognise this. Set data.reader to one.")
    examples = list(willing[names[0]].read(path, request))
    if not examples:
        raise HaltwiseError(f"{path}: there are no examples here.")
    return examples


def _with_usual_split(example: Example) -> Example:
    if example.split is None or example.split in SPLIT_NAMES.values():
        return example
    try:
        return replace(example, split=split_name(example.split))
    except HaltwiseError as error:
        raise HaltwiseError(f"{example.where}: {error}") from error
