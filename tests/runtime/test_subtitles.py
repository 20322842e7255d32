"""Subtitles as FFmpeg reads them, and the spelling in which Whisper is scored."""

import io
from itertools import accumulate

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise_runtime.decoding.speech.spoken import as_scored
from haltwise_runtime.decoding.speech.subtitles import as_file, segments_of
from haltwise_runtime.decoding.speech.transcript import Emitted

WORDS = st.lists(
    st.tuples(st.sampled_from(["a", "Mr.", "end.", "well,", "Notwithstanding", "猫"]), st.floats(0.01, 1.5)),
    min_size=1,
    max_size=60,
)


def timed(words):
    ends = accumulate(2 * seconds for _, seconds in words)
    return [
        Emitted(f" {text}", 3590 + end - seconds, 3590 + end) for (text, seconds), end in zip(words, ends, strict=True)
    ]


@given(WORDS, st.sampled_from(["srt", "vtt"]))
def test_a_player_reads_every_word_in_cues_that_fit(words, format):
    segments = segments_of(timed(words))
    content = as_file(format, {"segments": segments}) + "\n"
    with av.open(io.BytesIO(content.encode()), format={"vtt": "webvtt"}.get(format, format)) as file:
        cues = [(bytes(each).decode(), each.pts, each.pts + each.duration) for each in file.demux() if each.size]
    assert " ".join(text for text, _, _ in cues).split() == [text for text, _ in words]
    assert [times for _, *times in cues] == [[round(1000 * each[key]) for key in ("start", "end")] for each in segments]
    assert all(end - start <= 7001 and len(text) <= 84 and text.count("\n") < 2 for text, start, end in cues)
    assert content.startswith(as_file(format, {"segments": segments[:-1]}))


def test_sentences_are_cues_and_markup_stays_text():
    words = timed([(each, 0.1) for each in ["Mr.", "J.", "Lee", "left.", "<b>", "-->", "&"]])
    answer = {"words": [{"word": text.strip(), "start": start, "end": end} for text, start, end in words]}
    assert as_file("vtt", answer).split("\n") == [
        *("WEBVTT", "", "00:59:50.100 --> 00:59:50.900", "Mr. J. Lee left.", ""),
        *("00:59:50.900 --> 00:59:51.400", "&lt;b&gt; --&gt; &amp;", ""),
    ]
    assert as_file("srt", answer).count("-->") == 2


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Mr. Lee won't pay $1,250.", "mister lee will not pay one thousand two hundred fifty dollars"),
        ("It\u2019s 9:00 a.m. (laughs) on the 22nd, um, 1803", "it is nine am on the twenty second eighteen oh three"),
        ("They'll add 3.5% by the 40th [MUSIC]", "they will add three point five percent by the fortieth"),
        ("007 & Ada's R-2", "zero zero seven and ada's r two"),
    ],
)
def test_english_is_scored_as_it_is_said(written, said):
    assert as_scored(written, is_english=True) == as_scored(said.upper(), is_english=True) == said


@given(st.text("0123456789,.$%'st (\u0663", max_size=30))
def test_scoring_takes_any_text(text):
    assert not set(as_scored(text, is_english=True)) & set("0123456789")
    assert as_scored("Er kam um 8.", is_english=False) == "er kam um 8"
