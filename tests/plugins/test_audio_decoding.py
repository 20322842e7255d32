import wave
from contextlib import nullcontext

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from haltwise import HaltwiseError, Notice
from haltwise_runtime.preprocessing.sound.decoding import open_audio
from haltwise_runtime.preprocessing.sound.stretch import MAX_SECONDS

pytestmark = pytest.mark.filterwarnings("error::haltwise.errors.Notice")

RATE_HZ = 16_000
TIME_S = np.arange(3 * RATE_HZ) / RATE_HZ
SWEEP = 0.5 * np.sin(2 * np.pi * (200 + 100 * TIME_S) * TIME_S)  # No two stretches are alike, so a shift shows.
FORMATS = [
    ("WAV", "PCM_U8", 0.01),
    ("WAV", "PCM_16", 1e-4),
    ("WAVEX", "PCM_24", 1e-6),
    ("RF64", "FLOAT", 1e-6),
    ("AIFF", "PCM_16", 1e-4),
    ("FLAC", "PCM_16", 1e-4),
    ("OGG", "VORBIS", 0.02),
    ("OGG", "OPUS", 0.02),
    ("MP3", "MPEG_LAYER_III", 0.02),
]


def write_wav(path, pcm, rate_hz=RATE_HZ):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate_hz, 0, "NONE", ""))
        file.writeframes(np.asarray(pcm, "<i2").tobytes())
    return path


def assert_sounds_like(samples, expected, tolerance):
    assert (samples.dtype, samples.shape) == (np.float32, expected.shape)
    assert np.sqrt(np.mean((samples - expected) ** 2)) <= tolerance


@pytest.mark.parametrize(("container", "codec", "tolerance"), FORMATS)
def test_each_format_is_read_whole_and_in_part_and_refused_when_cut(tmp_path, container, codec, tolerance):
    soundfile.write(path := tmp_path / "clip.bin", SWEEP, RATE_HZ, format=container, subtype=codec)
    samples, rate_hz = open_audio(str(path))
    assert rate_hz == RATE_HZ
    assert_sounds_like(samples, SWEEP, tolerance)
    assert_sounds_like(open_audio(path, offset_s=1.25, duration_s=0.05)[0], SWEEP[20_000:20_800], tolerance)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    with pytest.raises(HaltwiseError, match=r"clip\.bin: .*cut short"):
        open_audio(path)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(pcm=arrays(np.int16, st.integers(0, 50)), rate_hz=st.sampled_from([8000, 44_100]))
def test_pcm_round_trips_from_a_file_an_array_and_its_own_result(tmp_path_factory, pcm, rate_hz):
    path = write_wav(tmp_path_factory.getbasetemp() / "round_trip.wav", pcm, rate_hz)
    for source in (path, (pcm, rate_hz), (pcm.astype(np.int32) << 16, rate_hz), open_audio(path)):
        samples, found_hz = open_audio(source)
        assert (samples.dtype, samples.tolist(), found_hz) == (np.float32, (pcm / 32_768).tolist(), rate_hz)


def test_its_own_result_is_not_copied():
    samples, _ = first = open_audio((SWEEP, RATE_HZ))
    assert np.shares_memory(open_audio(first)[0], samples)


def test_unsigned_pcm_and_tensors_are_scaled():
    import torch

    assert open_audio((np.array([0, 128, 192], np.uint8), 8000.0))[0].tolist() == [-1, 0, 0.5]
    tensor = torch.tensor([[0.5, -0.25]], dtype=torch.bfloat16, requires_grad=True)
    assert open_audio((tensor, np.int64(8000)))[0].tolist() == [0.5, -0.25]


def test_channels_are_averaged_with_a_notice(tmp_path):
    stereo = np.stack([SWEEP, np.zeros_like(SWEEP)], axis=1)
    soundfile.write(path := tmp_path / "stereo.flac", stereo, RATE_HZ)
    for source in (path, (stereo, RATE_HZ), (stereo.T, RATE_HZ)):
        with pytest.warns(Notice, match="averaged"):
            assert_sounds_like(open_audio(source)[0], SWEEP / 2, 1e-4)


def test_a_channel_can_be_picked_and_mono_files_are_still_read():
    stereo = np.stack([SWEEP, -SWEEP / 2], axis=1)
    assert_sounds_like(open_audio((stereo, RATE_HZ), channel=1)[0], -SWEEP / 2, 1e-6)
    assert_sounds_like(open_audio((SWEEP, RATE_HZ), channel=1)[0], SWEEP, 1e-6)
    with pytest.raises(HaltwiseError, match="channels are 0 to 1"):
        open_audio((stereo, RATE_HZ), channel=2)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (1, 1, -1, -1), (0, 1, -1)])
def test_channels_in_opposite_phase_do_not_cancel(gains):
    with pytest.warns(Notice) as told:
        samples, _ = open_audio((SWEEP[:, None] * gains, RATE_HZ))
    assert_sounds_like(samples, SWEEP * np.abs(gains).mean(), 1e-6)
    assert "opposite phase" in str(told[-1].message)


@given(st.integers(0, 1000), st.integers(2, 16))
def test_unrelated_channels_are_averaged_as_they_are(seed, count):
    noise = np.random.default_rng(seed).uniform(-1, 1, (2000, count)).astype(np.float32)
    with pytest.warns(Notice, match="averaged"):
        assert np.array_equal(open_audio((noise, RATE_HZ))[0], noise.mean(axis=1))


