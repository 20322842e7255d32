"""A trained model, as users hold it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from typing import Any, final

import torch

from haltwise.config.layers import ALONE, Overrides, parse_overrides
from haltwise.data.datasets import source_of
from haltwise.data.discovery import iter_examples
from haltwise.data.problems import reporting
from haltwise.data.store import SampleStore
from haltwise.inference.folder import (
    check_destination,
    check_stream,
    read_folder,
    read_record,
    trace_files,
    write_folder,
)
from haltwise.inference.loaded import LoadedModel, autocast_dtype, choose_device, named_device
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch
from haltwise.progress import progress_bar
from haltwise.registry.registry import Plugins, Registry
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Example
from haltwise_runtime.pickling import Origin
from haltwise_runtime.pipeline import Pipeline
from haltwise_runtime.predicting import (
    BATCH_SIZE,
    Answered,
    OnSegment,
    Prediction,
    Ranked,
    answers_by_chunk,
    input_examples,
    is_table,
    predictions,
    ranked,
)
from haltwise_runtime.running import Progress, Watch


@final
class Model:
    """What `load` and `train` return. It pickles as its folder's path, and what it was loaded with."""

    def __init__(
        self, models: dict[str, LoadedModel], folder: Path, only: str | None = None, origin: Origin | None = None
    ) -> None:
        self._all, self._only = models, only  # Its streams hold the same dict, so each sees the others' calibration.
        self._folder, self._origin = folder.absolute(), origin or Origin(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        plugins = next(iter(self._all.values())).registry.sources
        return self._origin.reduced(load, plugins=plugins, **({"stream": self._only} if self._only else {}))

    @property
    def _streams(self) -> Mapping[str, LoadedModel]:
        return self._all if self._only is None else {self._only: self._all[self._only]}

    @property
    def streams(self) -> tuple[str, ...]:
        """The names of a joint model's streams; empty for any other."""
        return tuple(name for name in self._streams if name != ALONE)

    def stream(self, name: str | None) -> "Model":
        """One stream of a joint model, as a model. It shares its weights with this one."""
        return self if name is None else Model(self._all, self._folder, check_stream(name, self._streams), self._origin)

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

    @property
    def network(self) -> Network:
        """Its own weights, not a copy, for a training loop of one's own. Call its `eval()` before predicting again."""
        if self._loaded.graphs:
            raise HaltwiseError("an export has graphs in place of a network. Use the model that it came from.")
        return self._loaded.network

    def encode(self, inputs: Iterable[Any], targets: Iterable[Any]) -> tuple[Batch, list[Any]]:
        """Inputs as `network.tokens` takes them, on its device, and targets as its head's loss takes them."""
        loaded, examples = self._loaded, input_examples(self._loaded, inputs)
        labelled = [replace(example, target=target) for example, target in zip(examples, targets, strict=True)]
        with reporting():
            store = SampleStore(labelled, loaded.modality, loaded.task, is_for_training=True, channels=loaded.channels)
        samples = list(map(store.whole, range(len(store))))
        return Batch.of(samples).to(loaded.device), list(map(loaded.task.encode, store.targets, samples))

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> "Model":
        """Write its weights as they now are, and return that model. If they have changed, `calibrate` it again."""
        check_destination(folder := Path(out).expanduser(), overwrite=overwrite)
        for name in self._all:
            Model(self._all, self._folder, name).network.eval()
        write_folder(folder, self._all, {name: read_record(self._folder, name) for name in self._all})
        for stale in trace_files(folder):
            stale.unlink()
        return Model(self._all, folder, self._only)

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
        language: str | None = None,
        translate: bool | None = None,
        prompt: str | None = None,
        word_times: bool | None = None,
        on_segment: OnSegment | None = None,
    ) -> list[Prediction]:
        """One prediction for each input, or for each row of a DataFrame or a Hugging Face Dataset, in order.

        `steps` runs a fixed depth, with no gate. With `skip_errors`, an input that fails has an `error` for its answer.
        The next four set Whisper's options for this call. `on_segment` is given each stretch of speech as it comes.
        """
        model = self.stream(stream)
        examples = row_examples(model, inputs) if is_table(inputs) else input_examples(model._loaded, inputs)
        loaded = model._loaded.asking(language=language, translate=translate, prompt=prompt, word_times=word_times)
        return predictions(
            loaded, partial(answers, loaded, examples, batch_size, threshold, steps, skip_errors), on_segment
        )

    def rank(
        self,
        query: str,
        passages: Iterable[str],
        top_k: int | None = None,
        *,
        threshold: float | None = None,
        steps: int | None = None,
    ) -> list[Ranked]:
        """The best `top_k` passages, best first. The others may halt early; without `top_k` all are returned."""
        return ranked(self._loaded, query, passages, top_k, threshold, steps)


def row_examples(model: Model, data: Any) -> Iterator[Example]:
    """One for each row, an empty one too. A table is read only as far as it is used."""
    loaded = model._loaded
    request = replace(loaded.read_request, needs_targets=False, keeps_empty_rows=True)
    with reporting():  # Most other readers do all of their work here.
        first = list(islice(examples := iter_examples(data, request, loaded.registry, loaded.config.data), 1))
    return chain(first, examples)


def answers(
    model: Pipeline,
    examples: Iterable[Example],
    batch_size: int = BATCH_SIZE,
    threshold: float | None = None,
    steps: int | None = None,
    skip_errors: bool = False,
    watch: Watch | None = None,
) -> Iterator[Answered]:
    """In order, and as they come. An error is raised in its input's turn; that of an unusable row never is."""
    policy, bar, count = model.policy_for(threshold, steps), progress_bar(), 0
    job = bar.add_task("Predicting", total=length_hint(examples) or None)

    def show(progress: Progress) -> None:
        if watch:
            bar.stop()
            watch(progress)
            bar.start()
        bar.update(job, completed=count + (progress.share or 0))

    with bar:
        for chunk in answers_by_chunk(model, examples, policy, batch_size, skip_errors, source_of, show):
            bar.stop()  # The caller may print to the same terminal.
            for answered in chunk:
                count += 1
                yield answered
            bar.update(job, completed=count, description=f"Predicted {count:,}")
            bar.start()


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
    models = read_folder(path, Registry(plugins), changes := parse_overrides(overrides), stream)
    for name, loaded in models.items():
        if loaded.graphs is None:
            loaded.network.to(place)
            models[name] = replace(loaded, autocast=dtype)
        elif dtype is not None or (named_device(device) and place.type != "cpu"):
            raise HaltwiseError(
                f"{path} is an export, which runs on the CPU in its own precision. Use the model that it came from."
            )
    return Model(models, path, None, Origin(path, stream=stream, device=device, precision=precision, overrides=changes))


def open_model(
    model: Model | str | os.PathLike[str], stream: str | None, device: str | None, plugins: Plugins
) -> Model:
    if not isinstance(model, Model):
        return load(model, stream=stream, device=device, plugins=plugins)
    if device is not None or plugins:
        raise HaltwiseError("this model is already loaded: give the device and the plugins to haltwise.load.")
    return model.stream(stream)
