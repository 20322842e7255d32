import functools
import json

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchaudio.transforms import MelSpectrogram

import haltwise
import toys
from haltwise import HaltwiseError, Notice
from haltwise_audio.modality import Audio
from haltwise_image.modality import Image
from haltwise_runtime.preprocessing.sound.windowing import overlapping
from haltwise_runtime.preprocessing.text import MAX_CHARACTERS
from haltwise_text.modality import Text


def fitted(cls, sources, **options):
    modality = cls(cls.Options(**options))
    modality.restore(json.loads(json.dumps(modality.fit(sources))))
    return modality


@functools.cache
def text(**options):
    return fitted(Text, [each for each, _ in toys.texts()], **options)


def audio(**options):
    return fitted(Audio, [(toys.tone(300), 8000)], **options)


def test_words_are_segments_and_know_their_characters():
    sample = text().read("The spy, 猫")
    assert ["The spy, 猫"[int(start) : int(end)].strip() for start, end in sample.segments.places] == [
        *("The", "spy", ",", "猫")
    ]
    assert sample.segments.ids.bincount().tolist()[:2] == [1, 1]


@pytest.mark.parametrize(("segment", "sizes"), [(1, [1] * 7), (3, [3, 3, 1]), ("input", [7]), ("word", [4, 3])])
def test_bytes_in_every_kind_of_segment(segment, sizes):
    assert text(vocabulary="bytes", segment=segment).read("the é").segments.ids.bincount().tolist() == sizes


@settings(max_examples=60)
@given(st.text(st.characters(), max_size=30))
def test_any_text_reads_and_splitting_subwords_keeps_its_bytes(tail):
    modality = text(split_rate=0.7, drop_rate=0)
    sample = modality.read(f"martini{tail}")
    augmented = modality.augment(sample)
    spelt = [
        "".join(map(modality.preprocessor.tokenizer.id_to_token, each.values.tolist())) for each in (sample, augmented)
    ]
    assert spelt[0] == spelt[1]
    assert sample.segments.ids.unique().tolist() == list(range(len(sample.segments.places)))


def test_spellings_that_look_alike_read_alike():
    assert text().read("Café  spy\r\n").values.tolist() == text().read("cafe\u0301\u00a0spy").values.tolist()


def test_long_text_is_cut_with_a_notice_and_empty_text_is_refused():
    with pytest.warns(Notice, match="longer than 5 tokens"):
        assert len(text(max_tokens=5).read("spy " * 10**6).values) == 5
    with pytest.raises(HaltwiseError, match="empty"):
        text().read(" \n")


def test_an_image_is_scaled_whole_and_its_tiles_lie_in_the_sources_pixels():
    grey = np.full((20, 20), 100, np.uint8)
    modality = fitted(Image, [grey], segment_px=10)
    sample = modality.read(np.full((40, 100, 3), 100, np.uint8))
    assert torch.equal(sample.values, torch.full((20, 20, 1), 100))
    assert sample.segments.places[-1].tolist() == [50, 20, 100, 40]


def test_image_augmentation_leaves_the_cached_sample_alone():
    picture = toys.picture("red", np.random.default_rng(0))
    modality = fitted(Image, [picture], flip=True, shift=0.2, zoom=0.5, colour=0.2, erase=1)
    sample = modality.read(picture)
    assert not torch.equal(modality.augment(sample).values, sample.values)
    assert np.array_equal(sample.values, picture)


def test_a_tone_lights_its_own_band_and_stretches_know_their_seconds():
    sample = audio().read((toys.tone(1000), 8000))
    # 1000 Hz is 1000 mel; 40 bands up to 3800 Hz (2097 mel) are centred 51.1 mel apart.
    assert sample.values[20].argmax().item() in (18, 19)
    torch.testing.assert_close(sample.segments.places, torch.tensor([[0, 0.16], [0.16, 0.32], [0.32, 0.41]]))


