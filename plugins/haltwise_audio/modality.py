"""Reads audio into frames, and cuts it into stretches of time."""

import math
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, final

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torchaudio.functional import mask_along_axis

import haltwise
from haltwise_audio.decoding import AUDIO_SUFFIXES, Samples, audio_blocks, gather
from haltwise_audio.excerpts import EXCERPT_COLUMNS, excerpt_blocks
from haltwise_audio.features import FRAME_MS, LogMel, is_steady, resampled, standardise
from haltwise_audio.stretch import MAX_SECONDS
from haltwise_audio.windowing import overlapping

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWN_SECONDS = 20
_FITTED_CLIPS = 100
_QUIETEST_POWER = 1e-7  # As in the feature extractor of transformers.
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 2, 30


@final
class Audio(haltwise.Modality):
    """Audio files, and (array, sample rate) pairs."""

    default_encoder = "audio_conv"
    suffixes = AUDIO_SUFFIXES
    columns = ("audio", "audio_filepath", "audio_path", "wav")
    excerpt_columns = EXCERPT_COLUMNS
    adjustable = ("max_seconds", "window_seconds", "channel", "track")

    class Options(haltwise.Options):
        sample_rate_hz: int | None = Field(default=None, ge=4000, le=96_000, multiple_of=100)
        """Clips are resampled to this. By default 16,000, or 8,000 if the training clips have less than that."""
        channel: int | None = Field(default=None, ge=0)
        """Of several channels, the one to hear, from 0. By default they are averaged."""
        track: int | None = Field(default=None, ge=0)
        """Of a file's sound tracks, the one to hear, from 0. By default the one that a player would choose."""
        features: Literal["log_mel", "waveform"] = "log_mel"
        """The waveform is for wav2vec2. It has no bands, and of the augmentations only `time_mask` applies to it."""
        bands: int = Field(default=40, ge=1, le=128)
        """Mel bands in each 10 ms frame."""
        segment_ms: int | None = Field(default=160, ge=FRAME_MS, multiple_of=FRAME_MS)
        """The stretch that halts together; null halts the clip as a whole."""
        max_seconds: float = Field(default=60, gt=0, le=MAX_SECONDS)
        """Classification cuts a longer clip here, with a notice. Transcription refuses to train on one."""
        window_seconds: float | None = Field(default=None, ge=1, le=600)
        """Long recordings are transcribed in windows of this. By default as long as long training clips, up to 30."""
        centre: Literal["clip", "bands"] = "clip"
        """Subtract the clip's mean level, or each band's, which also hides the microphone."""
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

    @classmethod
    def recognises(cls, source: object) -> bool:
        is_pair = isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], str | int | float)
        return is_pair or super().recognises(source)

    def toy_sources(self) -> list[tuple[Samples, int]]:
        times = (np.arange(1600 + 700 * index, dtype=np.float32) / 8000 for index in range(8))
        return [(np.sin(time * (1 + time) * 1500 * (1 + index)), 8000) for index, time in enumerate(times)]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        probed = (self._head(source) for source in sources[:: 1 + len(sources) // _FITTED_CLIPS])
        rates_hz, seconds = zip(*((rate_hz, len(samples) / rate_hz) for samples, rate_hz in probed), strict=True)
        return {
            "sample_rate_hz": self.options.sample_rate_hz
            or (16_000 if statistics.median(rates_hz) >= 16_000 else 8000),
            "window_seconds": min(max(math.ceil(max(seconds)), _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._log_mel = LogMel(state["sample_rate_hz"], self.options.bands)
        self._is_standardised = state.get("is_standardised", True)
        self._window_s = self.options.window_seconds or state["window_seconds"]

    def encoder_options(self) -> dict[str, Any]:
        return {"bands": self.options.bands}

    def decode(self, source: Any) -> tuple[Samples, int]:
        return gather(self._blocks(source))

    def read(self, source: Any) -> haltwise.Sample:
        samples, rate_hz = self._head(source)
        limit = round(self.options.max_seconds * rate_hz)
        if len(samples) > limit:
            haltwise.notice(f"audio longer than {self.options.max_seconds:g} s is cut there. See modality.max_seconds.")
        return self._features(samples[:limit], rate_hz)

    def read_whole(self, source: Any) -> haltwise.Sample:
        samples, rate_hz = self._head(source)
        if len(samples) > self.options.max_seconds * rate_hz:
            raise haltwise.HaltwiseError(
                f"this clip is longer than the {self.options.max_seconds:g} s that training takes. Split it into rows "
                "with a start and an end, or raise modality.max_seconds."
            )
        return self._features(samples, rate_hz)

    def read_windows(self, source: Any) -> Iterator[haltwise.Sample]:
        for start_s, samples, rate_hz in overlapping(self._blocks(source), self._window_s):
            sample = self._features(samples, rate_hz)
            if start_s:  # In float32, the times of a day-long recording would be off by most of a frame.
                places = sample.segments.places.double() + start_s
                sample = replace(sample, segments=replace(sample.segments, places=places))
            yield sample

    def draw(self, source: Any, axes: "Axes") -> None:
        samples, rate_hz = gather(self._blocks(source), _DRAWN_SECONDS)
        logs = self._log_mel(_tensor(samples[: _DRAWN_SECONDS * rate_hz]), rate_hz)
        frames, seconds = standardise(logs, by_band=self.options.centre == "bands"), len(logs) * FRAME_MS / 1000
        axes.imshow(frames.T, "gray_r", origin="lower", aspect="auto", extent=(0, seconds, 0, 1))
        axes.set(xlabel="second", yticks=[])
        if len(samples) > _DRAWN_SECONDS * rate_hz:
            axes.set_xlabel(f"second; only the first {_DRAWN_SECONDS} are drawn")

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        options = self.options
        if options.features == "waveform":
            return replace(sample, values=self._masked(sample.values[None], 1000 / self._log_mel.sample_rate_hz)[0])
        bands = sample.values.T  # band, frame
        if options.stretch:
            length = max(1, round(bands.shape[1] * (1 + random.uniform(-options.stretch, options.stretch))))
            bands = F.interpolate(bands[None], length, mode="linear")[0]
        if options.warp:
            bands = _warp(bands, 1 + random.uniform(-options.warp, options.warp))
        for _ in range(2):
            if widest := round(options.band_mask * len(bands)):
                bands = mask_along_axis(bands, widest, 0.0, 0)
        return haltwise.Sample(self._masked(bands, FRAME_MS).T, self._segments(bands.shape[1]))

    def _masked(self, channels: torch.Tensor, place_ms: float) -> torch.Tensor:
        """Many short masks rather than one long one, which would hide whole words of a long clip."""
        masked = round(self.options.time_mask * channels.shape[1])
        count = math.ceil(masked * place_ms / (self.options.time_mask_ms or math.inf)) or bool(masked)
        for _ in range(count):
            channels = mask_along_axis(channels, masked // count, 0.0, 1)
        return channels

    def _blocks(self, source: Any) -> Iterator[tuple[Samples, int]]:
        blocks = partial(audio_blocks, channel=self.options.channel, track=self.options.track)
        return excerpt_blocks(source, blocks) if isinstance(source, haltwise.Excerpt) else blocks(source)

    def _head(self, source: Any) -> tuple[Samples, int]:
        """A clip, or enough of a long one to tell that it is past `max_seconds`."""
        return gather(self._blocks(source), self.options.max_seconds)

    def _features(self, samples: Samples, rate_hz: int) -> haltwise.Sample:
        if rate_hz != self._log_mel.sample_rate_hz:
            haltwise.notice(f"audio at another rate is resampled to the model's {self._log_mel.sample_rate_hz} Hz.")
        own_hz = self._log_mel.sample_rate_hz
        logs = self._log_mel(wave := resampled(_tensor(samples), rate_hz, own_hz), own_hz)
        if self.options.features == "waveform":
            wave = F.layer_norm(wave, wave.shape, eps=_QUIETEST_POWER) if self._is_standardised else wave
            whole, rest = divmod(len(wave), size := (self.options.segment_ms or 0) * own_hz // 1000 or len(wave))
            segments = haltwise.stretches([size] * whole + [rest] * bool(rest), "second", scale=1 / own_hz)
            return haltwise.Sample(wave, segments, is_blank=is_steady(logs))
        frames = standardise(logs, by_band=self.options.centre == "bands")
        return haltwise.Sample(frames, self._segments(len(frames)), is_blank=is_steady(logs))

    def _segments(self, frames: int) -> haltwise.Segments:
        size = self.options.segment_ms and self.options.segment_ms // FRAME_MS
        return haltwise.windows(frames, size, "second", scale=FRAME_MS / 1000)


def _tensor(samples: Samples) -> torch.Tensor:
    return torch.from_numpy(np.require(samples, requirements="W"))


def _warp(bands: torch.Tensor, factor: float) -> torch.Tensor:
    """Scale the frequency axis, as a longer or shorter vocal tract would."""
    places = (torch.arange(len(bands)) * factor).clamp(max=len(bands) - 1)
    return bands[places.floor().long()].lerp(bands[places.ceil().long()], places.frac()[:, None])
