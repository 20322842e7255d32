from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import haltwise
import toys
from haltwise.data.loading import BatchSampler, StreamData


def epoch(prepared, number, **options):
    data = prepared.loaded.config.data.model_copy(update=options)
    batch_sampler = BatchSampler([StreamData(prepared.train, data, prepared.places_a_token)], seed=0)
    shares = list(batch_sampler.loader(number))
    assert len(shares) == len(batch_sampler)
    return [(each.batch.values.tolist(), each.targets) for each in shares]


@pytest.mark.slow
def test_order_and_augmentation_depend_on_seed_and_epoch_alone(tmp_path):
    table = toys.write_tones(tmp_path)
    cached, on_disk = toys.prepare(table), toys.prepare(table, {"data.cache_mb": 0})
    uncached = toys.prepare(table, {"data.cache_mb": 0, "data.disk_cache_mb": 0})
    first = epoch(cached, 0)
    assert sum(len(targets) for _, targets in first) == len(cached.train.examples)
    assert epoch(cached, 1) != first
    assert first == epoch(cached, 0) == epoch(uncached, 0) == epoch(on_disk, 0) == epoch(on_disk, 0, workers=2)


def test_no_tensor_goes_to_or_from_a_spawned_worker_through_a_file_descriptor(tmp_path):
    prepared = toys.prepare(toys.write_pictures(tmp_path))
    loader = BatchSampler([StreamData(prepared.train, prepared.loaded.config.data, 1)], seed=0).loader(0)
    there = ForkingPickler.loads(ForkingPickler.dumps(loader.dataset))
    back = ForkingPickler.loads(ForkingPickler.dumps(there[loader.sampler[0]]))
    assert torch.equal(back.batch.values, next(iter(loader)).batch.values)
    assert not any(each.is_shared() for each in (prepared.train[0].values, back.batch.values))


def test_the_cache_keeps_to_its_budget(tmp_path, monkeypatch):
    budgets = {"data.cache_mb": 1, "data.disk_cache_mb": 1}
    prepared = toys.prepare(toys.write_pictures(tmp_path), {"modality.size": 128, **budgets})
    store, reads = prepared.train, []
    monkeypatch.setattr(store.modality, "read", reads.append)
    kept = [sample for index in range(len(store.examples)) if (sample := store[index]) is not None]
    in_memory = [each.cached for _, each in store._checked if isinstance(each.cached, haltwise.Sample)]
    assert 0 < sum(each.values.nbytes for each in in_memory) < 2**20
    assert len(in_memory) < len(kept)
    assert sum(sample.values.nbytes for sample in kept) < 2 * 2**20
    assert len(kept) + len(reads) == len(store.examples) > len(kept)


@pytest.mark.parametrize("ranks", [2, 3, 20])
def test_the_processes_shares_make_up_each_batch_once(ranks):
    prepared = toys.prepare(toys.texts())
    batch_sampler = BatchSampler([StreamData(prepared.train, prepared.loaded.config.data, 1)], seed=0)
    loaders = [batch_sampler.loader(1, rank=rank, ranks=ranks) for rank in range(ranks)]
    for whole, *shares in zip(batch_sampler.loader(1), *loaders, strict=True):
        assert sorted(index for each in shares if each.weight for index in each.indices) == sorted(whole.indices)
        mean = sum(each.weight * sum(each.indices) / len(each.indices) for each in shares) / ranks
        assert mean == pytest.approx(sum(whole.indices) / len(whole.indices))


def test_long_inputs_get_smaller_batches():
    long = [(text * 20, label) for text, label in toys.texts()]
    batches = epoch(toys.prepare(long, {"modality.split_rate": 0}), 0, batch_tokens=500)
    assert max(len(values) * len(values[0]) for values, _ in batches) < 2 * 500


def test_windows_and_tiles_by_hand():
    windows, tiles = haltwise.windows(5, 2, "second", scale=0.5), haltwise.tiles(3, 4, 2, scale=(10, 1))
    assert (windows.ids.tolist(), windows.places.tolist()) == ([0, 0, 1, 1, 2], [[0, 1], [1, 2], [2, 2.5]])
    assert tiles.ids.tolist() == [[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3]]
    assert tiles.places.tolist() == [[0, 0, 2, 20], [2, 0, 4, 20], [0, 20, 2, 30], [2, 20, 4, 30]]


def test_grids_of_different_shapes_are_padded_and_strided():
    samples = [haltwise.Sample(torch.ones(*shape, 1), haltwise.tiles(*shape, 2)) for shape in ((4, 2), (2, 3))]
    batch = haltwise.Batch.of(samples)
    tokens = batch.tokens(torch.zeros(2, 2, 2, 8), stride=2)
    assert batch.values.sum() == 14
    assert tokens.segment.tolist() == [[0, -1, 1, -1], [0, 1, -1, -1]]
    assert tokens.positions[0].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    with pytest.raises(haltwise.HaltwiseError, match="stride"):
        batch.tokens(torch.zeros(2, 2, 2, 8))
