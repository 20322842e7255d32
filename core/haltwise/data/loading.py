"""Augments the training samples, and batches them by length."""

import math
import os
import pickle
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, final

from torch.utils.data import DataLoader, Dataset

from haltwise.config.schema import Data
from haltwise.data.cache import pickled
from haltwise.data.seeding import borrowed_generators, derive_seed, reseed
from haltwise.data.store import SampleStore
from haltwise.interfaces.samples import Batch, Sample

_LENGTH_JITTER = 0.15
_FEWEST_BATCHES = 8
_Key = tuple[int, int, list[int]]  # A stream, its pass, and examples.


@final
@dataclass(frozen=True)
class StreamData:
    """One stream's training split. A place is a pixel, a frame or the like."""

    store: SampleStore
    options: Data
    places_a_token: float


class _Copied:
    """Goes between processes as bytes. torch would share each of its tensors through a file descriptor of its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), pickled(vars(self)))


def _rebuilt(cls: type, fields: bytes) -> Any:
    return cls(**pickle.loads(fields))


@final
@dataclass(frozen=True)
class RankBatch(_Copied):
    """One process's part of an augmented batch, with its encoded targets."""

    stream: int
    indices: list[int]
    batch: Batch
    targets: list[Any]
    weight: float
    """What its mean loss is multiplied by, so that the processes' mean is the whole batch's."""


@final
class BatchSampler:
    """The batches of every epoch, which depend on the seed alone: not on what ran before, nor on how many processes.

    An epoch has as many batches as all the streams together, shared out by weight and evenly mixed.
    Each stream goes through its own data in passes, which need not end where an epoch does.
    """

    def __init__(self, data: Sequence[StreamData], *, seed: int, limit: float | None = None) -> None:
        """`limit` keeps that many batches of each epoch, or, as a float, that share."""
        self._data, self._seed = data, seed
        self._streams = [
            _ByLength(
                each.store.lengths, each.options.batch_size, each.options.batch_tokens * each.places_a_token, seed
            )
            for each in data
        ]
        weights = [each.options.weight for each in data]
        self._quotas = [max(1, round(sum(map(len, self._streams)) * each / sum(weights))) for each in weights]
        whole = sum(self._quotas)
        self._length = min(whole, limit) if isinstance(limit, int) else max(1, int(whole * (limit or 1)))

    def __len__(self) -> int:
        return self._length

    def keys(self, epoch: int) -> Iterator[_Key]:
        turns = sorted(
            ((turn + 0.5) / quota, stream, turn) for stream, quota in enumerate(self._quotas) for turn in range(quota)
        )
        passes = [lru_cache(maxsize=1)(each.batches) for each in self._streams]
        for _, stream, turn in turns[: len(self)]:
            its_pass, place = divmod(epoch * self._quotas[stream] + turn, len(self._streams[stream]))
            yield stream, its_pass, passes[stream](its_pass)[place]

    def loader(self, epoch: int, *, rank: int = 0, ranks: int = 1) -> DataLoader[RankBatch]:
        workers = max(each.options.workers for each in self._data)
        return DataLoader(
            _RankBatches([each.store for each in self._data], self._seed, rank, ranks),
            batch_size=None,
            sampler=list(self.keys(epoch)),
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_leave_process_group,
        )


def _leave_process_group(worker: int) -> None:
    """Ctrl-C reaches a whole process group, and a worker that died of it would end the run before it has saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


@final
@dataclass(frozen=True)
class _RankBatches(_Copied, Dataset[RankBatch]):
    stores: Sequence[SampleStore]
    seed: int
    rank: int
    ranks: int

    def __getitem__(self, key: _Key) -> RankBatch:
        stream, its_pass, everyones = key
        own, store, samples, targets = everyones[self.rank :: self.ranks], self.stores[stream], [], []
        indices = own or everyones[:1]  # With nothing to do, a process must still take part in the update.
        augments = not (store.labels_places and store.modality.augment_moves)
        with borrowed_generators():
            for index in indices:
                reseed(self.seed, its_pass, index)
                target, sample = store.task.mix_examples(*_attached(store, index), _others(store))
                samples.append(store.modality.augment(sample) if augments else sample)
                targets.append(store.task.encode(target, samples[-1]))
        return RankBatch(stream, indices, Batch.of(samples), targets, len(own) * self.ranks / len(everyones))


def _attached(store: SampleStore, index: int) -> tuple[Any, Sample]:
    return store.targets[index], store.task.attach(store.targets[index], store.whole(index))


def _others(store: SampleStore) -> Iterator[tuple[Any, Sample]]:
    while True:
        yield _attached(store, random.choice(random.choice(store.strata)))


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
