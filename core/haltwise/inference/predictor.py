"""A trained model, as users hold it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, final

import torch

from haltwise.config.layers import ALONE, Overrides, parse_overrides
from haltwise.data.cache import SampleCache
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.data.problems import reporting
from haltwise.data.splitnames import split_name
from haltwise.data.splits import select_split
from haltwise.data.store import SampleStore, read_input
from haltwise.errors import HaltwiseError
from haltwise.inference.folder import check_stream, read_folder, read_record
from haltwise.inference.loaded import LoadedModel, autocast_dtype, choose_device, named_device
from haltwise.inference.running import chunks, infer
from haltwise.interfaces.examples import Example, located
from haltwise.interfaces.fusion import Fused
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.policy import Outcome
from haltwise.interfaces.samples import Sample, check_values
from haltwise.progress import tracked
from haltwise.registry.registry import Plugins, Registry

BATCH_SIZE = 32


@final
class Prediction(SimpleNamespace):
    """`input`, `steps` (a count for each segment) and the task's answer, such as `label`, `text` or `boxes`.

    `input` is the text or the path; for an input in memory, it is its index. `vars(prediction)` is ready for JSON.
    """

    input: str | int | dict[str, str | int]
    steps: list[int]


@final
class Model:
    """What `load` and `train` return."""

    def __init__(self, models: dict[str, LoadedModel], folder: Path, only: str | None = None) -> None:
        self._all, self._only = models, only  # Its streams hold the same dict, so each sees the others' calibration.
        self._folder = folder.absolute()

    @property
    def _streams(self) -> Mapping[str, LoadedModel]:
        return self._all if self._only is None else {self._only: self._all[self._only]}

    @property
    def streams(self) -> tuple[str, ...]:
        """The names of a joint model's streams; empty for any other."""
        return tuple(name for name in self._streams if name != ALONE)

    def stream(self, name: str | None) -> "Model":
        """One stream of a joint model, as a model. It shares its weights with this one."""
        return self if name is None else Model(self._all, self._folder, check_stream(name, self._streams))

    @property
    def _stream(self) -> str:
        if len(self._streams) > 1:
            raise HaltwiseError(f"this is a joint model. Choose one of {', '.join(self.streams)} with --stream NAME.")
        return next(iter(self._streams))

    @property
    def _loaded(self) -> LoadedModel:
        return self._streams[self._stream]

    @property
    def threshold(self) -> float | None:
        """The threshold that it halts at by default; `None` if it was trained or saved at a fixed depth."""
        return self._loaded.calibration.threshold if self._loaded.calibration.steps is None else None

    @property
    def max_steps(self) -> int:
        return next(iter(self._streams.values())).config.core.max_steps

    def __repr__(self) -> str:
        kinds = (f"{each.config.modality.name} {each.config.task.name}" for each in self._streams.values())
        return f"<haltwise.Model {', '.join(kinds)} at {self._folder}>"

    def predict(
        self,
        inputs: Iterable[Any],
        *,
        batch_size: int = BATCH_SIZE,
        threshold: float | None = None,
        steps: int | None = None,
        stream: str | None = None,
    ) -> list[Prediction]:
        """One prediction an input, in order. `steps` runs a fixed depth, with no gate."""
        if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
            raise HaltwiseError("predict takes a list of inputs. For a single one, write predict([input]).")
        model = self.stream(stream)
        answered = outcomes(model, input_examples(model, inputs), batch_size, threshold, steps)
        return [prediction for prediction, _ in answered]


def load(
    folder: str | os.PathLike[str],
    *,
    stream: str | None = None,
    device: str | torch.device | None = None,
    precision: str = "32",
    overrides: Overrides = (),
    plugins: Plugins = (),
) -> Model:
    """Open a model folder, or one `stream` of a joint model. `precision` may also be "bf16-mixed" or "16-mixed".

    `overrides` changes settings that need no training, as in `{"task.beam": 32}`.
    """
    place, dtype = choose_device(device), autocast_dtype(precision)
    path = Path(folder).expanduser()
    models = read_folder(path, Registry(plugins), parse_overrides(overrides), stream)
    for name, loaded in models.items():
        if loaded.driver is None:
            loaded.network.to(place)
            models[name] = replace(loaded, autocast=dtype)
        elif dtype is not None or (named_device(device) and place.type != "cpu"):
            raise HaltwiseError(
                f"{path} is an export, which runs on the CPU in float32. Use the model that it came from."
            )
    return Model(models, path)


