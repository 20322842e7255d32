"""The part of a task that a deployed model needs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime import options as base
from haltwise_runtime.numpyfiles import untensored
from haltwise_runtime.pipeline import Answer
from haltwise_runtime.policy import Request
from haltwise_runtime.samples import Segments
from haltwise_runtime.writing.stack import Memory, Stack


class Output(NamedTuple):
    """What a head gave for some inputs."""

    arrays: Sequence[NDArray[Any]]  # Its tensors, in the order of its fields.
    segments: Sequence[Segments]
    is_blank: Sequence[bool]
    stride: int

    @staticmethod
    def of(tensors: Sequence[Any], batch: Any, stride: int = 1) -> "Output":
        """From haltwise's tensors and `Batch`."""
        arrays = (untensored(each) for each in tensors)
        widened = [each.astype(np.float32) if each.dtype == np.float16 else each for each in arrays]
        return Output(widened, batch.segments, batch.is_blank, stride)


class BaseDecoder(ABC):
    """Each member means what it does in `haltwise.Task`."""

    Options: ClassVar[type[base.Options]] = base.Options
    """Those of its task's options that bear on decoding."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    _transcribes: ClassVar[bool] = False
    _has_masks: ClassVar[bool] = False
    _only_grows: ClassVar[bool] = False
    _ranks: ClassVar[bool] = False

    def __init__(self, options: Any, state: Mapping[str, Any]) -> None:
        self.options, self.labels = options, state.get("labels", [])

    @abstractmethod
    def summarise(self, answer: Answer) -> list[str]: ...

    def joins_for(self, modality: Any) -> bool:
        return False

    def _going_on(self, answers: Sequence[Answer]) -> Mapping[str, Any] | None:
        return {}

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        raise NotImplementedError


class Decoder(BaseDecoder):
    """It reads its answers off the head's output."""

    @abstractmethod
    def decode(self, output: Output) -> list[dict[str, Any]]: ...


class WritingDecoder(BaseDecoder):
    """It writes through a second stack. Each member means what it does in `haltwise.DecoderTask`."""

    @abstractmethod
    def compose(
        self, stack: Stack, requests: Sequence[Request], memories: Sequence[Memory]
    ) -> list[dict[str, Any]]: ...

    def joins_for(self, modality: Any) -> bool:
        return True


def best_choices(logits: NDArray[Any]) -> tuple[list[Any], list[Any]]:
    """Along the last axis: the best option, and its probability."""
    scores = 1 / np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)
    return logits.argmax(axis=-1).tolist(), scores.tolist()


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(1 / (1 + np.exp(-logits.clip(min=-80))))
