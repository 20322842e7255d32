"""Search, alignment and the mending of gaps, against brute force and made-up decoders."""

from itertools import combinations_with_replacement, pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise_runtime.decoding.speech.alignment import Alignment, best_path
from haltwise_runtime.idling import token_counts
from haltwise_runtime.policy import Outcome, Request
from haltwise_runtime.preprocessing.sound.whisper import WhisperFrames, as_window, halves
from haltwise_runtime.preprocessing.sound.windowing import between_pauses
from haltwise_runtime.samples import Sample, Segments
from haltwise_runtime.writing.mending import without_gaps
from haltwise_runtime.writing.search import Search, before_loop
from haltwise_runtime.writing.stack import Memory
from haltwise_runtime.writing.stores import Stores

END, TOKENS = 0, 5


def next_logs(seed, ids):
    scores = 2 * np.random.default_rng([seed, *ids]).normal(size=TOKENS)
    return scores - np.log(np.exp(scores).sum())


class MadeUpStack:
    """It knows its input and what it has written only from the stores, so a row out of place shows."""

    shape = SimpleNamespace(dim=1, layers=1, heads=1)

    def zeros(self, *shape, like):
        return np.zeros(shape, np.float32)

    def run(self, ids, positions, past_bias, key_bias, stores):
        inputs, beams, _ = ids.shape
        pasts = np.hstack([stores[0][:, 0, : positions[0], 0], ids.reshape(inputs * beams, -1)]).astype(int)
        seeds = stores[2][:, 0, 0, 0].astype(int).repeat(beams)
        logs = np.array(list(map(next_logs, seeds, pasts)), np.float32).reshape(inputs, beams, -1)
        return logs, np.zeros((inputs, beams, 1, 1)), [ids.reshape(inputs * beams, 1, -1, 1)] * 2


def searched(seeds, beams, limit):
    stores = Stores(MadeUpStack(), [Memory(np.full((1 + each % 3, 2), each), np.ones(1 + each % 3)) for each in seeds])
    search = Search(end=END, banned=np.array([4]), banned_first=[], limit=limit, beams=beams)
    return search.run(stores, np.ones((len(seeds), 1), np.int64), [False] * len(seeds)).values()


def plain_search(seed, beams, limit):
    live, ended = [((), 0.0)], []
    while len(ended) < beams:
        options = [((*ids, n), total + next_logs(seed, (1, *ids))[n]) for (ids, total), n in product(live, range(4))]
        live = []
        for ids, total in sorted(options, key=lambda each: -each[1])[: 2 * beams]:
            if len(live) < beams and (beams > 1 or not ended):
                is_over = ids[-1] == END or len(ids) + 1 == limit
                (ended if is_over else live).append((ids, total))
    ids, _ = max(ended, key=lambda each: (each[0][-1] == END, each[1] / (len(each[0]) + (each[0][-1] != END))))
    return ids[: len(ids) - (ids[-1] == END)]


@given(st.lists(st.integers(0, 999), min_size=1, max_size=6), st.sampled_from([1, 2]), st.sampled_from([4, 40]))
def test_a_batch_that_sheds_rows_finds_what_a_plain_search_finds(seeds, beams, limit):
    assert [each.ids for each in searched(seeds, beams, limit)] == [plain_search(each, beams, limit) for each in seeds]


@pytest.mark.parametrize(
    ("ids", "kept"),
    [
        ((9, *[1] * 24), 2),
        ((9, *[1] * 23), 0),
        ((9, 8, *[1, 2, 3] * 8), 5),
        ((*range(10),) * 4, 10),
        ((*range(10),) * 3, 0),
    ],
)
def test_a_loop_keeps_its_first_turn(ids, kept):
    assert before_loop(ids) == kept


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 999))
def test_the_best_path_is_the_best_of_all(rows, columns, seed):
    scores = np.random.default_rng(seed).normal(size=(rows, columns))

    def worth(starts):
        last = scores[-1, starts[-1] :].sum()
        spans = zip(scores, pairwise(starts), strict=False)
        return last + sum(max(row[a : b + 1].sum(), row[a:b].sum() if b > a else -np.inf) for row, (a, b) in spans)

    best = max(worth((0, *each)) for each in combinations_with_replacement(range(columns), rows - 1))
    assert worth(best_path(scores).tolist()) == pytest.approx(best)


