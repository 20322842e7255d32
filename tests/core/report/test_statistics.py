import numpy as np
import pytest
from scipy import stats

from haltwise.halting.depth import depth_collapse
from haltwise.report import findings
from haltwise.report.statistics import Measure, cliffs_delta, jackknife
from traces import planted, profile


def test_a_planted_difference_is_recovered():
    (found,) = findings.contrasts([profile("plain"), profile("deep", seed=1, shift=0.6)])
    assert (found.deeper.name, found.is_clear) == ("deep", True)
    assert found.steps.low < 0.6 < found.steps.high
    assert findings.across([found.deeper, found.shallower], [found])[0].startswith("deep (text) runs 0.")


@pytest.mark.slow
def test_nothing_is_claimed_where_nothing_was_planted():
    """Resampling segments in place of examples would claim a difference in about half of these."""
    made = [profile(str(seed), seed=seed, examples=40) for seed in range(120)]
    claims = sum(
        any(each.is_clear for each in findings.contrasts(made[start : start + 3])) for start in range(0, 120, 3)
    )
    assert claims <= 4  # 2 of 40 are expected.
    said = [sentence for each in made for sentence in findings.within(each)[2:] if "no clear share" not in sentence]
    assert len(said) <= 10, said  # Five questions at 1%, 120 times.


def test_the_difference_and_cliffs_delta_are_scipys():
    generator = np.random.default_rng(0)
    first, second = generator.integers(1, 9, 300) / 2, generator.normal(2, 1, 900)
    none = (np.zeros(0, int),) * 2
    steps = Measure.ratio(first, np.ones(300)).against(Measure.ratio(second, np.ones(900)), none, 0.95)
    delta = cliffs_delta(first[None], second[None], none, 0.95)
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (steps.value, steps.low, steps.high) == pytest.approx((first.mean() - second.mean(), *welch), abs=0.012)
    assert delta.value == pytest.approx(2 * stats.mannwhitneyu(first, second).statistic / (300 * 900) - 1, abs=0.002)
    drawn = stats.bootstrap(
        (first, second), lambda a, b: np.sign(a[:, None] - b).mean(), n_resamples=300, method="basic", random_state=0
    )
    assert (delta.high - delta.low) / 3.93 == pytest.approx(drawn.standard_error, rel=0.12)
    of_mean = jackknife(lambda chosen: first[list(chosen)].mean(), 300)
    assert (of_mean.high - of_mean.value) / 2.26 == pytest.approx(stats.sem(first), rel=0.4)


def test_planted_causes_are_found_at_their_size():
    noise = 1 + 0.4**2 + 1 / 12
    by_position = profile(examples=1000, slope=3)
    assert by_position.from_position.low < 0.74 / (0.74 + noise) < by_position.from_position.high + 0.02
    assert np.ptp([each.value for _, each in by_position.by_place.values()]) == pytest.approx(2.7, abs=0.15)
    by_class = profile(examples=1000, by_class=0.5)
    assert by_class.from_class.low < 0.5 / (0.5 + noise) < by_class.from_class.high
    assert list(by_class.by_class) == [f"class {each}" for each in range(5)]
    by_error = profile(examples=1000, by_error=0.8)
    assert by_error.wrong_less_right.low < 0.8 < by_error.wrong_less_right.high
    assert "more than right ones" in " ".join(findings.within(by_error))


def test_a_second_pass_is_a_cost_and_no_higher_cap():
    found = profile(frame=planted(2, 2).assign(steps=[5, 6, 1, 1], tokens=[1, 1, 3, 3], max_steps=4))
    assert (found.saved_by_inputs.value, found.saved_by_segments.value, found.mean_steps) == (14 / 32, 1 / 32, 17 / 8)
    assert (
        findings.within(found)[0]
        == "It takes 2.12 of 4 steps a token, or 53% of its cap; 25% of its tokens reach the cap."
    )


def test_savings_from_inputs_and_from_segments_by_hand():
    frame = planted(2, 2).assign(steps=[1, 4, 2, 2], tokens=[3, 1, 2, 2], max_steps=4)
    found = profile(frame=frame)
    assert (found.saved_by_inputs.value, found.saved_by_segments.value, found.mean_steps) == (8 / 32, 9 / 32, 15 / 8)
    assert found.shares == [3 / 8, 4 / 8, 0, 1 / 8]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"max_steps": 9}, "cap on steps differs: 8 for a, 9 for b"),
        ({"threshold": 0.5}, "threshold differs"),
        ({"tokens": 16}, "segment size in tokens differs"),
        ({"penalty": 2}, "penalty differs"),
    ],
)
def test_a_setting_that_differs_is_warned_of(change, warning):
    frame = planted(20).assign(penalty=1)
    assert findings.warnings([profile("a", frame), profile("b", frame)]) == []
    assert warning in findings.warnings([profile("a", frame), profile("b", frame.assign(**change))])[0]


@pytest.mark.parametrize(
    ("shares", "name"),
    [
        ([1], "everything halts at step 1"),
        ([0, 0, 1], "nothing halts"),
        ([0.001, 0.999], "nearly every segment has the same depth, 2"),
    ],
)
def test_collapses_are_named(shares, name):
    assert depth_collapse(shares, 1, 3).startswith(name)
    assert depth_collapse([0.9, 0.1], 1, 3) is None
