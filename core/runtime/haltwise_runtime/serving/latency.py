"""Lowers the threshold under load, to hold a latency."""

import math
from typing import final

import numpy as np

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.serving.settings import Settings

_SHORTEST_PERIOD_S = 0.1
_LOWER, _RECOVER = 0.25, 0.05  # Of the way to the floor, in a period. A slow return keeps it steady.
_EASE = 0.7  # The share of the target below which it recovers.
_EDGE = 1e-4


@final
class LatencyController:
    """Looks at the 95th percentile of each period's latencies, and moves between two thresholds, evenly in logits."""

    def __init__(self, usual: float, floor: float, target_s: float) -> None:
        self._usual, self._floor, self._target_s = usual, floor, target_s
        self._period_s = max(2 * target_s, _SHORTEST_PERIOD_S)  # Long enough for a change to show.
        self._lowered, self._since, self._latencies = 0.0, 0.0, list[float]()

    def note(self, latency_s: float, now: float) -> None:
        self._move(now, is_busy=True)
        self._latencies.append(latency_s)

    def threshold(self, now: float, *, is_busy: bool) -> float:
        """`is_busy` says that requests are waiting. Time without an answer is then no sign of ease."""
        self._move(now, is_busy=is_busy)
        if self._lowered in (0, 1):
            return self._floor if self._lowered else self._usual
        logit = (1 - self._lowered) * _logit(self._usual) + self._lowered * _logit(self._floor)
        return min(max(round(1 / (1 + math.exp(-logit)), 6), self._floor), self._usual)

    def _move(self, now: float, *, is_busy: bool) -> None:
        if (periods := (now - self._since) / self._period_s) < 1:
            return
        change = 0 if is_busy else -_RECOVER * (periods - bool(self._latencies))
        if self._latencies:
            slow = float(np.percentile(self._latencies, 95))
            change += _LOWER if slow > self._target_s else -_RECOVER * (slow < _EASE * self._target_s)
        self._lowered, self._since = min(max(round(self._lowered + change, 6), 0), 1), now
        self._latencies.clear()


def controller_for(usual: float | None, settings: Settings) -> LatencyController | None:
    if settings.latency_ms is None:
        return None
    if usual is None:
        raise HaltwiseError("this model runs at a fixed depth, so --latency-ms has no threshold to lower.")
    if (floor := settings.min_threshold) is None:
        notice(f"under load the threshold may fall from {usual:g} to {(floor := usual / 2):g}. See --min-threshold.")
    if not 0 <= floor <= usual:
        raise HaltwiseError(f"--min-threshold is {floor:g}; it must be from 0 to the model's threshold, {usual:g}.")
    return LatencyController(usual, floor, settings.latency_ms / 1000)


def _logit(threshold: float) -> float:
    inside = min(max(threshold, _EDGE), 1 - _EDGE)
    return math.log(inside / (1 - inside))
