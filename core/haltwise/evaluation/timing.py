"""Times from decoded inputs to answers, and the memory that it takes."""

import random
import statistics
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, final

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from haltwise.data.datasets import source_of
from haltwise.data.store import SampleStore
from haltwise.inference.loaded import LoadedModel
from haltwise.progress import tracked
from haltwise_runtime.errors import diverted_notices
from haltwise_runtime.pipeline import read_input
from haltwise_runtime.policy import HaltingPolicy
from haltwise_runtime.running import chunks, infer, length_batches

_BUDGET_SECONDS = 60
Timed = tuple[LoadedModel, HaltingPolicy] | Callable[[Sequence[Any]], object]
"""One of our models at a depth, or any other way from decoded inputs to answers."""
_Name = TypeVar("_Name")


@final
@dataclass
class Times:
    """The seconds of each repeat of each batch."""

    batches: list[list[float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(map(statistics.median, self.batches))

    def latency_ms(self, percentile: float) -> float:
        return 1000 * float(np.percentile(self.batches, percentile))


def batches_of(store: SampleStore, indices: Sequence[int], batch_size: int) -> list[list[int]]:
    """As prediction forms them: each chunk in order of length."""
    return [
        [chunk[place] for place in batch]
        for chunk in chunks(indices, batch_size)
        for batch in length_batches([store.lengths[index] for index in chunk], batch_size)
    ]


def time_runs(
    runs: Mapping[_Name, Timed], store: SampleStore, indices: Sequence[int], batch_size: int, repeats: int
) -> tuple[dict[_Name, Times], float]:
    """Also the seconds spent decoding files. There are fewer `repeats` where they would take over a minute.

    Each batch is taken by every run in turn, in a new order each time, so that a slow spell falls on all alike.
    """
    generator, times, read_seconds = random.Random(0), {name: Times() for name in runs}, 0.0

    def take_turns(batch: Sequence[int], decoded: Sequence[Any]) -> dict[_Name, float]:
        seconds = {}
        for name in generator.sample(list(runs), len(runs)):
            run, started = runs[name], time.perf_counter()
            run(decoded) if callable(run) else _answer(run[0], decoded, run[1].of(batch), batch_size)
            seconds[name] = time.perf_counter() - started
        return seconds

    batches = batches_of(store, indices, batch_size)
    with diverted_notices():  # They were given as the data was checked.
        for batch in tracked(batches, f"Timing at batch {batch_size}", is_timed=True):
            started = time.perf_counter()
            decoded = [store.modality.decode(source_of(store.examples[index])) for index in batch]
            read_seconds += time.perf_counter() - started
            if batch is batches[0]:
                warm_up = sum(take_turns(batch, decoded).values())
                scale = sum(store.lengths[index] for index in indices) / sum(store.lengths[index] for index in batch)
                repeats = max(1, min(repeats, int(_BUDGET_SECONDS / (warm_up * scale))))
            rounds = [take_turns(batch, decoded) for _ in range(repeats)]
            for name in runs:
                times[name].batches.append([each[name] for each in rounds])
    return times, read_seconds


def _answer(loaded: LoadedModel, decoded: Sequence[Any], policy: HaltingPolicy, batch_size: int) -> None:
    """Answers are Python objects, so an accelerator has finished by the time that they exist."""
    infer(loaded, [read_input(loaded.modality, loaded.task, source) for source in decoded], policy, batch_size)


def peak_bytes(loaded: LoadedModel, policy: HaltingPolicy, store: SampleStore, batch_size: int) -> int:
    """The weights, and the most tensor memory that is alive at once, on a batch of the longest inputs."""
    batch = sorted(range(len(store)), key=store.lengths.__getitem__)[-batch_size:]
    samples = [store[index] for index in batch]
    with diverted_notices(), LiveTensors() as live:
        infer(loaded, samples, policy.of(batch), batch_size)
    return int(live.peak) + sum(int(each.nbytes) for each in loaded.network.distinct_weights().values())


@final
class LiveTensors(TorchDispatchMode):
    """Follows the storage that operations make, on any device. A process's own peak could not tell runs apart."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in args if isinstance(each, torch.Tensor)}
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.untyped_storage().data_ptr() not in given:
                self._live.add(each.untyped_storage())
        self.peak = max(self.peak, sum(each.nbytes() for each in self._live))
        return result
