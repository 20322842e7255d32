"""From what the user gave as `data` to examples: finds the splits by name, and a reader for each."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from haltwise.config.schema import Data
from haltwise.data.datasets import dataset_examples
from haltwise.data.formats.arrays import array_examples, as_arrays
from haltwise.data.formats.manifests import TableReader
from haltwise.data.formats.typed import rows_in_memory
from haltwise.data.layouts import has_layout, read_path
from haltwise.data.problems import checking, reporting
from haltwise.data.splitnames import SPLIT_NAMES, split_name
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise.interfaces.task import Task
from haltwise.registry.registry import Registry
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example
from haltwise_runtime.options import parse_options

_OneSource = str | os.PathLike[str] | Dataset[Any] | Sized
DataSource = _OneSource | Mapping[str, _OneSource]
_NO_LABEL = re.compile(r"nan|\?|\[?(-1(\.0)?(, |\]?$))+")  # What stands in for the labels of a hidden test split.


def read_request(
    options: Data,
    task: type[Task],
    modalities: Iterable[type[Modality]],
    parts: Mapping[str, Iterable[type[Modality]]] = {},
) -> ReadRequest:
    modalities, target = list(modalities), options.target_column
    if isinstance(target, tuple) and not task.takes_flags:
        raise HaltwiseError(
            "data.target_column names several columns, but this task takes one. See the presets multilabel and regress."
        )
    source, is_pair = options.input_column, isinstance(options.input_column, tuple)
    may_pair = source is None and task._is_one_pass and not task.labels_places and not parts
    usual_pairs = tuple(names for each in modalities for names in each.pair_columns if may_pair)
    return ReadRequest(
        target_kind=task.target_kind,
        allows_empty_targets=task.allows_empty_targets,
        suffixes=frozenset(suffix for each in modalities for suffix in each.suffixes),
        is_inline=modalities[0].is_inline if len(modalities) == 1 else None,
        input_columns=tuple(name for each in modalities for name in each.columns),
        target_columns=task.columns,
        excerpt_columns=tuple(name for each in modalities for name in each.excerpt_columns),
        input_column=None if isinstance(source, tuple) else source,
        pair_columns=(source,) if isinstance(source, tuple) else usual_pairs,
        needs_pairs=is_pair or task.needs_pairs,
        target_column=target if isinstance(target, str) else None,
        flag_columns=target if isinstance(target, tuple) else (),
        parts={name: read_request(options, task, possible) for name, possible in parts.items()},
        takes_flags=task.takes_flags,
        labels_places=task.labels_places,
        group_column=options.group_column,
    )


def find_examples(data: DataSource, request: ReadRequest, registry: Registry, options: Data) -> list[Example]:
    """Every sound example, with its split where the data names one. The others are reported."""
    with reporting():
        examples = list(iter_examples(data, request, registry, options))
        if request.needs_targets:
            examples = _without_unlabelled_test(examples, request)
        failed = list({(each.where, each.error): None for each in examples if each.error})
        sound = [each for each in examples if not each.error]
        for where, error in failed[: None if sound else -1]:
            with checking(where):
                raise HaltwiseError(error)
        if not sound:
            raise HaltwiseError("{}: {}".format(*failed[-1]) if failed else "there are no examples in this data.")
        return sound


def iter_examples(data: DataSource, request: ReadRequest, registry: Registry, options: Data) -> Iterator[Example]:
    """In order, and with those that have an `error`. Without targets, a table is read only as far as it is used."""
    tables = TableReader()

    def find(data: DataSource, name: str) -> Iterable[Example]:
        if (arrays := as_arrays(data, request)) is not None:
            return array_examples(arrays, request, "the arrays")
        if isinstance(data, Mapping):
            parts = [pair for pair in _named_splits(data) if not (request.skips_test and pair[0] == "test")]
            return (replace(each, split=split) for split, key in parts for each in find(data[key], f"the {key} table"))
        if (rows := rows_in_memory(data, name, request, names_classes=options.class_names)) is not None:
            return tables.read_rows(rows, name, request)
        if not isinstance(data, str | os.PathLike):
            return dataset_examples(data, request)
        path = existing(data)
        readers, others = _readers(path, request, registry, options, tables)
        if not any(each.finds_splits and each.recognises(path, request) for each in readers.values()):
            _hint_at_other_task(path, others, request)
        return read_path(path, readers, request)

    return map(_with_usual_split, find(data, "the table"))


def existing(data: str | os.PathLike[str]) -> Path:
    if not (path := Path(data).expanduser()).exists():
        raise HaltwiseError(f"{path}: no such file or folder.")
    if not (path.is_file() or path.is_dir()):
        raise HaltwiseError(f"{path}: is a pipe or a device, but data is read more than once. Save it as a file.")
    return path


def _named_splits(data: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each split with its key. A Hugging Face DatasetDict may have more, such as `unsupervised`."""
    others = [key for key in data if hasattr(data, "with_format") and key.lower() not in SPLIT_NAMES]
    if others:
        notice(f"{len(others)} split(s) are not used: {', '.join(others)}. Give a dict of train, validation and test.")
    return [(split_name(key), key) for key in data if key not in others]


