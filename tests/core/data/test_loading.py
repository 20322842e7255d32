import pytest
import torch

import haltwise
import toys
from haltwise.data.loading import Feed, training_loader


def epoch(prepared, number, **options):
    data = prepared.bundle.config.data.model_copy(update=options)
    loader = training_loader([Feed(prepared.train, data, prepared.places_a_token)], seed=0)
    loader.sampler.set_epoch(number)
    batches = list(loader)
    assert len(batches) == len(loader)
    return [(batch.values.tolist(), targets) for _, batch, targets in batches]


def test_order_and_augmentation_depend_on_seed_and_epoch_alone(tmp_path):
    table = toys.write_tones(tmp_path)
    cached, uncached = toys.prepare(table), toys.prepare(table, {"data.cache_mb": 0})
    first = epoch(cached, 0)
    assert sum(len(targets) for _, targets in first) == len(cached.train.examples)
    assert epoch(cached, 1) != first
    assert first == epoch(cached, 0) == epoch(uncached, 0) == epoch(cached, 0, workers=2)


def test_the_cache_keeps_to_its_budget(tmp_path, monkeypatch):
    prepared = toys.prepare(toys.write_pictures(tmp_path), {"modality.size": 128, "data.cache_mb": 1})
    store, reads = prepared.train, []
    monkeypatch.setattr(store.modality, "read", reads.append)
    kept = [sample for index in range(len(store.examples)) if (sample := store[index]) is not None]
    assert 0 < sum(sample.values.nbytes for sample in kept) < 2**20
    assert len(kept) + len(reads) == len(store.examples) > len(kept)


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
