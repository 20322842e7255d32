"""Objects that are pasted from other training images."""

from collections import Counter

import numpy as np
import pytest

import toys
from haltwise.data.loading import BatchSampler, StreamData

STILL = {f"modality.{name}": 0 for name in ("shift", "zoom", "colour", "flip")} | {"data.test_share": 0}
CHANNELS = {"common": 0, "rare": 1}


def scene(number):
    """A block of its class's colour, which fills its box."""
    label, (x, y) = "rare" if number % 20 == 0 else "common", np.random.default_rng(number).integers(8, 90, 2).tolist()
    (pixels := np.zeros((128, 128, 3), np.uint8))[y : y + 20, x : x + 14, CHANNELS[label]] = 255
    return pixels, {"boxes": [[x, y, x + 14, y + 20]], "labels": [label]}


def epoch(paste):
    stream = toys.prepare([scene(each) for each in range(60)], STILL | {"task.paste": paste}, "detect")
    sampler = BatchSampler([StreamData(stream.train, stream.loaded.config.data, stream.places_a_token)], seed=0)
    return [pair for each in sampler.loader(0) for pair in zip(each.batch.values, each.targets, strict=True)]


@pytest.fixture(scope="module")
def mixed():
    return epoch(6)


def test_each_pasted_object_has_a_box_that_fits_it_and_covers_no_other(mixed):
    for pixels, truth in mixed:
        wanted = np.zeros((128, 128, 3), bool)
        for (x0, y0, x1, y1), label in zip(truth.boxes.round().int().tolist(), truth.labels.tolist(), strict=True):
            assert (pixels[y0:y1, x0:x1, label] > 127).float().mean() > 0.85
            wanted[y0:y1, x0:x1, label] = True
        assert wanted[pixels.numpy() > 127].mean() > 0.95


def test_rare_classes_are_pasted_as_often_as_common_ones(mixed):
    before, after = (Counter(n for _, truth in each for n in truth.labels.tolist()) for each in (epoch(0), mixed))
    assert before.total() == len(mixed)
    assert (after - before).total() > 2 * len(mixed)
    assert (after - before)[1] / (after - before).total() == pytest.approx(0.5, abs=0.12)
