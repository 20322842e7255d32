"""Thresholds to try, and the search for one that meets a budget."""

import math
from collections.abc import Callable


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
