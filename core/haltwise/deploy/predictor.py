"""A trained model, as users hold it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, final

import torch

from haltwise.config.layers import Overrides, parse_overrides
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.data.examples import Example, located
from haltwise.data.problems import reporting
from haltwise.data.samples import Sample, check_values
from haltwise.data.splitnames import split_name
from haltwise.data.splits import select_split
from haltwise.data.store import SampleStore, read_input
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.devices import autocast_dtype, choose_device
from haltwise.deploy.folder import read_folder, read_record
from haltwise.deploy.inference import choose_depth, chunks, infer
from haltwise.errors import HaltwiseError
from haltwise.extension.registry import Plugins, Registry
from haltwise.progress import tracked

BATCH_SIZE = 32


@final
class Prediction(SimpleNamespace):
    """`input`, `steps` (a count for each segment) and the task's answer, such as `label`, `text` or `boxes`.

    `input` is the text or the path; for an input in memory, it is its index. `vars(prediction)` is ready for JSON.
    """

    input: str | int
    steps: list[int]


@final
class Model:
    """What `load` and `train` return."""

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        self._bundle = bundle
        self._folder = folder.absolute()

    @property
    def threshold(self) -> float | None:
        """The threshold that it halts at by default; `None` if it was trained at a fixed depth."""
        return self._bundle.threshold

    @property
    def max_steps(self) -> int:
        return self._bundle.config.core.max_steps

    def __repr__(self) -> str:
        config = self._bundle.config
        return f"<haltwise.Model {config.modality.name} {config.task.name} at {self._folder}>"

    def predict(
        self,
        inputs: Iterable[Any],
        *,
        batch_size: int = BATCH_SIZE,
        threshold: float | None = None,
        steps: int | None = None,
    ) -> list[Prediction]:
        """One prediction an input, in order. `steps` runs a fixed depth, with no gate."""
        if isinstance(inputs, str) or not isinstance(inputs, Iterable):
            raise HaltwiseError("predict takes a list of inputs. For a single one, write predict([input]).")
        return list(stream(self, input_examples(self, inputs), batch_size, threshold, steps))


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    precision: str = "32",
    overrides: Overrides = (),
    plugins: Plugins = (),
) -> Model:
    """Open a model folder. `precision` may also be "bf16-mixed" or "16-mixed".

    `overrides` changes settings that need no training, as in `{"task.beam": 32}`.
    """
    place, dtype = choose_device(device), autocast_dtype(precision)
    path = Path(folder).expanduser()
    bundle = read_folder(path, Registry(plugins), parse_overrides(overrides))
    bundle.network.to(place)
    bundle.autocast = dtype
    return Model(bundle, path)


def open_model(model: Model | str | os.PathLike[str], device: str | None, plugins: Plugins) -> Model:
    if not isinstance(model, Model):
        return load(model, device=device, plugins=plugins)
    if device is not None or plugins:
        raise HaltwiseError("this model is already loaded: give the device and the plugins to haltwise.load.")
    return model


def input_examples(model: Model, inputs: Iterable[Any]) -> list[Example]:
    is_inline = model._bundle.modality.is_inline
    sources = [Path(each) if isinstance(each, str) and not is_inline else each for each in inputs]
    return [
        Example(source, None, os.fspath(source) if isinstance(source, os.PathLike) else f"input {index}")
        for index, source in enumerate(sources)
    ]


def data_examples(model: Model, data: DataSource, *, needs_targets: bool = True) -> list[Example]:
    """Read data as training did, though its format and its headers may differ."""
    bundle = model._bundle
    request = read_request(bundle.config.data, type(bundle.task), [type(bundle.modality)])
    request = replace(request, needs_targets=needs_targets, is_training=False)
    return find_examples(data, request, bundle.registry, bundle.config.data)


def split_store(model: Model, data: DataSource, split: str | None) -> SampleStore:
    """A split of labelled data, checked."""
    bundle, name = model._bundle, None if split is None else split_name(split)
    with reporting():
        examples = select_split(data_examples(model, data), read_record(model._folder), name)
        return SampleStore(
            examples, bundle.modality, bundle.task, bundle.config.data.cache_mb << 20, channels=bundle.channels
        )


def stream(
    model: Model, examples: Sequence[Example], batch_size: int, threshold: float | None, steps: int | None
) -> Iterator[Prediction]:
    """Predictions in order, holding only a chunk of inputs in memory."""
    bundle = model._bundle
    depth = choose_depth(bundle, threshold, steps)
    for chunk in tracked(chunks(list(enumerate(examples)), batch_size), "Predicting"):
        samples = []
        for _, example in chunk:
            with located(example.where):
                samples.append(read_input(bundle.modality, bundle.task, source_of(example)))
                if isinstance(samples[-1], Sample):
                    check_values(samples[-1], bundle.channels)
        for (index, example), outcome in zip(chunk, infer(bundle, samples, depth, batch_size), strict=True):
            name = os.fspath(example.source) if isinstance(example.source, str | os.PathLike) else index
            answer = {key: value for key, value in outcome.answer.items() if not key.startswith("_")}
            yield Prediction(input=name, **answer, steps=[each for each in outcome.depths if each])
