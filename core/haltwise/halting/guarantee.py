"""Learn then Test (Angelopoulos et al. 2021): a threshold whose risk is bounded, with a stated confidence."""

import math
from collections.abc import Callable, Iterable, Sequence

from scipy.special import bdtr, rel_entr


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
