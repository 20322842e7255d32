"""What the runtime does in NumPy, against the libraries that do it in torch, and against plain loops."""

import itertools

import numpy as np
import pytest
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from haltwise_runtime.decoding.boxes import unsuppressed
from haltwise_runtime.neighbourhood import agreed, neighbours_of, ranks_of
from haltwise_runtime.preprocessing.sound.features import LogMel
from haltwise_runtime.preprocessing.sound.resampling import resampled


def noise(length):
    return np.random.default_rng(length).normal(0, 0.3, length).astype(np.float32)


@pytest.mark.parametrize("length", [1, 37, 5000])
@pytest.mark.parametrize("rates_hz", [(44_100, 16_000), (48_000, 16_000), (8000, 16_000), (11_025, 8000)])
def test_resampling_is_torchaudios(rates_hz, length):
    theirs = torchaudio.transforms.Resample(*rates_hz, "sinc_interp_kaiser", lowpass_filter_width=32)
    np.testing.assert_allclose(resampled(noise(length), *rates_hz), theirs(torch.from_numpy(noise(length))), atol=1e-4)


@pytest.mark.filterwarnings("ignore:At least one mel filterbank")
@pytest.mark.parametrize(("rate_hz", "size", "bands"), [(16_000, 512, 40), (8000, 256, 128)])
def test_log_mel_frames_are_torchaudios(rate_hz, size, bands):
    shape = {"win_length": rate_hz // 40, "hop_length": rate_hz // 100, "f_max": 0.475 * rate_hz, "n_mels": bands}
    power = torchaudio.transforms.MelSpectrogram(rate_hz, size, **shape, pad_mode="constant")(
        torch.from_numpy(noise(3000))
    )
    wanted = power.clamp(min=power.max() * 1e-7).log().T
    np.testing.assert_allclose(LogMel(rate_hz, bands)(noise(3000), rate_hz), wanted, atol=5e-3)


@given(st.integers(0, 300), st.sampled_from([0, 0.2, 0.5]), st.sampled_from([3, 100, 1000]))
def test_suppression_is_torchvisions(count, overlap, limit):
    generator = np.random.default_rng(count)
    corners, labels = generator.uniform(0, 50, (count, 2)), generator.integers(3, size=count)
    boxes = np.c_[corners, corners + generator.uniform(5, 20, (count, 2))]
    wanted = batched_nms(torch.from_numpy(boxes), -torch.arange(count).double(), torch.from_numpy(labels), overlap)
    assert unsuppressed(boxes, labels, overlap, limit) == wanted[:limit].tolist()


@given(st.integers(1, 3), st.integers(1, 30), st.integers(1, 3), st.integers(0, 99))
def test_neighbours_are_those_that_a_count_of_the_places_between_finds(axes, count, window, seed):
    generator = np.random.default_rng(seed)
    groups, corners = generator.integers(2, size=count), generator.integers(6, size=(count, axes)).astype("f4") ** 2
    corners[generator.random(count) < 0.1] = np.inf

    def is_near(one, other):
        if groups[one] != groups[other] or np.isinf(corners[[one, other]]).any():
            return False
        sides = zip(corners[groups == groups[one]].T, np.sort(corners[[one, other]], axis=0).T, strict=True)
        return all(len({each for each in places if low < each <= high}) <= window for places, (low, high) in sides)

    wanted = [[other for other in range(count) if other != one and is_near(one, other)] for one in range(count)]
    ranks, is_sure = ranks_of(groups, corners), generator.random(count) < 0.8
    found = neighbours_of(groups, ranks, window).tolist()
    assert [list(itertools.takewhile(lambda each: each >= 0, row)) for row in found] == wanted
    assert agreed(groups, ranks, is_sure, window).tolist() == [is_sure[[n, *row]].all() for n, row in enumerate(wanted)]
