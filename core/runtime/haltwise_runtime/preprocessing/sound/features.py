"""From samples at any rate to log-mel frames."""

import math
from typing import Any, final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from haltwise_runtime.preprocessing.sound.resampling import resampled

Frames = NDArray[np.float32]  # frame, band
FRAME_MS = 10
_WINDOW_MS = 25
_FRAMES_AT_ONCE = 128  # They stay in the cache.
_KEPT_BAND = 0.95  # Resamplers differ just below half the rate, so that band is left out.
_DYNAMIC_RANGE = 1e-7  # 70 dB. Below that lies quantisation noise, which differs by format.
_DB = 10 / math.log(10)  # From a natural logarithm of power.
_BACKGROUND_DB = 15
_EDGE_FRAMES, _POOLED_FRAMES = 2, 5
_STEADY_DB = 2.5  # Over 50 ms, the bands of noise depart from their means by under 2 dB on average.


@final
class BandPower:
    def __init__(self, window: NDArray[Any], hop: int, filters: NDArray[Any]) -> None:
        """`filters` are by band and bin."""
        self._window, self._hop = window.astype(np.float32), hop
        is_used = (filters > 0) | (np.arange(filters.shape[1]) == filters.argmax(axis=1, keepdims=True))
        owners, self._bins = is_used.nonzero()
        self._weights = (filters[is_used] * len(window) ** 2).astype(np.float32)  # Undoes the transform's scaling.
        self._starts = owners.searchsorted(np.arange(len(filters)))

    def __call__(self, padded: NDArray[np.float32]) -> Frames:
        frames = sliding_window_view(padded, len(self._window))[:: self._hop]
        starts = range(0, len(frames), _FRAMES_AT_ONCE)
        return np.concatenate([self._power(frames[start : start + _FRAMES_AT_ONCE]) for start in starts])

    def _power(self, frames: NDArray[np.float32]) -> Frames:
        """A product of matrices would wake BLAS's threads, beside the model's."""
        spectra = np.fft.rfft(frames * self._window, norm="forward")  # Unscaled, NumPy takes eight times as long.
        by_bin = (np.square(spectra.real) + np.square(spectra.imag)).astype(np.float32, copy=False)
        return np.add.reduceat(by_bin.take(self._bins, axis=1) * self._weights, self._starts, axis=1)


@final
class LogMel:
    """On HTK's mel scale."""

    def __init__(self, sample_rate_hz: int, bands: int) -> None:
        self.sample_rate_hz = sample_rate_hz
        length = sample_rate_hz * _WINDOW_MS // 1000
        self._size = size = 1 << (length - 1).bit_length()
        window = np.pad(np.hanning(length + 1)[:-1], ((size - length) // 2, (size - length + 1) // 2))
        corners_hz = 700 * np.expm1(np.linspace(0, math.log1p(_KEPT_BAND * sample_rate_hz / 2 / 700), bands + 2))
        filters = triangles(np.linspace(0, sample_rate_hz // 2, size // 2 + 1), corners_hz)
        self._power = BandPower(window, sample_rate_hz * FRAME_MS // 1000, filters)

    def __call__(self, samples: NDArray[np.float32], rate_hz: int) -> Frames:
        """The logarithm of each band's power."""
        power = self._power(np.pad(resampled(samples, rate_hz, self.sample_rate_hz), self._size // 2))
        logs: Frames = np.log(power.clip(min=max(float(power.max()) * _DYNAMIC_RANGE, 1e-20)))
        return logs


def triangles(bins_hz: NDArray[Any], corners_hz: NDArray[Any]) -> NDArray[Any]:
    """By band and bin, each of height 1."""
    return np.array([np.interp(bins_hz, each, [0, 1, 0]) for each in sliding_window_view(corners_hz, 3)])


def standardise(logs: Frames, *, by_band: bool) -> Frames:
    """Over the clip, so that loudness does not matter; `by_band`, nor does the microphone. Silence gives zeros."""
    logs, heard = _without_dead_air(logs)
    centre = heard.mean(axis=0) if by_band else heard.mean()
    frames: Frames = (logs - centre) / np.float32(max(float(np.square(heard - centre).mean()) ** 0.5, 1e-2))
    return frames


def _without_dead_air(logs: Frames) -> tuple[Frames, Frames]:
    """The frames with digital silence turned into the clip's own background, and the other frames alone.

    Editors and noise gates leave such silence. It lies far below any room, and would shift the clip's statistics.
    """
    peaks = logs.max(axis=1)
    is_dead = peaks < peaks.max() + math.log(2 * _DYNAMIC_RANGE)
    if is_dead.sum() < _POOLED_FRAMES:
        return logs, logs
    heard = logs[~is_dead]
    quietest = heard.mean(axis=1).argsort()[len(heard) // 20 : len(heard) // 7 + 1]  # The very quietest are half dead.
    background = heard[quietest].mean(axis=0)
    if _DB * (peaks.max() - float(background.max())) < _BACKGROUND_DB:  # Bare beeps, whose gaps are their signal.
        return logs, logs
    return np.where(is_dead[:, None], background, logs), heard


def is_steady(logs: Frames) -> bool:
    """Whether nothing happens: silence, hiss or hum, which standardising would make as loud as speech."""
    inner = logs[_EDGE_FRAMES:-_EDGE_FRAMES]  # The window hangs over the clip's ends.
    count = len(inner) // _POOLED_FRAMES
    if count < 2:
        return True
    sums = np.einsum("pfb->pb", inner[: count * _POOLED_FRAMES].reshape(count, _POOLED_FRAMES, -1))
    departure = abs(sums - sums.sum(axis=0) / count).sum(axis=1).max() / (_POOLED_FRAMES * logs.shape[1])
    return bool(_DB * departure < _STEADY_DB)