def test_frames_are_torchaudios_log_mel_standardised():
    samples = torch.rand(3000, generator=torch.Generator().manual_seed(0)) - 0.5
    logs = MelSpectrogram(8000, 256, 200, 80, f_max=3800, n_mels=40, pad_mode="constant")(samples).log().T
    expected = (logs - logs.mean()) / logs.std(correction=0)
    torch.testing.assert_close(audio().read((samples, 8000)).values, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rate_hz", "subtype", "channels"), [(44_100, "PCM_24", 2), (16_000, "FLOAT", 1)])
def test_rate_depth_channels_and_loudness_change_little(tmp_path, rate_hz, subtype, channels):
    samples = np.tile(0.3 * toys.tone(700, rate_hz=rate_hz)[:, None], channels)
    soundfile.write(tmp_path / "a.wav", samples, rate_hz, subtype)
    with pytest.warns(Notice):
        frames = audio().read(tmp_path / "a.wav").values
    torch.testing.assert_close(frames, audio().read((toys.tone(700), 8000)).values, atol=0.05, rtol=0)


@pytest.mark.parametrize("length", [0, 1, 128, 8000])
def test_silence_and_tiny_clips_read_and_augment(length):
    modality = audio()
    assert modality.augment(modality.read((np.zeros(length), 8000))).values.abs().max() < 1e-2


def test_long_audio_is_cut_with_a_notice():
    with pytest.warns(Notice, match="longer than 0.1 s"):
        assert len(audio(max_seconds=0.1).read((toys.tone(300), 8000)).values) == 11


def test_a_manifests_offset_and_duration_are_honoured(trained, tmp_path):
    soundfile.write(tmp_path / "both.wav", np.concatenate([toys.tone(300), toys.tone(1500)]), 8000)
    rows = [
        ("audio_filepath", "offset", "duration", "label"),
        ("both.wav", 0, 0.4, "low"),
        ("both.wav", 0.4, "", "high"),
    ]
    report = haltwise.evaluate(trained("audio").model, toys.write_csv(tmp_path / "parts.csv", rows))
    assert (report["examples"], report["metrics"]["accuracy"]) == (2, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoder", [{"name": "image_patches", "patch_px": 5}, {"name": "image_conv", "strides": [3, 2]}]
)
def test_image_encoders_learn_at_a_size_that_their_stride_does_not_divide(tmp_path, encoder):
    overrides = {"encoder": encoder, "modality.size": 13, "modality.segment_px": 4}
    data = toys.write_pictures(tmp_path / "data")
    model = toys.train(data, tmp_path / "model", overrides)
    assert haltwise.evaluate(model, data)["metrics"]["accuracy"] == 1
    assert len(model.predict([data / "red/0.png"])[0].steps) == 9  # Tiles smaller than a token: one for each token.


@given(st.lists(st.integers(0, 900), min_size=1, max_size=8))
def test_windows_cover_a_stream_and_overlap_however_its_blocks_fall(sizes):
    samples = np.arange(sum(sizes), dtype=np.float32)
    blocks = ((block, 100) for block in np.split(samples, np.cumsum(sizes)[:-1]))
    windows = list(overlapping(blocks, 3))
    for number, (start_s, window, _) in enumerate(windows):
        assert start_s == 2 * number
        is_last = number == len(windows) - 1
        assert window.tolist() == samples[200 * number :][: 375 if is_last else 300].tolist()
    assert 200 * (len(windows) - 1) + len(windows[-1][1]) == len(samples)
    assert len(windows) == 1 or len(windows[-1][1]) > 150


def test_text_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(4 * MAX_CHARACTERS + 1)
    for source in ("a" * (MAX_CHARACTERS + 1), tmp_path / "huge.txt"):
        with pytest.raises(haltwise.HaltwiseError, match="over the limit of 10,000,000 characters"):
            text().read(source)


@pytest.mark.parametrize("centre", ["clip", "bands"])
def test_digital_silence_around_a_clip_hardly_changes_its_frames(centre):
    hiss = np.random.default_rng(0).normal(scale=0.01, size=16_000)
    samples, modality = hiss + np.pad(toys.tone(1000, seconds=1), 4000), audio(centre=centre)
    plain, padded = (modality.read((each, 8000)).values for each in (samples, np.pad(samples, 16_000)))
    assert (padded[202:398] - plain[2:198]).abs().mean() < 0.1
    assert padded[:190].mean().item() == pytest.approx(plain[2:40].mean().item(), abs=0.3)


def test_the_gaps_between_bare_beeps_stay_gaps():
    beep = 0.5 * np.sin(np.arange(4000))
    frames = audio().read((np.r_[beep, np.zeros(4000), beep], 8000)).values
    assert frames[75].max() == frames.min()
