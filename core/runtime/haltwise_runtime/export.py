"""An export's folder, opened without torch."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, final

from pydantic import TypeAdapter
from safetensors import safe_open

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.decoding.base import Decoder, Output, WritingDecoder
from haltwise_runtime.description import DESCRIPTION, WEIGHTS, check_file, facts_in, intact, read_description
from haltwise_runtime.engine.driver import Driver
from haltwise_runtime.engine.manifest import STAGES, Manifest
from haltwise_runtime.engine.sessions import Sessions
from haltwise_runtime.errors import HaltwiseError, describe
from haltwise_runtime.options import Component, adjusted, parse_options
from haltwise_runtime.pipeline import Pipeline
from haltwise_runtime.policy import Finished, Outcome, Request, settled
from haltwise_runtime.preprocessing.base import Preprocessor
from haltwise_runtime.writing.mending import without_gaps
from haltwise_runtime.writing.passes import written_outcomes

_ENTRY_POINTS = "haltwise_runtime"
_BUILT_IN = {
    ("modality", "text"): "preprocessing.text:TextPreprocessor",
    ("modality", "image"): "preprocessing.image:ImagePreprocessor",
    ("modality", "audio"): "preprocessing.audio:AudioPreprocessor",
    ("modality", "array"): "preprocessing.array:ArrayPreprocessor",
    ("modality", "video"): "preprocessing.video:VideoPreprocessor",
    ("task", "regression"): "decoding.pooled:ValueDecoder",
    ("task", "classification"): "decoding.pooled:LabelDecoder",
    ("task", "multilabel"): "decoding.pooled:MultiLabelDecoder",
    ("task", "embedding"): "decoding.pooled:EmbeddingDecoder",
    ("task", "ranking"): "decoding.ranks:RankDecoder",
    ("task", "question_answering"): "decoding.spans:SpanDecoder",
    ("task", "tagging"): "decoding.tags:TagDecoder",
    ("task", "transcription"): "decoding.ctc:CtcDecoder",
    ("task", "whisper"): "decoding.whisper:WhisperDecoder",
    ("task", "detection"): "decoding.boxes:BoxDecoder",
    ("task", "segmentation"): "decoding.masks:MaskDecoder",
}
_STEP_WEIGHTS = "core.step_embedding.project.weight"


@final
class Export(Pipeline):
    modality: Preprocessor
    task: Decoder | WritingDecoder

    def __init__(
        self, folder: Path, threads: int, overrides: Mapping[str, Any], preprocessor: type[Preprocessor] | None
    ) -> None:
        """`overrides` are by section."""
        description = read_description(folder, "export")
        if "onnx" not in description:
            raise HaltwiseError(f"{folder} is a model for torch. Make an export of it with `haltwise export`.")
        with intact(folder):
            config, manifest = description["config"], Manifest.model_validate(description["onnx"])
            self._core = TypeAdapter(CoreOptions).validate_python(config["core"])
            self.channels, _, self.calibration = facts_in(description)
            try:
                classes = numpy_parts(description["plugins"], preprocessor)
            except HaltwiseError as error:
                raise HaltwiseError(f"{folder} runs only under haltwise: {error}") from error
            saved = {kind: Component(**config[kind]) for kind in classes}
            self._states = states = {kind: description[kind] for kind in classes}
        self._components = adjusted(saved, {kind: cls.adjustable for kind, cls in classes.items()}, overrides)
        try:
            self.modality = classes["modality"](self._options("modality", classes["modality"]))
            self.modality.restore(states["modality"])
            self.task = classes["task"](self._options("task", classes["task"]), states["task"])
        except HaltwiseError:
            raise
        except Exception as error:  # A tokenizer, or a plugin, may raise anything at a state that it did not write.
            cause = f"is damaged, or does not suit the preprocessor: {describe(error)}."
            raise HaltwiseError(f"{folder / DESCRIPTION} {cause}") from error
        check_file(folder / WEIGHTS, description.get("weights_crc32"))
        with intact(folder):
            self._driver = open_driver(folder, manifest, self._core, threads)

    def _options(self, kind: str, cls: Any) -> Any:
        """Without those that bear only on training."""
        given = {
            name: each for name, each in self._components[kind].options.items() if name in cls.Options.model_fields
        }
        return parse_options(cls.Options, given, kind)

    @property
    def core(self) -> CoreOptions:
        return self._core

    @property
    def names(self) -> dict[str, str | None]:
        return {kind: each.name for kind, each in self._components.items()}

    @property
    def stepper(self) -> Driver | None:
        return None if self._driver.stack else self._driver

    def _with_task_options(self, changes: Mapping[str, Any]) -> "Export":
        changed, options = copy(self), parse_options(self.task.Options, dict(self.task.options) | dict(changes))
        changed.task = type(self.task)(options, self._states["task"])
        return changed

    def run(self, requests: Sequence[Request]) -> list[Outcome]:
        if isinstance(self.task, WritingDecoder) and self._driver.stack:
            write = partial(self.task.compose, self._driver.stack)
            return without_gaps(
                self, requests, partial(written_outcomes, requests, self._driver.run, write, self._driver.stack.shape)
            )
        return settled(requests, self._driver.run, self.outcomes)

    def outcomes(self, finished: Finished) -> list[Outcome]:
        assert isinstance(self.task, Decoder)
        samples = [each.sample for each in finished.requests]
        segments, are_blank = [each.segments for each in samples], [each.is_blank for each in samples]
        return finished.outcomes(
            self.task.decode(Output(finished.output, segments, are_blank, self._driver.manifest.stride))
        )


def open_driver(folder: Path, manifest: Manifest, core: CoreOptions, threads: int) -> Driver:
    paths = {
        name: check_file(folder / f"{name}.onnx", manifest.crc32[name]) for name in STAGES if name in manifest.crc32
    }
    with safe_open(folder / WEIGHTS, "np") as stored:
        step_weights = stored.get_tensor(_STEP_WEIGHTS) if core.step_embedding else None
    return Driver(Sessions(paths, manifest, threads), core, step_weights)


def numpy_parts(plugins: Sequence[Mapping[str, Any]], preprocessor: type[Preprocessor] | None = None) -> dict[str, Any]:
    """The classes that stand for a model's modality and its task, among the plugins that its description lists."""
    needed = {each["kind"]: (each["name"], each["package"]) for each in plugins}
    if (decoder := _built_in("task", *needed["task"])) is None:
        raise HaltwiseError("its task {!r}, from {}, decodes in torch.".format(*needed["task"]))
    reader = preprocessor or _built_in("modality", *needed["modality"]) or _installed(*needed["modality"])
    return {"modality": reader, "task": decoder}


def _built_in(kind: str, name: str, package: str) -> Any:
    module, _, cls = _BUILT_IN.get((kind, name), "").partition(":")
    return getattr(import_module(f"haltwise_runtime.{module}"), cls) if cls and package == "haltwise" else None


def _installed(name: str, package: str) -> Any:
    from importlib.metadata import entry_points

    for point in entry_points(group=_ENTRY_POINTS, name=name):
        try:
            return point.load()
        except Exception as error:
            raise HaltwiseError(f"its preprocessor {point.value} cannot be loaded: {describe(error)}.") from error
    raise HaltwiseError(
        f"no NumPy preprocessor is installed for its modality {name!r}, from {package}. The runtime needs one in a "
        f"module without torch, either as an entry point {_ENTRY_POINTS!r} or given to `load` as `preprocessor`."
    )