def open_model(
    model: Model | str | os.PathLike[str], stream: str | None, device: str | None, plugins: Plugins
) -> Model:
    if not isinstance(model, Model):
        return load(model, stream=stream, device=device, plugins=plugins)
    if device is not None or plugins:
        raise HaltwiseError("this model is already loaded: give the device and the plugins to haltwise.load.")
    return model.stream(stream)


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


def input_examples(model: Model, inputs: Iterable[Any]) -> list[Example]:
    is_inline = model._loaded.modality.is_inline
    sources = [Path(each) if isinstance(each, str) and not is_inline else each for each in inputs]
    return [
        Example(source, None, os.fspath(source) if isinstance(source, os.PathLike) else f"input {index}")
        for index, source in enumerate(sources)
    ]


def files_in(folder: Path, modality: Modality) -> list[Path]:
    """The inputs that lie in a folder itself."""
    visible = (file for file in sorted(folder.iterdir()) if not file.name.startswith("."))
    return [file for file in visible if file.suffix.lower() in modality.suffixes]


def data_examples(model: Model, data: DataSource, *, needs_targets: bool = True) -> list[Example]:
    """Read data as training did, though its format and its headers may differ."""
    loaded = model._loaded
    parts = (
        {name: [type(each)] for name, each in loaded.modality.parts.items()}
        if isinstance(loaded.modality, Fused)
        else {}
    )
    request = read_request(loaded.config.data, type(loaded.task), [type(loaded.modality)], parts)
    request = replace(request, needs_targets=needs_targets, is_training=False)
    return find_examples(data, request, loaded.registry, loaded.config.data)


def unlabelled_examples(model: Model, data: DataSource) -> list[Example]:
    """Without labels, a folder may also be nothing but the inputs."""
    try:
        return data_examples(model, data, needs_targets=False)
    except HaltwiseError:
        is_folder = isinstance(data, str | os.PathLike) and (folder := Path(data).expanduser()).is_dir()
        if not (is_folder and (files := files_in(folder, model._loaded.modality))):
            raise
        return input_examples(model, files)


def split_store(model: Model, data: DataSource, split: str | None) -> SampleStore:
    """A split of labelled data, checked."""
    loaded, name = model._loaded, None if split is None else split_name(split)
    with reporting():
        examples = select_split(data_examples(model, data), read_record(model._folder, model._stream), name)
        return SampleStore(
            examples, loaded.modality, loaded.task, SampleCache.of(loaded.config.data), channels=loaded.channels
        )


def outcomes(
    model: Model, examples: Sequence[Example], batch_size: int, threshold: float | None, steps: int | None
) -> Iterator[tuple[Prediction, Outcome]]:
    """Predictions in order, holding only a chunk of inputs in memory."""
    loaded = model._loaded
    policy = loaded.policy_for(threshold, steps)
    for chunk in tracked(chunks(list(enumerate(examples)), batch_size), "Predicting"):
        samples = []
        for _, example in chunk:
            with located(example.where):
                samples.append(read_input(loaded.modality, loaded.task, source_of(example)))
                if isinstance(samples[-1], Sample):
                    check_values(samples[-1], loaded.channels)
        for (index, example), outcome in zip(chunk, infer(loaded, samples, policy, batch_size), strict=True):
            yield prediction_of(input_name(example.source, index), outcome), outcome


def prediction_of(name: Any, outcome: Outcome) -> Prediction:
    answer = {key: value for key, value in outcome.answer.items() if not key.startswith("_")}
    return Prediction(input=name, **answer, steps=[each for each in outcome.depths if each])


def input_name(source: Any, index: int) -> Any:
    if isinstance(source, Mapping):
        return {name: input_name(part, index) for name, part in source.items()}
    return os.fspath(source) if isinstance(source, str | os.PathLike) else index
