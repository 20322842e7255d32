"""From samples at any rate to log-mel frames."""

from functools import lru_cache
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torchaudio.transforms import MelSpectrogram, Resample

FRAME_MS = 10
_WINDOW_MS = 25
_KEPT_BAND = 0.95  # Resamplers differ just below half the rate, so that band is left out.
_DYNAMIC_RANGE = 1e-7  # 70 dB. Below that lies quantisation noise, which differs by format.
_RATE_GRAIN_HZ = 25  # Every usual rate is a multiple. An odd one would need a filter of gigabytes.


@final
class LogMel:
    def __init__(self, sample_rate_hz: int, bands: int) -> None:
        self.sample_rate_hz = sample_rate_hz
        window = sample_rate_hz * _WINDOW_MS // 1000
        self._mel = MelSpectrogram(
            sample_rate_hz,
            n_fft=1 << (window - 1).bit_length(),
            win_length=window,
            hop_length=sample_rate_hz * FRAME_MS // 1000,
            f_max=_KEPT_BAND * sample_rate_hz / 2,
            n_mels=bands,
            pad_mode="constant",  # Reflection fails on a clip shorter than half a window.
        )

    def __call__(self, samples: Float[Tensor, " sample"], rate_hz: int) -> Float[Tensor, "frame band"]:
        """Standardised over the clip, so that loudness does not matter. Silence gives zeros."""
        if len(samples) == 0:
            samples = F.pad(samples, (0, 1))
        if rate_hz != self.sample_rate_hz:
            samples = _resampler(rate_hz, self.sample_rate_hz)(samples)
        power = self._mel(samples)
        logs = power.clamp(min=max(float(power.max()) * _DYNAMIC_RANGE, 1e-20)).log()
        std, mean = torch.std_mean(logs, correction=0)
        frames: Tensor = (logs - mean) / max(float(std), 1e-2)
        return frames.T.contiguous()


@lru_cache(maxsize=8)
def _resampler(from_hz: int, to_hz: int) -> Any:
    from_hz = max(1, round(from_hz / _RATE_GRAIN_HZ)) * _RATE_GRAIN_HZ
    return Resample(from_hz, to_hz, lowpass_filter_width=32, resampling_method="sinc_interp_kaiser")