def _without_unlabelled_test(examples: Sequence[Example], request: ReadRequest) -> list[Example]:
    def is_unlabelled(example: Example) -> bool:
        cells = example.target.values() if isinstance(example.target, Mapping) else [example.target]
        if {*map(str, cells)} == {""} or (example.error and example.target is None):
            return True
        return is_placeholder(example) or (request.labels_places and str(example.target) == "[]")

    def is_placeholder(example: Example) -> bool:
        return _NO_LABEL.fullmatch(str(example.target)) is not None

    test, rest = ([each for each in examples if (each.split == "test") == is_test] for is_test in (True, False))
    if not (test and rest and all(map(is_unlabelled, test))) or any(map(is_placeholder, rest)):
        return list(examples)
    notice(f"the test split has no labels, so its {len(test):,} rows are passed over. `predict --from` answers them.")
    return rest


def _readers(
    path: Path, request: ReadRequest, registry: Registry, options: Data, tables: TableReader
) -> tuple[dict[str, Reader], dict[str, Reader]]:
    """Those that may read this data, and those of other tasks."""
    classes = registry.load_all("reader")
    if options.reader and (request.is_training or options.reader in classes):
        cls = registry.find("reader", options.reader).load()
        named = {options.reader: cls(parse_options(cls.Options, options.options, "data.options"))}
        if request.is_training or has_layout(path, named, request):
            return named, {}
    elif options.options and not options.reader:
        raise HaltwiseError("data.options is set, but for no reader. Name it in data.reader.")
    everyone = {
        name: tables if cls is TableReader else cls(cls.Options())
        for name, cls in classes.items()
        if not any(field.is_required() for field in cls.Options.model_fields.values())
    }
    readers = {
        name: each for name, each in everyone.items() if request.target_kind in each._kinds() or not each._kinds()
    }
    if (
        request.needs_targets
        and request.target_kind in ("boxes", "pixel_classes")
        and not (request.target_columns or request.target_column)
    ):
        readers.pop("table", None)  # It would take any tool's annotations for a table, and ask for their columns.
    return readers, {name: each for name, each in everyone.items() if name not in readers}


def _hint_at_other_task(path: Path, others: Mapping[str, Reader], request: ReadRequest) -> None:
    for name, other in others.items():
        if request.is_training and other.finds_splits and other.recognises(path, request):
            notice(
                f"this looks like {name} data, whose targets are of the kind {other._kinds()[0]!r}, but the config "
                f"wants {request.target_kind!r}. The presets include classify, multilabel, tag, transcribe, detect "
                "and segment."
            )


def _with_usual_split(example: Example) -> Example:
    if example.split is None or example.split in SPLIT_NAMES.values():
        return example
    try:
        return replace(example, split=split_name(example.split))
    except HaltwiseError as error:
        raise HaltwiseError(f"{example.where}: {error}") from error
