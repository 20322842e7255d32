"""Normalisation, units, error rates, timed words and joins, without a trained model."""

import itertools
import math
import random

import jiwer
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haltwise
from haltwise_asr.head import CtcHead, Emissions, frames_needed
from haltwise_asr.task import Transcription
from haltwise_runtime.decoding.speech.normalisation import MAX_CHARACTERS, normalise
from haltwise_runtime.decoding.speech.transcript import Emitted, as_answer, collapse, join
from haltwise_runtime.decoding.speech.vocabulary import Vocabulary, learn_units

PLAIN = {"lowercase": True, "keep_punctuation": False}
SENTENCES = st.lists(st.sampled_from(["a", "ab", "ba", "नमस्ते", "猫"]), max_size=6).map(" ".join)


@pytest.mark.parametrize(
    ("given_text", "expected"),
    [
        ('  "Don\u2019t," she   said\u2014twice. ', "don't she said twice"),
        ("Cafe\u0301 STRASSE ß", "café strasse ß"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("你好\uff0c世界。", "你好 世界"),
        ("\ufeff\x1b[32mgo\xading\x1b[0m\x00", "going"),
        ("'Привет' 007", "привет 007"),
    ],
)
def test_normalisation_keeps_every_script(given_text, expected):
    assert normalise(given_text, **PLAIN) == expected


def fitted(*texts, **options):
    task = Transcription(Transcription.Options(**options))
    task.restore(task.fit([haltwise.Example(None, text, "") for text in texts]))
    return task


@pytest.mark.parametrize(
    ("typed", "options", "expected"),
    [
        ("\u0e19\u0e49\u0e33 \u0e99\u0ec9\u0eb3 \u0edc", {}, None),  # Thai and Lao.
        ("\u314b\u314b \xbd m\xb2", {}, None),
        ("你好\uff0c世界\u2026", {"keep_punctuation": True}, None),
        ("\u0130stanbul Irmak k\u0131z", {}, "istanbul \u0131rmak k\u0131z"),
        ("\u0130zmir k\u0131z", {"capitals": True}, "\u0130ZM\u0130R KIZ"),
        ("I think it is in \u0130zmir, I insist", {}, "i think it is in izmir i insist"),
        ("\ufb01ne", {}, "fine"),
    ],
)
def test_the_users_spelling_is_what_is_learned(typed, options, expected):
    task = fitted(typed, **options)
    target = task.check(typed, None)
    assert "".join(task._vocabulary.units[each] for each in task.encode(target, None)).strip() == (expected or typed)
    assert task.metrics([{"text": target}], [target]) == {"wer": 0, "cer": 0}


def test_a_model_that_saved_no_spelling_is_scored_in_the_one_that_it_learned():
    task = Transcription(Transcription.Options())
    task.restore(learn_units(["\u0e19\u0e4d\u0e32 i\u0307"], 0))
    assert task.check("\u0e19\u0e33 \u0130", None) == "\u0e19\u0e4d\u0e32 i\u0307"


def test_an_answer_equal_to_its_reference_has_no_errors():
    task, answer = fitted("THE DOGS' BOWL", capitals=True), {"text": "THE DOGS' BOWL"}
    target = task.check(answer["text"], None)
    assert task.metrics([answer], [target]) == {"wer": 0, "cer": 0}
    assert (task.resampler([answer], [target])([0]), task.is_correct(answer, target)) == (0, True)


def test_case_and_punctuation_can_be_kept_and_an_endless_transcript_is_refused():
    assert normalise("Hi,  You!", lowercase=False, keep_punctuation=True) == "Hi, You!"
    with pytest.raises(haltwise.HaltwiseError, match="limit"):
        normalise("a" * (MAX_CHARACTERS + 1), **PLAIN)


@given(st.text(max_size=30), st.sampled_from([0, 40]))
def test_units_spell_any_transcript_back(text, size):
    text = normalise(text, **PLAIN)
    vocabulary = Vocabulary(learn_units([text] * 12 + ["a"], size))
    assert "".join(vocabulary.units[index] for index in vocabulary.encode(text)).strip() == text
    assert size or all(len(unit) <= 1 for unit in vocabulary.units)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=5))
