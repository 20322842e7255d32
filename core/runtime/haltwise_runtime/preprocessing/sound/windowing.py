"""Cuts a stream of audio into windows, holding little more than one at a time."""

from collections.abc import Iterator

import numpy as np

from haltwise_runtime.preprocessing.sound.decoding import Samples

_LONGEST_OVERLAP_S = 4.0
_PAUSE_FRAMES, _EDGE_FRAMES = 30, 100  # Of 10 ms.
_STRETCH = 1.25  # A window may grow by this much to reach the end, so that no stub is left over.


def overlapping(blocks: Iterator[tuple[Samples, int]], window_s: float) -> Iterator[tuple[float, Samples, int]]:
    """Each window's start in seconds, its samples and their rate. Neighbours share a third, up to 4 s."""
    held, start = np.zeros(0, np.float32), 0
    for block, rate_hz in blocks:
        window = round(window_s * rate_hz)
        hop = max(1, window - round(min(window_s / 3, _LONGEST_OVERLAP_S) * rate_hz))
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > _STRETCH * window:
            yield start / rate_hz, held[:window], rate_hz
            held, start = held[hop:], start + hop
    yield start / rate_hz, held, rate_hz


def between_pauses(blocks: Iterator[tuple[Samples, int]], window_s: float) -> Iterator[tuple[float, Samples, int]]:
    """As `overlapping`, for a model that cannot say exactly when it heard a word. They meet where it is quietest."""
    held, start = np.zeros(0, np.float32), 0
    for block, rate_hz in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > (window := max(1, round(window_s * rate_hz))):
            cut = _quietest(held[:window], max(1, rate_hz // 100))
            yield start / rate_hz, held[:cut], rate_hz
            held, start = held[cut:], start + cut
    yield start / rate_hz, held, rate_hz


def _quietest(samples: Samples, frame: int) -> int:
    """In their last third, but not so late that a stub could be left. Differences hide hum and rumble."""
    count = len(samples) // frame
    first, last = 2 * count // 3, count - min(_EDGE_FRAMES, count // 10)
    power = np.square(np.diff(samples[first * frame : last * frame].reshape(-1, frame))).sum(axis=1)
    weights = np.hanning(min(_PAUSE_FRAMES, len(power)) + 2)[1:-1]
    return max(1, (first + int(np.convolve(power, weights, "valid").argmin()) + len(weights) // 2) * frame)
