"""Estimates whose intervals treat whole examples, never their segments, and seeds as the independent draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.special import stdtrit

Numbers = NDArray[Any]
FEWEST_EXAMPLES = 10
_FOLDS, _JACKKNIFE_GROUPS = 5, 10
_Part = tuple[float, int]  # Of a variance, with its degrees of freedom.


@final
@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def is_beyond(self, least: float) -> bool:
        """Whether its interval leaves out zero, and it is at least this far from it."""
        return self.low * self.high > 0 and abs(self.value) >= least

    def clipped(self, low: float, high: float) -> "Estimate":
        return Estimate(*np.clip([self.value, self.low, self.high], low, high).tolist())

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, *sorted((self.low * factor, self.high * factor)))


def _estimate(value: float, parts: Sequence[_Part], confidence: float) -> Estimate:
    """Student's interval, with Satterthwaite's degrees of freedom."""
    if not (parts := [(variance, freedom) for variance, freedom in parts if variance > 1e-24 and freedom > 0]):
        return Estimate(value, value, value)
    total = sum(variance for variance, _ in parts)
    freedom = total**2 / sum(variance**2 / freedom for variance, freedom in parts)
    half = float(stdtrit(freedom, (1 + confidence) / 2)) * total**0.5
    return Estimate(value, value - half, value + half)


@final
@dataclass(frozen=True)
class Measure:
    """A figure for each seed, on examples that they share, and how much each example moves their mean.

    Seeds and examples are crossed random effects. Their interaction is in the spread of both, and is counted once.
    """

    values: Numbers
    influence: Numbers  # Its squares sum to the variance over examples.
    examples: int  # Those that bear on it.
    interaction: float = 0.0

    @classmethod
    def ratio(cls, sums: Numbers, totals: Numbers) -> "Measure":
        """Of two sums over the examples, such as steps over tokens."""
        value, count = sums.sum() / totals.sum(), int(np.count_nonzero(totals))
        return cls(
            np.array([value]), (sums - value * totals) / totals.sum() * (count / max(count - 1, 1)) ** 0.5, count
        )

    @classmethod
    def over_seeds(cls, each: Sequence["Measure"]) -> "Measure":
        influences, count = np.stack([one.influence for one in each]), len(each)
        interaction = float(influences.var(axis=0).sum()) / max(count - 1, 1)
        return cls(np.concatenate([one.values for one in each]), influences.mean(axis=0), each[0].examples, interaction)

    def less(self, other: "Measure") -> "Measure":
        """Another figure of the same seed, on the same examples."""
        fewer = min(self.examples, other.examples)
        return replace(
            self, values=self.values - other.values, influence=self.influence - other.influence, examples=fewer
        )

    @property
    def value(self) -> float:
        return float(self.values.mean())

    @property
    def _over_seeds(self) -> _Part:
        return float(self.values.var()) / max(len(self.values) - 1, 1), len(self.values) - 1

    def estimate(self, confidence: float = 0.95) -> Estimate:
        over_examples = float(self.influence @ self.influence) - self.interaction
        return _estimate(self.value, [self._over_seeds, (over_examples, self.examples - 1)], confidence)

    def against(self, other: "Measure", shared: tuple[Numbers, Numbers], confidence: float) -> Estimate:
        """Less another model's, paired on the examples that have these places in each."""
        ours, theirs = self.influence, other.influence
        variance = ours @ ours + theirs @ theirs - 2 * ours[shared[0]] @ theirs[shared[1]]
        over_examples = float(variance) - self.interaction - other.interaction, min(self.examples, other.examples) - 1
        return _estimate(self.value - other.value, [self._over_seeds, other._over_seeds, over_examples], confidence)


def cliffs_delta(first: Numbers, second: Numbers, shared: tuple[Numbers, Numbers], confidence: float) -> Estimate:
    """The chance that a first is higher, less that it is lower, with DeLong's variance. Both are seed by example."""

    def placed(values: Numbers, among: Numbers) -> Measure:
        ranked = np.sort(among, axis=None)
        leads = (ranked.searchsorted(values, "left") + ranked.searchsorted(values, "right")) / len(ranked) - 1
        return Measure.over_seeds([Measure.ratio(each, np.ones(len(each))) for each in leads])

    ours = placed(first, second)
    twice = ours.against(placed(second, first), shared, confidence)
    return Estimate(ours.value, max(twice.low - ours.value, -1), min(twice.high - ours.value, 1))


def over_seeds(estimates: Sequence[Estimate], confidence: float = 0.95) -> Estimate:
    """From each seed's own estimate. Its interval is on the wide side, since the seeds' examples count as one set."""
    values, count = np.array([each.value for each in estimates]), len(estimates)
    seeds = _estimate(0, [(values.var() / max(count - 1, 1), count - 1)], confidence).high
    below, above = (np.mean([(getattr(each, end) - each.value) ** 2 for each in estimates]) for end in ("low", "high"))
    value = float(values.mean())
    return Estimate(value, value - float(seeds**2 + below) ** 0.5, value + float(seeds**2 + above) ** 0.5)


def jackknife(figure: Callable[[Sequence[int]], float], count: int) -> Estimate:
    """For any figure of some examples, at ten times its cost."""
    groups, lots = min(_JACKKNIFE_GROUPS, count), np.random.default_rng(0).permutation(count)
    without = [figure(np.flatnonzero(lots % groups != each).tolist()) for each in range(groups * (count > 1))]
    return _estimate(float(figure(range(count))), [(float(np.var(without or 0)) * (groups - 1), groups - 1)], 0.95)


def correlation(first: Numbers, second: Numbers, confidence: float) -> Estimate | None:
    """Spearman's, with Bonett and Wright's interval. `None` if either never varies."""
    if len(first) < FEWEST_EXAMPLES or not (np.ptp(first) and np.ptp(second)):
        return None
    rho = float(np.clip(stats.spearmanr(first, second).statistic, -0.999999, 0.999999))
    half = stats.norm.ppf((1 + confidence) / 2) * np.sqrt((1 + rho**2 / 2) / (len(first) - 3))
    return Estimate(rho, *np.tanh(np.arctanh(rho) + np.array([-half, half])).tolist())


def explained(
    examples: Numbers, categories: Numbers, depths: Numbers, weights: Numbers, confidence: float
) -> Estimate | None:
    """The share of the variance in depth that knowing a category removes. Both are numbered from 0.

    Each category's mean comes from other examples than those that it is tried on, so that many small categories
    explain nothing by chance.
    """
    if (count := examples.max() + 1) < FEWEST_EXAMPLES or not np.ptp(depths):
        return None
    folds, size = np.random.default_rng(0).permutation(count)[examples] % _FOLDS, categories.max() + 1
    totals, sums = (
        np.bincount(folds * size + categories, each, _FOLDS * size).reshape(_FOLDS, size)
        for each in (weights, weights * depths)
    )
    totals, sums = totals.sum(axis=0) - totals, sums.sum(axis=0) - sums
    overall, prior = sums.sum(axis=1) / totals.sum(axis=1), weights.mean()
    by_category = (sums + prior * overall[:, None]) / (totals + prior)
    left, whole = (
        np.bincount(examples, weights * (depths - guess) ** 2)
        for guess in (by_category[folds, categories], overall[folds])
    )
    return Measure.ratio(whole - left, whole + 1e-12).estimate(confidence).clipped(0, 1)