def test_loud_samples_are_clipped_with_a_notice():
    with pytest.warns(Notice, match="clipped"):
        assert open_audio((np.array([1.5, -2.0, 0.5]), 8000))[0].tolist() == [1, -1, 0.5]


@pytest.mark.parametrize("placeholder", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_streamed_wav_is_read_to_its_end(tmp_path, placeholder):
    content = bytearray((path := write_wav(tmp_path / "piped.wav", [16_384] * 100)).read_bytes())
    content[4:8] = content[40:44] = placeholder.to_bytes(4, "little")
    path.write_bytes(content)
    assert open_audio(path)[0].tolist() == [0.5] * 100


def test_a_streamed_flac_is_read_to_its_end(tmp_path):
    soundfile.write(path := tmp_path / "piped.flac", SWEEP, RATE_HZ)
    content = path.read_bytes()
    path.write_bytes(content[:22] + bytes(4) + content[26:])  # A sample count of zero means unknown.
    assert_sounds_like(open_audio(path)[0], SWEEP, 1e-4)
    assert_sounds_like(open_audio(path, offset_s=1, duration_s=0.5)[0], SWEEP[16_000:24_000], 1e-4)
    with pytest.raises(HaltwiseError, match="past the end, at 3 s"):
        open_audio(path, offset_s=4)


@pytest.mark.parametrize(("rate_hz", "channels"), [(8000, 1), (16_000, 2), (44_100, 1), (48_000, 2)])
def test_an_mp3_without_a_length_is_read_to_its_end(tmp_path, rate_hz, channels):
    # Noise and then silence: the first bit rate says little about the rest.
    burst = np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, (4000, channels)), [(0, 60_000), (0, 0)])
    soundfile.write(path := tmp_path / "piped.mp3", burst, rate_hz)
    content = path.read_bytes()
    path.write_bytes(b"ID3\3\0\0\0\0\1\0" + bytes(128) + content[content.index(content[:2], 100) :])
    with pytest.warns(Notice, match="averaged") if channels > 1 else nullcontext():
        assert 64_000 <= len(open_audio(path)[0]) <= 64_000 + 3 * 1152  # The encoder's padding is unmarked.


def test_an_mp3_with_padding_outside_its_tag_is_read(tmp_path):
    soundfile.write(path := tmp_path / "padded.mp3", SWEEP, RATE_HZ)
    path.write_bytes(b"ID3\3\0\0\0\0\1\0" + bytes(128 + 500) + path.read_bytes())
    assert_sounds_like(open_audio(path)[0], SWEEP, 0.02)


def test_an_ogg_file_without_its_last_page_is_noted(tmp_path):
    soundfile.write(tmp_path / "a.opus", SWEEP, RATE_HZ, format="OGG", subtype="OPUS")
    content = (path := tmp_path / "a.opus").read_bytes()
    path.write_bytes(content[: content.rindex(b"OggS")])
    with pytest.warns(Notice, match="end-of-stream"):
        open_audio(path)


def test_offsets_and_durations_are_checked(tmp_path):
    pcm = np.arange(1000, dtype=np.int16)
    for source in (write_wav(tmp_path / "clip.wav", pcm, 1000), (pcm, 1000)):
        assert (open_audio(source, offset_s=0.998, duration_s=0.01)[0] * 32_768).tolist() == [998, 999]
        with pytest.warns(Notice, match="past the end"):
            assert len(open_audio(source, duration_s=5)[0]) == 1000
        with pytest.raises(HaltwiseError, match="offset 2 s is past the end, at 1 s"):
            open_audio(source, offset_s=2)
        with pytest.raises(HaltwiseError, match="zero or more"):
            open_audio(source, duration_s=-1)


def test_the_limit_applies_to_the_stretch_that_is_read(tmp_path):
    path = write_wav(tmp_path / "long.wav", np.zeros(MAX_SECONDS + 1), rate_hz=1)
    with pytest.raises(HaltwiseError, match=r"long\.wav: is longer than the limit"):
        open_audio(path)
    assert len(open_audio(path, offset_s=MAX_SECONDS - 9, duration_s=5)[0]) == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SWEEP, "sample rate"),
        ((RATE_HZ, SWEEP), "rate second"),
        ((SWEEP, 0), "whole number of hertz"),
        ((SWEEP, 44.1), "whole number of hertz"),
        ((np.array([0, np.nan]), 8000), "NaN or infinite"),
        ((np.array([0, -np.inf]), 8000), "NaN or infinite"),
        ((SWEEP * 32_768, 8000), "Divide"),
        ((np.zeros(9, np.int64), 8000), "int64"),
        ((np.zeros((2, 2, 9)), 8000), "not one clip"),
    ],
)
def test_unusable_arrays_are_refused(source, message):
    with pytest.raises(HaltwiseError, match=message):
        open_audio(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no such"), (b"", "corrupt"), (b"<html>" * 99, "corrupt"), (b"\0\0\0\x20ftypM4A " + bytes(99), "M4A")],
)
def test_unusable_files_are_named(tmp_path, content, message):
    path = tmp_path / "bad.wav"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(HaltwiseError, match=rf"bad\.wav: .*{message}"):
        open_audio(path)
