"""Finds inputs to check a modality with."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, final

import numpy as np

from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.task import Task
from haltwise.registry.registry import Registry
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import suffix_among

MOST_SOURCES = 64
HOW_TO_SUPPLY = (
    "Pass some of your own with --data PATH, or return made-up ones from the modality's toy_sources. "
    "If it reads strings rather than files, set is_inline = True in its class."
)


@final
@dataclass(frozen=True)
class Fixtures:
    """What the author gave, and a scratch folder."""

    registry: Registry
    layers: Layers
    data: DataSource | None
    inputs: Sequence[Any]
    packaged_data: Path | None
    scratch: Path


def known_sources(fixtures: Fixtures, modality: Modality, config: Config) -> list[Any]:
    """The author's own, or else the modality's, or else those in the package's `data` folder."""
    if fixtures.inputs:
        return [Path(each) if isinstance(each, str) and not modality.is_inline else each for each in fixtures.inputs]
    if fixtures.data is not None:
        return _from_data(fixtures.data, modality, config, fixtures.registry)
    if toys := list(modality.toy_sources()):
        return toys
    with contextlib.suppress(HaltwiseError):  # It may be another modality's.
        if fixtures.packaged_data is not None:
            return _from_data(fixtures.packaged_data, modality, config, fixtures.registry)
    return []


def guessed_sources(modality: Modality, numbers: Sequence[int], scratch: Path) -> Iterator[list[Any]]:
    """Sets of inputs that a modality of strings or .npy files might take. One of `numbers` may count its channels."""
    generator, lengths = np.random.default_rng(0), range(21, 61, 5)
    if modality.is_inline:
        yield ["".join(generator.choice(list("ACGT"), length)) for length in lengths]
    if ".npy" not in modality.suffixes:
        return
    for channels in [*([each] for each in dict.fromkeys([*numbers, 3, 1, 2])), []]:
        files = [scratch / f"guess-{'x'.join(map(str, [length, *channels]))}.npy" for length in lengths]
        for file, length in zip(files, lengths, strict=True):
            np.save(file, generator.standard_normal((length, *channels), np.float32))
        yield list(files)


def some(items: Sequence[Any], count: int) -> list[Any]:
    return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), min(count, len(items))))]


def _from_data(data: DataSource, modality: Modality, config: Config, registry: Registry) -> list[Any]:
    if isinstance(data, str | Path) and Path(data).is_dir():
        files = [file for file in sorted(Path(data).iterdir()) if suffix_among(file, modality.suffixes)]
        if len(files) >= 8:  # Inputs with no labels, rather than a few arrays or tables of them.
            return some(files, MOST_SOURCES)
    request = read_request(config.data, Task, [type(modality)])  # type: ignore[type-abstract]
    targets = tuple(name for task in registry.load_all("task").values() for name in task.columns)
    request = replace(request, needs_targets=False, target_columns=targets)
    return [source_of(example) for example in some(find_examples(data, request, registry, config.data), MOST_SOURCES)]