def test_error_rates_are_jiwers(pairs):
    said, heard = map(list, zip(*pairs, strict=True))
    task, answers = Transcription(Transcription.Options()), [{"text": text} for text in heard]
    assert task.metrics(answers, said) == pytest.approx({"wer": jiwer.wer(said, heard), "cer": jiwer.cer(said, heard)})
    drawn = [0, 0, len(pairs) - 1]
    expected = jiwer.wer([said[index] for index in drawn], [heard[index] for index in drawn])
    assert task.resampler(answers, said)(drawn) == pytest.approx(expected)


def test_the_loss_sums_every_alignment_and_needs_a_frame_between_repeats():
    logs = torch.randn(1, 4, 3, generator=torch.Generator().manual_seed(0)).log_softmax(dim=2)
    head, units = CtcHead(4, 3, dropout=0).eval(), ["", "a", "b"]
    for text in ("ab", "aa", "aab", "aaa", ""):
        ids = [units.index(letter) for letter in text]
        paths = [
            p for p in itertools.product(range(3), repeat=4) if "".join(e.text for e in collapse(p, units)) == text
        ]
        chance = sum(logs[0, range(4), path].sum().exp().item() for path in paths)
        assert bool(paths) == (frames_needed(ids) <= 4)
        expected = -math.log(chance) / max(len(ids), 1) if paths else math.inf
        assert head.loss(Emissions(logs, torch.tensor([4]), 1), [ids]).item() == pytest.approx(expected, rel=1e-4)


def test_a_grid_is_read_a_column_a_frame():
    samples = [haltwise.Sample(torch.randn(*shape, 4), haltwise.tiles(*shape, 1)) for shape in ((2, 3), (1, 5))]
    batch, head = haltwise.Batch.of(samples), CtcHead(4, 3, dropout=0)
    readout = haltwise.Core(haltwise.CoreOptions(dim=4, heads=1))(batch.tokens(batch.values))
    emissions, columns = head(readout), readout.values[0].view(2, 5, 4)[:, :3].mean(dim=0)
    assert emissions.lengths.tolist() == [3, 5]
    torch.testing.assert_close(emissions.log_probabilities[0, :3], head.project(columns).log_softmax(dim=1))


def test_words_span_the_frames_of_their_letters():
    answer = as_answer(collapse([0, 1, 2, 2, 0, 2, 1, 1, 0, 3, 0, 1], ["", " ", "a", "b"]))
    assert answer["text"] == "aa b"
    assert answer["words"] == [{"word": "aa", "start": 2, "end": 6}, {"word": "b", "start": 9, "end": 10}]


@given(st.integers(0, 10_000), st.sampled_from([[" e"], [" a", " b", " c"], ["猫", "犬"]]))
def test_a_join_neither_doubles_nor_loses_units_that_each_window_times_a_little_differently(seed, texts):
    generator = random.Random(seed)
    moments = list(itertools.accumulate(generator.choice([0.2, 0.3, 0.45, 2.5]) for _ in range(60)))
    truth = [(generator.choice(texts), moment) for moment in moments]
    spans = [(start, start + 6.0) for start in range(0, int(moments[-1]) + 1, 4)]
    windows = []
    for start, end in spans:
        heard = [(text, moment + generator.uniform(-0.04, 0.04)) for text, moment in truth if start <= moment <= end]
        # At an edge that cuts the recording, a window mishears.
        is_edge = [(start and at < start + 0.3) or (end < spans[-1][1] and at > end - 0.3) for _, at in heard]
        windows.append([Emitted(" ?" if bad else text, at, at) for (text, at), bad in zip(heard, is_edge, strict=True)])
    assert [each.text for each in join(windows, spans)] == [text for text, _ in truth]


def test_windows_that_disagree_are_joined_in_a_pause_so_that_one_of_them_is_heard():
    left, right = [Emitted(" b", 4.99, 4.99)], [Emitted(" d", 5.01, 5.01)]
    assert len(join([left, right], [(0, 6), (4, 10)])) == 1
