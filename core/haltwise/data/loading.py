"""Augments the training samples, and batches them by length."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, final

from torch.utils.data import DataLoader, Dataset, Sampler

from haltwise.config.schema import Data
from haltwise.data.samples import Batch
from haltwise.data.seeding import borrowed_generators, derive_seed, reseed
from haltwise.data.store import SampleStore

_LENGTH_JITTER = 0.15
_FEWEST_BATCHES = 8


@final
class _Batches(Dataset[tuple[Batch, list[Any]]]):
    def __init__(self, store: SampleStore, seed: int) -> None:
        self.store, self.seed = store, seed
        self.augments = not (store.task.labels_places and store.modality.augment_moves)

    def __getitem__(self, key: tuple[int, list[int]]) -> tuple[Batch, list[Any]]:
        (epoch, indices), store = key, self.store
        samples, targets = [], []
        with borrowed_generators():
            for index in indices:
                reseed(self.seed, epoch, index)
                target = store.targets[index]
                sample = store.task.attach(target, store.whole(index))
                samples.append(store.modality.augment(sample) if self.augments else sample)
                targets.append(store.task.encode(target, samples[-1]))
        return Batch.of(samples), targets


@final
class _ByLength(Sampler[tuple[int, list[int]]]):
    """Batches of roughly equal lengths and of nearly equal size, in an order set by the seed and the epoch."""

    def __init__(self, lengths: Sequence[int], batch_size: int, batch_places: float, seed: int) -> None:
        self.lengths, self.seed, self.epoch = lengths, seed, 0
        # A small data set gets smaller batches, or an epoch would be a single update.
        count = max(math.ceil(len(lengths) / batch_size), min(_FEWEST_BATCHES, len(lengths) // 4))
        rising = sorted(lengths)
        self.stretches = [
            stretch
            for batch in _divide(range(len(lengths)), count)
            # So do long inputs, which bounds the memory of an update.
            for stretch in _divide(batch, min(len(batch), math.ceil(len(batch) * rising[batch[-1]] / batch_places)))
        ]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.stretches)

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        generator = random.Random(derive_seed(self.seed, self.epoch))
        keys = [length * (1 + generator.uniform(-_LENGTH_JITTER, _LENGTH_JITTER)) for length in self.lengths]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        for stretch in generator.sample(self.stretches, len(self.stretches)):
            yield self.epoch, order[stretch.start : stretch.stop]


def _divide(whole: range, count: int) -> list[range]:
    return [whole[part * len(whole) // count : (part + 1) * len(whole) // count] for part in range(count)]


def training_loader(store: SampleStore, options: Data, *, places_a_token: float, seed: int) -> DataLoader[Any]:
    """Yields an augmented `Batch` and its encoded targets. A place is a pixel, a frame or the like."""
    return DataLoader(
        _Batches(store, seed),
        batch_size=None,
        sampler=_ByLength(store.lengths, options.batch_size, options.batch_tokens * places_a_token, seed),
        num_workers=options.workers,
        collate_fn=tuple,
    )
