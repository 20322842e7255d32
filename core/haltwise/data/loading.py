"""Augments the training samples, and batches them by length."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, final

from torch.utils.data import DataLoader, Dataset, Sampler

from haltwise.config.schema import Data
from haltwise.data.samples import Batch
from haltwise.data.seeding import borrowed_generators, derive_seed, reseed
from haltwise.data.store import SampleStore

_LENGTH_JITTER = 0.15
_FEWEST_BATCHES = 8
_Key = tuple[int, int, list[int]]  # A stream, its pass, and examples.


@final
@dataclass(frozen=True)
class Feed:
    """One stream's training split. A place is a pixel, a frame or the like."""

    store: SampleStore
    options: Data
    places_a_token: float


@final
class _Batches(Dataset[tuple[int, Batch, list[Any]]]):
    def __init__(self, stores: Sequence[SampleStore], seed: int) -> None:
        self.stores, self.seed = stores, seed

    def __getitem__(self, key: _Key) -> tuple[int, Batch, list[Any]]:
        stream, epoch, indices = key
        store, samples, targets = self.stores[stream], [], []
        augments = not (store.task.labels_places and store.modality.augment_moves)
        with borrowed_generators():
            for index in indices:
                reseed(self.seed, epoch, index)
                target = store.targets[index]
                sample = store.task.attach(target, store.whole(index))
                samples.append(store.modality.augment(sample) if augments else sample)
                targets.append(store.task.encode(target, samples[-1]))
        return stream, Batch.of(samples), targets


@final
class _Interleaved(Sampler[_Key]):
    """An epoch has as many batches as all the streams together, shared out by weight and evenly mixed.

    Each stream goes through its own data in passes, which need not end where an epoch does.
    """

    def __init__(self, streams: Sequence["_ByLength"], weights: Sequence[float]) -> None:
        self.streams, self.epoch = streams, 0
        self.quotas = [max(1, round(sum(map(len, streams)) * weight / sum(weights))) for weight in weights]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(self.quotas)

    def __iter__(self) -> Iterator[_Key]:
        turns = sorted(
            ((turn + 0.5) / quota, stream, turn) for stream, quota in enumerate(self.quotas) for turn in range(quota)
        )
        passes = [lru_cache(maxsize=1)(each.batches) for each in self.streams]
        for _, stream, turn in turns:
            its_pass, place = divmod(self.epoch * self.quotas[stream] + turn, len(self.streams[stream]))
            yield stream, its_pass, passes[stream](its_pass)[place]


@final
class _ByLength:
    """Batches of roughly equal lengths and of nearly equal size, in an order set by the seed and the pass."""

    def __init__(self, lengths: Sequence[int], batch_size: int, batch_places: float, seed: int) -> None:
        self.lengths, self.seed = lengths, seed
        # A small data set gets smaller batches, or an epoch would be a single update.
        count = max(math.ceil(len(lengths) / batch_size), min(_FEWEST_BATCHES, len(lengths) // 4))
        rising = sorted(lengths)
        self.stretches = [
            stretch
            for batch in _divide(range(len(lengths)), count)
            # So do long inputs, which bounds the memory of an update.
            for stretch in _divide(batch, min(len(batch), math.ceil(len(batch) * rising[batch[-1]] / batch_places)))
        ]

    def __len__(self) -> int:
        return len(self.stretches)

    def batches(self, its_pass: int) -> list[list[int]]:
        generator = random.Random(derive_seed(self.seed, its_pass))
        keys = [length * (1 + generator.uniform(-_LENGTH_JITTER, _LENGTH_JITTER)) for length in self.lengths]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return [order[each.start : each.stop] for each in generator.sample(self.stretches, len(self.stretches))]


def _divide(whole: range, count: int) -> list[range]:
    return [whole[part * len(whole) // count : (part + 1) * len(whole) // count] for part in range(count)]


def training_loader(feeds: Sequence[Feed], *, seed: int) -> DataLoader[Any]:
    """Yields a stream's index, an augmented `Batch` of that stream, and its encoded targets."""
    streams = [
        _ByLength(each.store.lengths, each.options.batch_size, each.options.batch_tokens * each.places_a_token, seed)
        for each in feeds
    ]
    return DataLoader(
        _Batches([each.store for each in feeds], seed),
        batch_size=None,
        sampler=_Interleaved(streams, [each.options.weight for each in feeds]),
        num_workers=max(each.options.workers for each in feeds),
        collate_fn=tuple,
    )
