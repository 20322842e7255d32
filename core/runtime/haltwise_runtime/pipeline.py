"""A model from source to answer, whether torch runs it or ONNX Runtime does."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Protocol, final

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.calibration import Calibration
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.pairs import has_passages
from haltwise_runtime.policy import Finished, HaltingPolicy, Outcome, Request
from haltwise_runtime.samples import Sample, check_values

Answer = Mapping[str, Any]
_HINTS = ("language", "word_times")  # A model that has no use for them loses nothing by passing them over.


class Reading(Protocol):
    """A modality, or its preprocessor."""

    suffixes: ClassVar[tuple[str, ...]]
    is_inline: ClassVar[bool]
    has_words: bool
    takes_pairs: bool
    needs_pairs: bool

    def _in_halves(self, window: Any) -> Sequence[Sample]: ...
    def _extent(self, source: Any) -> float | None: ...
    def read(self, source: Any) -> Sample: ...
    def read_windows(self, source: Any) -> Iterator[Sample]: ...


class Answering(Protocol):
    """A task, or its decoder."""

    adjustable: ClassVar[tuple[str, ...]]
    _transcribes: ClassVar[bool]
    _has_masks: ClassVar[bool]
    _only_grows: ClassVar[bool]
    _ranks: ClassVar[bool]
    options: Any

    def joins_for(self, modality: Any) -> bool: ...
    def _going_on(self, answers: Sequence[Answer]) -> Mapping[str, Any] | None: ...
    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]: ...
    def summarise(self, answer: Answer) -> list[str]: ...


class Stepper(Protocol):
    """Takes one step at a time. Its batches have `requests` and a `token_count`."""

    holds_lock: ClassVar[bool]
    """Whether it needs the interpreter lock at every operation, as torch does."""

    def queue_of(self, step: int) -> Hashable:
        """Inputs can take a step together if this is equal for them."""

    def start(self, requests: Sequence[Request]) -> Any: ...

    def advance(self, batches: Sequence[Any]) -> tuple[list[Finished], list[tuple[Hashable, Any]]]:
        """One step for batches of one queue. Returns the requests that ended, and the others with their next queue."""


@final
@dataclass(frozen=True)
class Windows:
    """An input too long for one pass, or a query's passages. It is read afresh whenever it is gone through."""

    modality: Reading
    source: Any

    def __iter__(self) -> Iterator[Any]:
        return self.modality.read_windows(self.source)


def read_input(modality: Reading, task: Answering, source: Any) -> Any:
    """A sample of the modality's own kind, or `Windows`."""
    is_list = modality.takes_pairs and has_passages(source)
    if is_list and task._ranks:
        next(iter(passages := Windows(modality, source)))  # Faults show in the first.
        return passages
    if is_list or not task.joins_for(modality):
        return modality.read(source)
    first, *more = islice(modality.read_windows(source), 2)
    return Windows(modality, source) if more else first


def windows_of(item: Any) -> Iterable[Any]:
    return item if isinstance(item, Windows) else [item]


class Pipeline(ABC):
    modality: Reading
    task: Answering
    calibration: Calibration
    channels: tuple[int, ...] | None

    @property
    @abstractmethod
    def core(self) -> CoreOptions: ...

    @property
    @abstractmethod
    def names(self) -> dict[str, str | None]:
        """Those of its modality and its task."""

    @property
    @abstractmethod
    def stepper(self) -> Stepper | None:
        """`None` if it writes its answers token by token."""

    @property
    def stop_rule(self) -> Any:
        return None

    @property
    def parts(self) -> Mapping[str, Reading]:
        """Of a fused input."""
        return {}

    @abstractmethod
    def run(self, requests: Sequence[Request]) -> list[Outcome]:
        """One batch, to its end."""

    @abstractmethod
    def outcomes(self, finished: Finished) -> list[Outcome]:
        """From what the stepper gave."""

    @abstractmethod
    def _with_task_options(self, changes: Mapping[str, Any]) -> "Pipeline":
        """A copy that shares the weights."""

    def asking(self, **asked: Any) -> "Pipeline":
        """With these of its task's options for one call. `None` leaves one as it is."""
        changes = {name: each for name, each in asked.items() if each is not None and name in self.task.adjustable}
        for name in (name for name, each in asked.items() if each and name not in (*changes, *_HINTS)):
            raise HaltwiseError(f"{name} is for Whisper, and this model's task is {self.names['task']}.")
        return self._with_task_options(changes) if changes else self

    def read(self, source: Any) -> Any:
        """A checked sample, or the windows of a long input."""
        if isinstance(item := read_input(self.modality, self.task, source), Sample):
            check_values(item, self.channels)
        return item

    @cached_property
    def halting(self) -> HaltingPolicy:
        """Under its own rule, threshold and cap, even where a fixed depth has been saved."""
        return self.calibration.policy.build(self.core, self.stop_rule).at(self.calibration.threshold)

    @property
    def policy(self) -> HaltingPolicy:
        """What it was saved with."""
        return self.policy_for(None, None)

    def policy_for(self, threshold: float | None, steps: int | None) -> HaltingPolicy:
        """The user's choice, checked."""
        cap = self.core.max_steps
        if threshold is not None and steps is not None:
            raise HaltwiseError("give either a threshold or a number of steps, not both.")
        if (steps := self.calibration.steps if threshold is None and steps is None else steps) is not None:
            if not isinstance(steps, int) or steps < 1:
                raise HaltwiseError(f"steps is {steps!r}; it must be a whole number of at least 1.")
            if steps > cap and not self.core.schedule:
                notice(f"running {steps} steps, but the model was trained for at most {cap}: quality may fall.")
            if steps < cap and self.core.merged:
                notice(f"running {steps} steps, but a decoder has only ever read step {cap}: expect nonsense.")
            return self.halting.fixed(steps, self.calibration.scale)
        if threshold is None:
            return self.halting
        if isinstance(threshold, str) or not 0 <= threshold <= 1:
            raise HaltwiseError(f"the threshold is {threshold!r}; it must be between 0 and 1.")
        if self.calibration.threshold is None and threshold < 1:
            raise HaltwiseError("this model runs at a fixed depth, so it has no threshold. Give steps instead.")
        return self.halting.at(threshold)
