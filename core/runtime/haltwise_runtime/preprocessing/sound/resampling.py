"""A polyphase resampler with a Kaiser-windowed sinc, whose constants are those of torchaudio's."""

import math
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_ZERO_CROSSINGS, _ROLL_OFF, _BETA = 32, 0.99, 14.769656459379492
_RATE_GRAIN_HZ = 25  # Every usual rate is a multiple. An odd one would need thousands of phases.


def resampled(samples: NDArray[np.float32], from_hz: int, to_hz: int) -> NDArray[np.float32]:
    samples = samples if len(samples) else np.zeros(1, np.float32)
    from_hz = from_hz if from_hz == to_hz else max(1, round(from_hz / _RATE_GRAIN_HZ)) * _RATE_GRAIN_HZ
    if from_hz == to_hz:
        return samples
    down, up = (each // math.gcd(from_hz, to_hz) for each in (from_hz, to_hz))
    filters, result = _filters(down, up), np.empty(-(-len(samples) * up // down), np.float32)
    reach = filters.shape[1] // 2
    around = sliding_window_view(np.pad(samples, reach), filters.shape[1])
    for phase, taps in enumerate(filters[: len(result)]):
        result[phase::up] = np.einsum("st,t->s", around[phase * down // up :: down], taps)
    return result


@lru_cache(maxsize=8)
def _filters(down: int, up: int) -> NDArray[np.float32]:
    """For each phase, the weights of the samples round the last one that lies at or before it."""
    cutoff = _ROLL_OFF * min(down, up) / down
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    lags = cutoff * (np.arange(-reach, reach + 1) - (np.arange(up) * down % up / up)[:, None])
    lags = lags.clip(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    window = np.i0(_BETA * np.sqrt(1 - np.square(lags / _ZERO_CROSSINGS))) / np.i0(_BETA)
    return np.asarray(cutoff * np.sinc(lags) * window, np.float32)
