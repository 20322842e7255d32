"""Thresholds to try, and the search for one that meets a budget or whose risk can be bounded."""

import math
from collections.abc import Callable, Iterable, Sequence

from scipy.special import bdtr, rel_entr


def _threshold(logit: float) -> float:
    return float(f"{1 / (1 + math.exp(-logit)):.7f}")


FINE_THRESHOLDS = tuple(_threshold(quarter / 4) for quarter in range(40, -21, -1))
"""From 0.99995 down to 0.007, evenly in their logits."""

_LOWEST_LOGIT, _HIGHEST_LOGIT = -12.0, 14.0


def highest_within(budget: float, cost_at: Callable[[float], float], *, halvings: int) -> tuple[float, float] | None:
    """The thresholds on either side of where a rising cost passes `budget`; `None` if even 0 costs more."""
    if cost_at(1.0) <= budget:
        return 1.0, 1.0
    if cost_at(0.0) > budget:
        return None
    low, high, within, beyond = _LOWEST_LOGIT, _HIGHEST_LOGIT, 0.0, 1.0
    for _ in range(halvings):
        middle = (low + high) / 2
        if cost_at(threshold := _threshold(middle)) <= budget:
            low, within = middle, threshold
        else:
            high, beyond = middle, threshold
    return within, beyond


def examples_needed(tolerance: float, confidence: float) -> int:
    """The fewest that can certify `tolerance`, and then only if none of them has any risk."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-tolerance))


def p_value(risks: Sequence[float], tolerance: float) -> float:
    """Hoeffding and Bentkus's bound on the chance of risks this low, were their true mean above `tolerance`."""
    count, total = len(risks), math.fsum(risks)
    mean = min(total / count, tolerance)
    hoeffding = math.exp(-count * (rel_entr(mean, tolerance) + rel_entr(1 - mean, 1 - tolerance)))
    return min(hoeffding, math.e * float(bdtr(math.ceil(total), count, tolerance)))


def learn_then_test(
    cautious_first: Iterable[float], risks_at: Callable[[float], Sequence[float]], tolerance: float, confidence: float
) -> float:
    """The last threshold that passes before one fails, or 1, which is full depth.

    The thresholds must be chosen without the examples. Stopping at the first failure is what makes many tests one.
    """
    passed = 1.0
    for threshold in cautious_first:
        if p_value(risks_at(threshold), tolerance) > 1 - confidence:
            break
        passed = threshold
    return passed
