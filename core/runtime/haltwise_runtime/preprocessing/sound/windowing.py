"""Cuts a stream of audio into overlapping windows, holding little more than one at a time."""

from collections.abc import Iterator

import numpy as np

from haltwise_runtime.preprocessing.sound.decoding import Samples

_LONGEST_OVERLAP_S = 4.0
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
