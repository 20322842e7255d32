"""Reads audio into frames, and cuts it into stretches of time."""

import random
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, final

import torch
import torch.nn.functional as F
from pydantic import Field
from torchaudio.functional import mask_along_axis

import haltwise
from haltwise_audio.decoding import AUDIO_SUFFIXES, MAX_SECONDS, Samples, open_audio
from haltwise_audio.features import FRAME_MS, LogMel

_FITTED_CLIPS = 50


@final
class Audio(haltwise.Modality):
    """Audio files, and (array, sample rate) pairs."""

    default_encoder = "audio_conv"
    suffixes = AUDIO_SUFFIXES
    columns = ("audio", "audio_filepath", "audio_path", "wav")
    excerpt_columns = ("offset", "duration")

    class Options(haltwise.Options):
        sample_rate_hz: int | None = Field(default=None, ge=4000, le=96_000, multiple_of=100)
        """Clips are resampled to this. By default 16,000, or 8,000 if the training clips have less than that."""
        bands: int = Field(default=40, ge=1, le=128)
        """Mel bands in each 10 ms frame."""
        segment_ms: int | None = Field(default=160, ge=FRAME_MS, multiple_of=FRAME_MS)
        """The stretch that halts together; null halts the clip as a whole."""
        max_seconds: float = Field(default=60, gt=0, le=MAX_SECONDS)
        """A longer clip is cut here, with a notice."""
        stretch: float = Field(default=0.2, ge=0, lt=1)
        """In training, change the tempo by up to this share."""
        band_mask: float = Field(default=0.15, ge=0, lt=1)
        """In training, blank two runs of up to this share of the bands (SpecAugment)."""
        time_mask: float = Field(default=0.15, ge=0, lt=1)
        """In training, blank one run of up to this share of the frames."""

    options: Options

    @classmethod
    def recognises(cls, source: object) -> bool:
        return (isinstance(source, tuple | list) and len(source) == 2) or super().recognises(source)

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        usual = statistics.median(self.decode(source)[1] for source in sources[:: 1 + len(sources) // _FITTED_CLIPS])
        return {"sample_rate_hz": self.options.sample_rate_hz or (16_000 if usual >= 16_000 else 8_000)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._log_mel = LogMel(state["sample_rate_hz"], self.options.bands)

    def encoder_options(self) -> dict[str, Any]:
        return {"bands": self.options.bands}

    def decode(self, source: Any) -> tuple[Samples, int]:
        if not isinstance(source, haltwise.Excerpt):
            return open_audio(source)
        offset_s, duration_s = (_seconds(source.fields, name) for name in self.excerpt_columns)
        return open_audio(source.path, offset_s=offset_s or 0.0, duration_s=duration_s)

    def read(self, source: Any) -> haltwise.Sample:
        samples, rate_hz = self.decode(source)
        if rate_hz != self._log_mel.sample_rate_hz:
            haltwise.notice(f"audio at another rate is resampled to the model's {self._log_mel.sample_rate_hz} Hz.")
        limit = round(self.options.max_seconds * rate_hz)
        if len(samples) > limit:
            haltwise.notice(f"audio longer than {self.options.max_seconds:g} s is cut there. See modality.max_seconds.")
        return self._sample(self._log_mel(torch.tensor(samples[:limit]), rate_hz))

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        options, bands = self.options, sample.values.T  # band, frame
        if options.stretch:
            length = max(1, round(bands.shape[1] * (1 + random.uniform(-options.stretch, options.stretch))))
            bands = F.interpolate(bands[None], length, mode="linear")[0]
        for axis, share in ((0, options.band_mask), (0, options.band_mask), (1, options.time_mask)):
            if widest := round(share * bands.shape[axis]):
                bands = mask_along_axis(bands, widest, 0.0, axis)
        return self._sample(bands.T)

    def _sample(self, frames: torch.Tensor) -> haltwise.Sample:
        size = self.options.segment_ms and self.options.segment_ms // FRAME_MS
        return haltwise.Sample(frames, haltwise.windows(len(frames), size, "second", scale=FRAME_MS / 1000))


def _seconds(fields: Mapping[str, str], name: str) -> float | None:
    try:
        return float(fields[name].replace(",", ".")) if fields.get(name) else None
    except ValueError as error:
        raise haltwise.HaltwiseError(f"the {name} is {fields[name]!r}; it must be a number of seconds.") from error