def test_words_leave_out_pauses_and_sound_that_no_token_hears_is_measured():
    values, attention = np.ones((704, 1)), np.zeros((3, 1, 303))
    values[4:100], values[200:300] = -1, -1  # A click and a pause, a second of sound, a pause, and four more.
    attention[0, 0, 50:100], attention[1, 0, 101:126], attention[2, 0, 126:] = 1, 1, 0.5
    segments = Segments(np.zeros(704), np.array([[10, 17], [17, 17.04]]), "second", idle=np.array([0, 1]))
    alignment = Alignment(attention, np.array([1] * 100 + [50] + [1] * 200 + [575] * 2), Sample(values, segments))
    assert alignment.timed([(" a", 1), (" b", 1)]) == [(" a", 11, 12), (" b", 13, pytest.approx(13.5, abs=0.021))]
    assert alignment.unheard_s == pytest.approx(4)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0, 1)), min_size=1, max_size=9),
    st.floats(0, 1),
    st.integers(1, 20),
)
def test_stand_ins_cover_each_segment_exactly(segments, threshold, most):
    sizes, idle = map(np.array, zip(*segments, strict=True))
    ids = np.arange(len(sizes)).repeat(sizes)
    counts, is_idle = (
        token_counts(Segments(ids, None, "", idle=idle), ids, threshold, most),
        (idle >= threshold) & (threshold < 1),
    )
    assert np.bincount(ids, counts).tolist() == sizes.tolist()
    assert np.bincount(ids, counts > 0).tolist() == np.where(is_idle, np.ceil(sizes / most), sizes).tolist()


@given(st.sampled_from([7, 100, 8000]), st.floats(0, 100), st.integers(1, 9), st.sampled_from([1, 30]))
def test_windows_hold_each_sample_once(rate_hz, seconds, blocks, window_s):
    samples = np.random.default_rng(0).normal(size=round(seconds * rate_hz)).astype(np.float32)
    found = list(between_pauses(((each, rate_hz) for each in np.array_split(samples, blocks)), window_s))
    assert np.array_equal(np.concatenate([each for _, each, _ in found]), samples)
    assert [round(start * rate_hz) for start, _, _ in found] == [0, *np.cumsum([len(e) for _, e, _ in found[:-1]])]
    assert max(len(each) for _, each, _ in found) <= window_s * rate_hz


def with_pause(seconds, at_s):
    times = np.arange(seconds * 16_000) / 16_000
    return (np.random.default_rng(0).normal(size=len(times)) * np.where(abs(times - at_s) < 0.2, 1e-3, 0.2)).astype(
        "f4"
    )


def test_windows_and_their_halves_meet_in_a_pause():
    _, (start_s, _, _) = between_pauses(iter([(with_pause(40, 23), 16_000)]), 30)
    first, second = halves(as_window(WhisperFrames(80)(with_pause(10, 6)), 10, 16), 16)
    assert (start_s, second.segments._span[0]) == pytest.approx((23, 6), abs=0.15)
    assert (first.segments._span[0], halves(second, 16)) == (0, [])


@pytest.mark.parametrize(
    ("tokens", "lead", "its_lead", "text"),
    [(3, 0.9, 1, "halves"), (3, 0.2, 1, "whole"), (2, 0.9, 1, "whole"), (1, 0.2, 0, "halves")],
)
def test_halves_replace_an_answer_with_a_gap_if_they_say_more_or_end_a_loop(tokens, lead, its_lead, text):
    half = SimpleNamespace(segments=SimpleNamespace(_span=(0, 1)))
    model = SimpleNamespace(modality=SimpleNamespace(_in_halves=lambda _: [half] * 2))
    model.task = SimpleNamespace(join=lambda answers, _: {"text": "halves", "_tokens": tokens, "_lead": lead})
    model.task._going_on = lambda _: None
    model.asking, model.run = lambda: model, lambda requests: [Outcome({}, [], [], None)] * len(requests)
    outcomes = [
        Outcome({"text": "whole", "_tokens": 2, "_lead": its_lead, "_gap": each}, [3, 1], [8, 9], None)
        for each in (True, False)
    ]
    mended, sound = without_gaps(model, [Request(None, None)] * 2, lambda: outcomes)
    assert (mended.answer["text"], mended.depths, sound) == (text, [6, 2], outcomes[1])
