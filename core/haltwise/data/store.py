"""Reads examples into samples as they are needed."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, final

from haltwise.data.cache import CacheEntry, SampleCache
from haltwise.data.datasets import source_of
from haltwise.data.problems import for_each
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.samples import Sample
from haltwise.interfaces.task import Task
from haltwise_runtime.errors import HaltwiseError, diverted_notices, notice
from haltwise_runtime.examples import Example, located
from haltwise_runtime.pipeline import Windows, read_input, windows_of
from haltwise_runtime.samples import check_values

Input = Sample | Windows


@final
@dataclass(frozen=True, slots=True)
class _Checked:
    target: Any
    length: int
    extent: list[float]
    cached: CacheEntry | Windows | None
    obstacle: str | None
    window: int | None = None  # Where each of its windows is an example.


@final
class SampleStore:
    """Reads each example once as a check, and again whenever it is needed, unless the cache has kept it."""

    def __init__(
        self,
        examples: Sequence[Example],
        modality: Modality,
        task: Task,
        cache: SampleCache | None = None,
        *,
        is_for_training: bool = False,
        stride: int | None = None,
        channels: tuple[int, ...] | None = None,
        is_labelled: bool = True,
    ) -> None:
        """Given the encoder's `stride`, it lists the task's obstacles, and for training leaves those examples out."""
        self.modality, self.task, self.is_for_training = modality, task, is_for_training
        self._cache, self.labels_places = cache or SampleCache(), task.labels_places
        self.stride, self.channels, self.unit, self.is_labelled = stride, channels, "", is_labelled
        self._by_window = is_for_training and task.learns_from_windows
        found = for_each(examples, self._check, "Checking the data")
        checked = [(example, each) for example, several in found for each in several]
        self._checked = checked = [pair for pair in checked if not (is_for_training and pair[1].obstacle)]
        self.examples = [example for example, _ in checked]
        self.targets = [each.target for _, each in checked]
        self.lengths = [each.length for _, each in checked]  # In places.
        self.extents = [each.extent for _, each in checked]  # In the source's `unit`.

    def _check(self, example: Example) -> list[_Checked]:
        item = self._read(example)
        for sample in windows_of(item):  # To the end, where a file may be damaged.
            check_values(sample, self.channels)
            self.unit = sample.segments.unit
        if self.task.axes not in (None, axes := sample.segments.ids.dim()):
            raise HaltwiseError(f"this task needs inputs with {self.task.axes} axes, but these have {axes}.")
        target = self.task.check(example.target, sample) if self.is_labelled else None
        if self.is_labelled:
            self._note_places(self.task.encode(target, sample), sample)
        obstacle = self.task.obstacle(target, item, self.stride) if self.stride and isinstance(item, Sample) else None
        if obstacle:
            notice(f"{'left out of training' if self.is_for_training else 'scored all the same'}: {obstacle}")
        length, (_, extent) = sample.segments.ids.numel(), sample.segments.bounds
        if isinstance(item, Windows) and self._by_window:
            sizes = ((each.segments.ids.numel(), extent, self._cache.put(_without_text(each))) for each in item)
            return [_Checked(target, *each, None, number) for number, each in enumerate(sizes)]
        cached = item if isinstance(item, Windows) else self._cache.put(item)
        return [_Checked(target, length, extent, cached, obstacle)]

    def _note_places(self, encoded: Any, sample: Sample) -> None:
        """A grid of targets that is not attached to its image would stay behind as augmentation moved that."""
        is_grid = min(getattr(encoded, "ndim", 0), sample.segments.ids.dim()) >= 2
        if is_grid and self.is_for_training and not self.labels_places and type(self.task).attach is Task.attach:
            self.labels_places = True
            notice(
                f"the targets of {type(self.task).__name__} seem to have places, so augmentation that moves an input "
                "is off. Write its `attach` to move them too, or set labels_places = True in its class."
            )

    def _read(self, example: Example) -> Input:
        if self.is_for_training and not self._by_window and self.task.joins_for(self.modality):
            return self.modality.read_whole(source_of(example))
        item: Input = read_input(self.modality, self.task, source_of(example))
        return item

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Input:
        example, checked = self._checked[index]
        if kept := checked.cached if isinstance(checked.cached, Windows) else self._cache.get(checked.cached):
            return kept
        with located(example.where), diverted_notices():  # They were given at the first reading.
            item = self._read(example)
            return item if checked.window is None else next(islice(windows_of(item), checked.window, None))

    def part(self, indices: Sequence[int]) -> "SampleStore":
        """Some of the examples, with nothing read again."""
        part = copy(self)
        vars(part).pop("strata", None)
        for name in ("_checked", "examples", "targets", "lengths", "extents"):
            setattr(part, name, [getattr(self, name)[index] for index in indices])
        return part

    @cached_property
    def strata(self) -> list[list[int]]:
        """The examples of each kind."""
        found = defaultdict(list)
        for index, kind in enumerate(self.task.strata([each.target for each in self.examples])):
            found[kind].append(index)
        return list(found.values())

    def whole(self, index: int) -> Sample:
        """In a store for training, no input is in windows."""
        sample = self[index]
        assert isinstance(sample, Sample)
        return sample


def _without_text(window: Sample) -> Sample:
    """Or the cache would hold the whole input once for each of its windows."""
    wording = window.segments.wording and replace(window.segments.wording, text="")
    return replace(window, segments=replace(window.segments, wording=wording))
