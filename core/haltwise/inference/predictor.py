"""A trained model, as users hold it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, final

import torch

from haltwise.config.layers import ALONE, Overrides, parse_overrides
from haltwise.data.datasets import source_of
from haltwise.data.discovery import iter_examples
from haltwise.data.formats.typed import is_table
from haltwise.data.problems import reporting
from haltwise.data.store import Input
from haltwise.errors import HaltwiseError, as_known, describe
from haltwise.inference.folder import check_stream, read_folder
from haltwise.inference.loaded import LoadedModel, autocast_dtype, choose_device, named_device
from haltwise.inference.running import chunk_size, infer
from haltwise.interfaces.examples import Example, located
from haltwise.interfaces.policy import HaltingPolicy, Outcome
from haltwise.interfaces.samples import Sample
from haltwise.progress import progress_bar
from haltwise.registry.registry import Plugins, Registry

BATCH_SIZE = 32
_CHUNK_BYTES = 64 << 20


@final
class Prediction(SimpleNamespace):
    """`input`, `steps` (a count for each segment) and the task's answer, such as `label`, `text` or `boxes`.

    `input` is the text or the path; for an input in memory, it is its index. `vars(prediction)` is ready for JSON.
    An input that was skipped has only `input` and `error`.
    """

    input: str | int | dict[str, str | int]
    steps: list[int]


@final
class Answered(NamedTuple):
    example: Example
    prediction: Prediction
    outcome: Outcome | None  # None with an error.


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
        skip_errors: bool = False,
    ) -> list[Prediction]:
        """One prediction for each input, or for each row of a DataFrame or a Hugging Face Dataset, in order.

        `steps` runs a fixed depth, with no gate. With `skip_errors`, an input that fails has an `error` for its answer.
        """
        if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
            raise HaltwiseError("predict takes a list of inputs. For a single one, write predict([input]).")
        model = self.stream(stream)
        examples = row_examples(model, inputs) if is_table(inputs) else input_examples(model, inputs)
        return [each.prediction for each in answers(model, examples, batch_size, threshold, steps, skip_errors)]


def input_examples(model: Model, inputs: Iterable[Any]) -> list[Example]:
    is_inline = model._loaded.modality.is_inline
    sources = [Path(each) if isinstance(each, str) and not is_inline else each for each in inputs]
    return [
        Example(source, None, os.fspath(source) if isinstance(source, os.PathLike) else f"input {index}")
        for index, source in enumerate(sources)
    ]


def row_examples(model: Model, data: Any) -> Iterator[Example]:
    """One for each row, an empty one too. A table is read only as far as it is used."""
    loaded = model._loaded
    request = replace(loaded.read_request, needs_targets=False, keeps_empty_rows=True)
    with reporting():  # Most other readers do all of their work here.
        first = list(islice(examples := iter_examples(data, request, loaded.registry, loaded.config.data), 1))
    return chain(first, examples)


def answers(
    model: Model,
    examples: Iterable[Example],
    batch_size: int = BATCH_SIZE,
    threshold: float | None = None,
    steps: int | None = None,
    skip_errors: bool = False,
) -> Iterator[Answered]:
    """In order, and as they come. An error is raised in its input's turn; that of an unusable row never is."""
    loaded, bar, index = model._loaded, progress_bar(), 0
    policy, job = loaded.policy_for(threshold, steps), bar.add_task("Predicting", total=length_hint(examples) or None)
    with bar:
        for chunk in _read_in_chunks(loaded, examples, chunk_size(batch_size)):
            results = _infer_sound(loaded, [item for _, item in chunk], policy, batch_size)
            bar.stop()  # The caller may print to the same terminal.
            for (example, _), result in zip(chunk, results, strict=True):
                name, index = input_name(example.source, index), index + 1
                if isinstance(result, Outcome):
                    yield Answered(example, prediction_of(name, result), result)
                    continue
                try:
                    with located(example.where):
                        raise result
                except Exception as error:
                    if not (skip_errors or example.error):
                        raise
                    yield Answered(example, Prediction(input=name, error=describe(error)), None)
            bar.update(job, completed=index, description=f"Predicted {index:,}")
            bar.start()


def _read_in_chunks(
    loaded: LoadedModel, examples: Iterable[Example], size: int
) -> Iterator[list[tuple[Example, Input | Exception]]]:
    """Each example with what was read, or why not. A failure or a long recording is a chunk of its own."""
    chunk, held = list[tuple[Example, Input | Exception]](), 0
    try:
        for example in examples:
            if not (isinstance(item := _read(loaded, example), Sample) or example.error):
                yield chunk
                yield [(example, item)]
                chunk, held = [], 0
                continue
            chunk.append((example, item))
            held += sum(each.values.nbytes for each in (item, *item.parts)) if isinstance(item, Sample) else 0
            if len(chunk) == size or held > _CHUNK_BYTES:
                yield chunk
                chunk, held = [], 0
    except Exception:  # A table is damaged part way.
        yield chunk
        raise
    yield chunk


def _read(loaded: LoadedModel, example: Example) -> Input | Exception:
    if example.error:
        return HaltwiseError(example.error)
    try:
        return loaded.read(source_of(example))
    except Exception as error:
        return error


def _infer_sound(
    loaded: LoadedModel, items: Sequence[Input | Exception], policy: HaltingPolicy, batch_size: int
) -> list[Outcome | Exception]:
    """An input may yet fail in the model, or in a later window. It is found by halving."""
    sound = [each for each in items if not isinstance(each, Exception)]
    try:
        found = iter(infer(loaded, sound, policy, batch_size))
        return [each if isinstance(each, Exception) else next(found) for each in items]
    except Exception as error:
        if len(sound) == 1:
            return [each if isinstance(each, Exception) else error for each in items]
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [each for half in halves for each in _infer_sound(loaded, half, policy, batch_size)]


def prediction_of(name: Any, outcome: Outcome) -> Prediction:
    answer = {key: value for key, value in outcome.answer.items() if not key.startswith("_")}
    return Prediction(input=name, **answer, steps=[each for each in outcome.shown_depths if each])


def input_name(source: Any, index: int) -> Any:
    if isinstance(source, Mapping):
        return {name: input_name(part, index) for name, part in source.items()}
    return as_known(os.fspath(source)) if isinstance(source, str | os.PathLike) else index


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
