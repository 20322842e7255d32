"""Estimates whose intervals treat whole examples, never their segments, as the independent draws."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Numbers = NDArray[Any]
FEWEST_EXAMPLES = 10
_DRAWS = 4000
_MOST_BINS = 500
_FOLDS = 5


@final
@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def is_beyond(self, least: float) -> bool:
        """Whether its interval leaves out zero, and it is at least this far from it."""
        return self.low * self.high > 0 and abs(self.value) >= least


def mean(values: Numbers) -> Estimate:
    """With Student's 95% interval."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 and np.ptp(values) else 0.0
    return Estimate(float(values.mean()), float(values.mean() - half), float(values.mean() + half))


def difference(first: Numbers, second: Numbers, confidence: float) -> tuple[Estimate, Estimate]:
    """The first mean less the second, and Cliff's delta: the chance that a first is higher, less that it is lower.

    Drawing counts of distinct values is the same as drawing examples, and costs no more for a million of them.
    """
    both = np.concatenate([first, second])
    grid, bins = np.unique(both, return_inverse=True)
    if len(grid) > _MOST_BINS:
        bins = ((both - grid[0]) / (grid[-1] - grid[0]) * (_MOST_BINS - 1)).round().astype(int)
    generator, shares, means = np.random.default_rng(0), [], []
    for values, its_bins in ((first, bins[: len(first)]), (second, bins[len(first) :])):
        counts = np.bincount(its_bins, minlength=bins.max() + 1)
        shares.append(
            np.vstack([counts, generator.multinomial(len(values), counts / len(values), _DRAWS)]) / len(values)
        )
        means.append(shares[-1] @ (np.bincount(its_bins, values, len(counts)) / counts.clip(min=1)))
    below = shares[1].cumsum(axis=1) - shares[1]
    deltas, count = (shares[0] * (2 * below + shares[1] - 1)).sum(axis=1), min(len(first), len(second))
    return _percentiles(means[0] - means[1], confidence, count), _percentiles(deltas, confidence, count)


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
    count, generator = examples.max() + 1, np.random.default_rng(0)
    if count < FEWEST_EXAMPLES or not np.ptp(depths):
        return None
    lots = generator.permutation(count)[examples]
    folds, size = lots % _FOLDS, categories.max() + 1
    totals, sums = (
        np.bincount(folds * size + categories, each, _FOLDS * size).reshape(_FOLDS, size)
        for each in (weights, weights * depths)
    )
    totals, sums = totals.sum(axis=0) - totals, sums.sum(axis=0) - sums
    overall, prior = sums.sum(axis=1) / totals.sum(axis=1), weights.mean()
    by_category = (sums + prior * overall[:, None]) / (totals + prior)
    left, whole = (
        np.bincount(lots % _MOST_BINS, weights * (depths - guess) ** 2)
        for guess in (by_category[folds, categories], overall[folds])
    )
    times = np.vstack([np.ones(len(left)), generator.multinomial(len(left), np.full(len(left), 1 / len(left)), _DRAWS)])
    shares = 1 - (times @ left + 1e-12) / (times @ whole + 1e-12)
    return _percentiles(shares.clip(min=0), confidence, count)


def _percentiles(draws: Numbers, confidence: float, count: int) -> Estimate:
    """The first of `draws` is the data's own. The tails are widened by Student's t, or small samples claim too much."""
    tail = stats.norm.cdf(np.sqrt(count / (count - 1)) * stats.t.ppf((1 - confidence) / 2, count - 1))
    return Estimate(float(draws[0]), *np.quantile(draws[1:], [tail, 1 - tail]).round(12).tolist())
