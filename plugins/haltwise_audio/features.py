"""From samples at any rate to log-mel frames."""

import math
from functools import lru_cache
from typing import Any, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torchaudio.functional import melscale_fbanks
from torchaudio.transforms import Resample

FRAME_MS = 10
_WINDOW_MS = 25
_KEPT_BAND = 0.95  # Resamplers differ just below half the rate, so that band is left out.
_DYNAMIC_RANGE = 1e-7  # 70 dB. Below that lies quantisation noise, which differs by format.
_DB = 10 / math.log(10)  # From a natural logarithm of power.
_BACKGROUND_DB = 15
_EDGE_FRAMES, _POOLED_FRAMES = 2, 5
_STEADY_DB = 2.5  # Over 50 ms, the bands of noise depart from their means by under 2 dB on average.
_RATE_GRAIN_HZ = 25  # Every usual rate is a multiple. An odd one would need a filter of gigabytes.


@final
class LogMel:
    def __init__(self, sample_rate_hz: int, bands: int) -> None:
        self.sample_rate_hz = sample_rate_hz
        window = sample_rate_hz * _WINDOW_MS // 1000
        size = 1 << (window - 1).bit_length()
        self._size, self._hop = size, sample_rate_hz * FRAME_MS // 1000
        self._window = F.pad(torch.hann_window(window), ((size - window) // 2, (size - window + 1) // 2))
        filters = melscale_fbanks(size // 2 + 1, 0.0, _KEPT_BAND * sample_rate_hz / 2, bands, sample_rate_hz)
        # One row for the real part and one for the imaginary: a complex magnitude would take longer than all the rest.
        self._filters = filters.repeat_interleave(2, dim=0)

    def __call__(self, samples: Float[Tensor, " sample"], rate_hz: int) -> Float[Tensor, "frame band"]:
        """The logarithm of each band's power."""
        samples = resampled(samples, rate_hz, self.sample_rate_hz)
        # torchaudio's Spectrogram, with a frame a row, which spares its copies.
        frames = F.pad(samples, (self._size // 2,) * 2).unfold(0, self._size, self._hop) * self._window
        power = torch.view_as_real(torch.fft.rfft(frames)).flatten(1).square_() @ self._filters
        logs: Tensor = power.clamp_(min=max(float(power.max()) * _DYNAMIC_RANGE, 1e-20)).log_()
        return logs


def standardise(logs: Float[Tensor, "frame band"], *, by_band: bool) -> Float[Tensor, "frame band"]:
    """Over the clip, so that loudness does not matter; `by_band`, nor does the microphone. Silence gives zeros."""
    logs, heard = _without_dead_air(logs)
    values = heard.numpy()  # On so few numbers, NumPy's calls cost a fraction of torch's.
    centre = values.mean(axis=0) if by_band else values.mean()
    centred = values - centre
    spread = max(float(np.vdot(centred, centred) / centred.size) ** 0.5, 1e-2)
    return torch.from_numpy((centred if heard is logs else logs.numpy() - centre) / np.float32(spread))


def _without_dead_air(logs: Float[Tensor, "frame band"]) -> tuple[Tensor, Tensor]:
    """The frames with digital silence turned into the clip's own background, and the other frames alone.

    Editors and noise gates leave such silence. It lies far below any room, and would shift the clip's statistics.
    """
    peaks = logs.amax(dim=1).numpy()
    is_dead = peaks < peaks.max() + math.log(2 * _DYNAMIC_RANGE)
    if is_dead.sum() < _POOLED_FRAMES:
        return logs, logs
    heard = logs[~is_dead]
    quietest = heard.mean(dim=1).argsort()[len(heard) // 20 : len(heard) // 7 + 1]  # The very quietest are half dead.
    background = heard[quietest].mean(dim=0)
    if _DB * (peaks.max() - float(background.max())) < _BACKGROUND_DB:  # Bare beeps, whose gaps are their signal.
        return logs, logs
    return torch.where(torch.from_numpy(is_dead)[:, None], background, logs), heard


def is_steady(logs: Float[Tensor, "frame band"]) -> bool:
    """Whether nothing happens: silence, hiss or hum, which standardising would make as loud as speech."""
    inner = logs.numpy()[_EDGE_FRAMES:-_EDGE_FRAMES]  # The window hangs over the clip's ends.
    count = len(inner) // _POOLED_FRAMES
    if count < 2:
        return True
    sums = np.einsum("pfb->pb", inner[: count * _POOLED_FRAMES].reshape(count, _POOLED_FRAMES, -1))
    departure = abs(sums - sums.sum(axis=0) / count).sum(axis=1).max() / (_POOLED_FRAMES * logs.shape[1])
    return bool(_DB * departure < _STEADY_DB)


def resampled(samples: Float[Tensor, " sample"], from_hz: int, to_hz: int) -> Float[Tensor, " new_sample"]:
    samples = samples if len(samples) else F.pad(samples, (0, 1))
    return samples if from_hz == to_hz else _resampler(from_hz, to_hz)(samples)


@lru_cache(maxsize=8)
def _resampler(from_hz: int, to_hz: int) -> Any:
    from_hz = max(1, round(from_hz / _RATE_GRAIN_HZ)) * _RATE_GRAIN_HZ
    return Resample(from_hz, to_hz, lowpass_filter_width=32, resampling_method="sinc_interp_kaiser")
