"""Audio as a modality: its rate, and its variations in training."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torchaudio.functional import mask_along_axis

import haltwise
from haltwise_runtime.preprocessing.audio import AudioPreprocessor
from haltwise_runtime.preprocessing.sound.decoding import Samples, gather
from haltwise_runtime.preprocessing.sound.excerpts import EXCERPT_COLUMNS
from haltwise_runtime.preprocessing.sound.features import FRAME_MS, standardise
from haltwise_runtime.preprocessing.sound.whisper import WINDOW_FRAMES, as_window, heard_frames

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWN_SECONDS = 20
_FITTED_CLIPS = 100
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 2, 30


@final
class Audio(haltwise.NumpyModality):
    """Audio files, and (array, sample rate) pairs."""

    Preprocessor = AudioPreprocessor
    default_encoder = "audio_conv"
    columns = ("audio", "audio_filepath", "audio_path", "wav")
    excerpt_columns = EXCERPT_COLUMNS

    class Options(AudioPreprocessor.Options):
        sample_rate_hz: int | None = Field(default=None, ge=4000, le=96_000, multiple_of=100)
        """Clips are resampled to this. By default 16,000, or 8,000 if the training clips have less than that."""
        warp: float = Field(default=0.0, ge=0, lt=1)
        """In training, scale the frequencies by up to this share."""
        stretch: float = Field(default=0.2, ge=0, lt=1)
        """In training, change the tempo by up to this share."""
        band_mask: float = Field(default=0.15, ge=0, lt=1)
        """In training, blank two runs of up to this share of the bands (SpecAugment)."""
        time_mask: float = Field(default=0.15, ge=0, lt=1)
        """In training, blank up to this share of the frames."""
        time_mask_ms: int | None = Field(default=None, ge=FRAME_MS)
        """The longest run of those frames; null makes them one run."""

    options: Options
    preprocessor: AudioPreprocessor

    @classmethod
    def recognises(cls, source: object) -> bool:
        is_pair = isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], str | int | float)
        return is_pair or super().recognises(source)

    def toy_sources(self) -> list[tuple[Samples, int]]:
        times = (np.arange(1600 + 700 * index, dtype=np.float32) / 8000 for index in range(8))
        return [(np.sin(time * (1 + time) * 1500 * (1 + index)), 8000) for index, time in enumerate(times)]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        probed = (self.preprocessor.head(source) for source in sources[:: 1 + len(sources) // _FITTED_CLIPS])
        rates_hz, seconds = zip(*((rate_hz, len(samples) / rate_hz) for samples, rate_hz in probed), strict=True)
        return {
            "sample_rate_hz": self.options.sample_rate_hz
            or (16_000 if statistics.median(rates_hz) >= 16_000 else 8000),
            "window_seconds": min(max(math.ceil(max(seconds)), _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S),
        }

    def encoder_options(self) -> dict[str, Any]:
        return {"bands": self.options.bands}

    def draw(self, source: Any, axes: "Axes") -> None:
        samples, rate_hz = gather(self.preprocessor.blocks(source), _DRAWN_SECONDS)
        logs = self.preprocessor.log_mel(samples[: _DRAWN_SECONDS * rate_hz], rate_hz)
        frames, seconds = standardise(logs, by_band=self.options.centre == "bands"), len(logs) * FRAME_MS / 1000
        axes.imshow(frames.T, "gray_r", origin="lower", aspect="auto", extent=(0, seconds, 0, 1))
        axes.set(xlabel="second", yticks=[])
        if len(samples) > _DRAWN_SECONDS * rate_hz:
            axes.set_xlabel(f"second; only the first {_DRAWN_SECONDS} are drawn")

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        options = self.options
        if options.features == "waveform":
            return replace(
                sample, values=self._masked(sample.values[None], 1000 / self.preprocessor.log_mel.sample_rate_hz)[0]
            )
        is_window = options.features == "whisper"
        bands = sample.values[: heard_frames(sample) if is_window else None].T  # band, frame
        if options.stretch:
            length = max(1, round(bands.shape[1] * (1 + random.uniform(-options.stretch, options.stretch))))
            bands = F.interpolate(bands[None], length, mode="linear")[0]
        if options.warp:
            bands = _warp(bands, 1 + random.uniform(-options.warp, options.warp))
        for _ in range(2):
            if widest := round(options.band_mask * len(bands)):
                bands = mask_along_axis(bands, widest, 0.0, 0)
        frames, size = self._masked(bands, FRAME_MS).T, self.preprocessor.segment_frames
        if not is_window:
            return haltwise.Sample(frames, haltwise.windows(len(frames), size, "second", scale=FRAME_MS / 1000))
        frames = frames if len(frames) <= WINDOW_FRAMES else sample.values  # Or its last words would be cut off.
        return self._in_torch(as_window(frames.numpy(), len(frames) * FRAME_MS / 1000, size))

    def _masked(self, channels: torch.Tensor, place_ms: float) -> torch.Tensor:
        """Many short masks rather than one long one, which would hide whole words of a long clip."""
        masked = round(self.options.time_mask * channels.shape[1])
        count = math.ceil(masked * place_ms / (self.options.time_mask_ms or math.inf)) or bool(masked)
        for _ in range(count):
            channels = mask_along_axis(channels, masked // count, 0.0, 1)
        return channels


def _warp(bands: torch.Tensor, factor: float) -> torch.Tensor:
    """Scale the frequency axis, as a longer or shorter vocal tract would."""
    places = (torch.arange(len(bands)) * factor).clamp(max=len(bands) - 1)
    return bands[places.floor().long()].lerp(bands[places.ceil().long()], places.frac()[:, None])
