"""Sound as phones, browsers and cameras write it, joined files, and the excerpts that a table picks."""

import tracemalloc
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import Excerpt, HaltwiseError, Notice
from haltwise_audio.modality import Audio
from haltwise_runtime.errors import diverted_notices
from haltwise_runtime.preprocessing.sound.decoding import audio_blocks, open_audio
from recordings import CHROME, SAFARI, record, sweep

pytestmark = pytest.mark.filterwarnings("error::haltwise.errors.Notice")

FAST_START = {"movflags": "faststart"}
# With the frames of the encoder's delay that the container cannot mark, and whether it declares its length.
KINDS = {
    "m4a": ({"format": "ipod", "codec": "aac", "options": FAST_START}, 0, True),
    "alac": ({"format": "ipod", "codec": "alac", "options": FAST_START}, 0, True),
    "aac": ({"format": "adts", "codec": "aac"}, 1024, False),
    "webm": ({"format": "webm", "codec": "libopus", "rate_hz": 48_000}, 0, True),
    "mp3": ({"format": "mp3", "codec": "libmp3lame"}, 0, True),
    "bare mp3": ({"format": "mp3", "codec": "libmp3lame", "options": {"write_xing": "0"}}, 576, False),
    "mp3 in wav": ({"format": "wav", "codec": "libmp3lame"}, 1105, False),
    "mp4": ({"format": "mp4", "codec": "aac", "video_s": 14, "options": FAST_START}, 0, True),
    "mkv": ({"format": "matroska", "codec": "flac", "video_s": 14}, 0, True),
    "chrome": (CHROME, 0, False),
    "chrome pcm": ({"format": "matroska", "codec": "pcm_f32le", "options": {"live": "1"}}, 0, False),
    "safari": (SAFARI, 1024, False),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Each under a name that says nothing true."""
    top = tmp_path_factory.mktemp("recorded")
    return {
        kind: record(top / f"{kind}.wav", sweep(13, how.get("rate_hz", 16_000)), **how)
        for kind, (how, *_) in KINDS.items()
    }


def error_of(samples, expected):
    return np.sqrt(np.mean((samples - expected) ** 2))


@pytest.mark.parametrize("kind", KINDS)
def test_each_container_is_read_whole_and_in_part(recorded, kind):
    samples, rate_hz = open_audio(recorded[kind])
    expected, (_, delay, is_declared) = sweep(13, rate_hz), KINDS[kind]
    assert 0 <= len(samples) - delay - len(expected) <= (0 if is_declared else 1152)
    assert error_of(samples[delay:][: len(expected)], expected) < 0.03
    for offset_s in (1.25, 12):  # The second is reached by seeking, which Matroska does to the millisecond.
        part, _ = open_audio(recorded[kind], offset_s=offset_s, duration_s=0.5)
        shifts = range(-48, 49) if offset_s > 10 and kind.startswith(("webm", "chrome", "mkv")) else [0]
        assert min(error_of(part, samples[round(offset_s * rate_hz) + n :][: rate_hz // 2]) for n in shifts) < 0.01
    for offset_s in (14, 1e6, 1e30):
        with pytest.raises(HaltwiseError, match="past the end"):
            open_audio(recorded[kind], offset_s=offset_s)


@pytest.mark.parametrize("kind", [kind for kind, (*_, is_declared) in KINDS.items() if is_declared])
def test_a_container_that_holds_less_than_it_declares_is_refused(recorded, tmp_path, kind):
    content = recorded[kind].read_bytes()
    (tmp_path / "cut").write_bytes(content[: len(content) // 2])
    with diverted_notices(), pytest.raises(HaltwiseError, match="cut short"):
        open_audio(tmp_path / "cut")


@settings(max_examples=60)
@given(st.sampled_from(list(KINDS)), st.integers(0, 10_000))
def test_damage_gives_sound_or_an_error_of_ours(recorded, kind, seed):
    generator, content = np.random.default_rng(seed), np.fromfile(recorded[kind], np.uint8)[:12_000]
    content[generator.integers(0, generator.choice([100, 1000, len(content)]), 6)] = generator.integers(0, 256, 6)
    content.tofile(path := recorded[kind].with_name("damaged"))
    with diverted_notices(), suppress(HaltwiseError):
        samples, rate_hz = open_audio(path)
        assert rate_hz > 0 and np.isfinite(samples).all()


@pytest.mark.parametrize("tail", [b"", b"TAG" + b"x" * 125, b"APETAGEX" + bytes(2000), bytes(1000)], ids=len)
def test_an_mp3_gives_the_samples_of_mpg123_whatever_a_tagger_adds(recorded, tmp_path, tail):
    (path := tmp_path / "tagged.mp3").write_bytes(recorded["mp3"].read_bytes() + tail)
    np.testing.assert_allclose(open_audio(path)[0], soundfile.read(recorded["mp3"])[0], atol=1e-5)


def test_a_damaged_stretch_is_named(recorded, tmp_path):
    content = recorded["m4a"].read_bytes()
    (tmp_path / "a").write_bytes(content[:20_000] + b"\xaa" * 2000 + content[22_000:])
    with pytest.warns(Notice, match="damaged stretch"):
        assert 12 < len(open_audio(tmp_path / "a")[0]) / 16_000 < 13


@pytest.mark.parametrize(
    ("format", "codec", "second_hz"),
    [
        ("mp3", "libmp3lame", 16_000),
        ("mp3", "libmp3lame", 48_000),
        ("ogg", "libopus", 48_000),
        ("flac", "flac", 16_000),
        ("adts", "aac", 48_000),
    ],
)
def test_joined_files_are_heard_to_the_end(tmp_path, format, codec, second_hz):
    first = record(tmp_path / "a", np.zeros(32_000), format=format, codec=codec).read_bytes()
    second = record(tmp_path / "b", sweep(3, second_hz), format=format, codec=codec, rate_hz=second_hz).read_bytes()
    (path := tmp_path / "both").write_bytes(first + second)
    samples, rate_hz = open_audio(path)
    assert len(samples) / rate_hz == pytest.approx(5, abs=0.25)
    assert open_audio(path, offset_s=3, duration_s=1)[0].std() == pytest.approx(0.5**1.5, abs=0.03)


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("ipod", "aac")])
def test_joined_files_that_would_be_heard_in_part_are_refused(tmp_path, format, codec):
    path = record(tmp_path / "a", sweep(1, 16_000), format=format, codec=codec)
    assert len(open_audio(path)[0]) == 16_000
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(HaltwiseError, match="joined end to end"):
        open_audio(path)


def test_sound_past_the_declared_end_is_named(tmp_path):
    path = record(tmp_path / "a", sweep(1, 16_000), format="wav", codec="pcm_s16le")
    path.write_bytes(path.read_bytes() + path.read_bytes()[-9000:])
    with pytest.warns(Notice, match="goes on past the end"):
        assert len(open_audio(path)[0]) == 16_000


def test_a_further_track_is_named_and_can_be_picked(tmp_path):
    path = record(tmp_path / "a.mkv", np.full(800, 0.25), np.full(900, 0.5), format="matroska", codec="flac", video_s=1)
    with pytest.warns(Notice, match=r"2 sound tracks.*modality\.track"):
        assert open_audio(path)[0].tolist() == [0.25] * 800
    assert Audio(Audio.Options(track=1)).decode(path)[0].tolist() == [0.5] * 900
    with pytest.raises(HaltwiseError, match="it has 2 track"):
        open_audio(path, track=2)
    with pytest.raises(HaltwiseError, match="no sound track"):
        open_audio(record(tmp_path / "mute.mp4", format="mp4", codec="aac", video_s=1))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile own.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nown.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_file_that_names_another_is_not_followed(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    record("own.mp3", sweep(1, 16_000), format="mp3", codec="libmp3lame")
    (tmp_path / name).write_text(text)
    with av.open(name) as followed:  # As FFmpeg does when left alone.
        assert next(followed.decode(audio=0)).samples
    with pytest.raises(HaltwiseError, match="not sound in a known format"):
        open_audio(name)


@pytest.mark.parametrize("options", [{}, {"live": "1"}])
def test_a_track_past_the_limit_is_refused_before_it_is_decoded(tmp_path, options):
    with av.open(str(path := tmp_path / "long.mka"), "w", format="matroska", options=options) as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        for hour in range(26):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 80), np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 8000, hour * 3600 * 8000
            container.mux(stream.encode(frame))
    with pytest.raises(HaltwiseError, match="longer than the limit"):
        next(audio_blocks(path))


def test_a_long_track_is_never_held_whole(tmp_path):
    path = record(tmp_path / "long.mka", np.zeros(4_000_000), format="matroska", codec="flac")
    tracemalloc.start()
    count = sum(len(samples) for samples, _ in audio_blocks(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 2_000_000) == (4_000_000, True)


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    """70 s, in which each sample is its own time in hundreds of seconds."""
    soundfile.write(path := tmp_path_factory.mktemp("clock") / "a.wav", np.arange(7000) / 10_000, 100, "FLOAT")

    def heard(**fields):
        samples, _ = Audio(Audio.Options()).decode(Excerpt(path, fields))
        return round(100 * float(samples[0]), 2), len(samples) / 100

    return heard


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"start": "4", "end": "8"}, (4, 4)),
        ({"start": "4,5", "duration": "2"}, (4.5, 2)),
        ({"offset": "4", "start": "4.0", "end": "8", "duration": "4"}, (4, 4)),
        ({"start_time": "1:02.5", "end_time": "00:01:04,000"}, (62.5, 1.5)),
        ({"end": "3", "start": ""}, (0, 3)),
        ({"start_ms": "4000", "end_ms": "6500"}, (4, 2.5)),
        ({"onset": "4", "offset": "7"}, (4, 3)),
        ({"begin": "4", "stop": "5"}, (4, 1)),
        ({"start": "68"}, (68, 2)),
    ],
)
def test_a_rows_times_pick_its_excerpt(clock, fields, expected):
    assert clock(**fields) == expected


def test_a_clip_that_was_already_cut_to_its_times_is_read_whole(clock):
    with pytest.warns(Notice, match="cut before"):
        assert clock(start="30", end="100") == clock(start="500", end="570") == (0, 70)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"start": "4", "end": "8", "duration": "70"}, "'duration' and 'end' disagree"),
        ({"offset": "0", "start": "8"}, "'offset' and 'start' disagree"),
        ({"start": "8", "end": "4"}, "not after its start"),
        ({"start": "4000", "end": "8000"}, "^this row starts past the end.*start_ms"),
        ({"start": "Monday"}, "number of seconds"),
        ({"start": "nan", "end": "4"}, "zero or more"),
    ],
)
def test_times_that_cannot_be_followed_are_refused(clock, fields, message):
    with pytest.raises(HaltwiseError, match=message):
        clock(**fields)
