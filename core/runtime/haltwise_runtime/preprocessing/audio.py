"""Reads audio into frames, and cuts it into stretches of time."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, final

import numpy as np
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Excerpt
from haltwise_runtime.preprocessing.base import Preprocessor
from haltwise_runtime.preprocessing.sound.decoding import AUDIO_SUFFIXES, Samples, audio_blocks, gather, stated_seconds
from haltwise_runtime.preprocessing.sound.excerpts import excerpt_blocks
from haltwise_runtime.preprocessing.sound.features import FRAME_MS, LogMel, is_steady, standardise
from haltwise_runtime.preprocessing.sound.resampling import resampled
from haltwise_runtime.preprocessing.sound.stretch import MAX_SECONDS
from haltwise_runtime.preprocessing.sound.whisper import RATE_HZ, WINDOW_S, WhisperFrames, as_window, halves
from haltwise_runtime.preprocessing.sound.windowing import between_pauses, overlapping
from haltwise_runtime.samples import Sample, shifted, stretches, windows

_QUIETEST_POWER = 1e-7  # As in the feature extractor of transformers.


@final
class AudioPreprocessor(Preprocessor):
    suffixes = AUDIO_SUFFIXES
    adjustable = ("max_seconds", "window_seconds", "channel", "track")

    class Options(base.Options):
        channel: int | None = Field(default=None, ge=0)
        """Of several channels, the one to hear, from 0. By default they are averaged."""
        track: int | None = Field(default=None, ge=0)
        """Of a file's sound tracks, the one to hear, from 0. By default the one that a player would choose."""
        features: Literal["log_mel", "waveform", "whisper"] = "log_mel"
        """The waveform is for wav2vec2, and is augmented only by `time_mask`. Whisper's frames hold at most 30 s."""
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

    options: Options

    def restore(self, state: Mapping[str, Any]) -> None:
        self.log_mel = LogMel(
            RATE_HZ if self.options.features == "whisper" else state["sample_rate_hz"], self.options.bands
        )
        self._is_standardised = state.get("is_standardised", True)
        self._window_s = self.options.window_seconds or state["window_seconds"]
        self._longest_s, self._whisper = self.options.max_seconds, None
        if self.options.features == "whisper":
            self._whisper = WhisperFrames(self.options.bands)
            self._window_s, self._longest_s = min(self._window_s, WINDOW_S), min(self._longest_s, WINDOW_S)

    def decode(self, source: Any) -> tuple[Samples, int]:
        return gather(self.blocks(source))

    def _extent(self, source: Any) -> float | None:
        return None if isinstance(source, Excerpt) else stated_seconds(source)

    def read(self, source: Any) -> Sample:
        samples, rate_hz = self.head(source)
        limit = round(self._longest_s * rate_hz)
        if len(samples) > limit:
            notice(f"audio longer than {self._longest_s:g} s is cut there. See modality.max_seconds.")
        return self._features(samples[:limit], rate_hz)

    def read_whole(self, source: Any) -> Sample:
        samples, rate_hz = self.head(source)
        if len(samples) > self._longest_s * rate_hz:
            raise HaltwiseError(
                f"this clip is longer than the {self._longest_s:g} s that training takes. Split it into rows with a "
                f"start and an end{'' if self._whisper else ', or raise modality.max_seconds'}."
            )
        return self._features(samples, rate_hz)

    def read_windows(self, source: Any) -> Iterator[Sample]:
        cut = between_pauses if self._whisper else overlapping
        for start_s, samples, rate_hz in cut(self.blocks(source), self._window_s):
            yield shifted(self._features(samples, rate_hz), start_s)

    def _in_halves(self, window: Sample) -> list[Sample]:
        return halves(window, self.segment_frames) if self._whisper else []

    def blocks(self, source: Any) -> Iterator[tuple[Samples, int]]:
        blocks = partial(audio_blocks, channel=self.options.channel, track=self.options.track)
        return excerpt_blocks(source, blocks) if isinstance(source, Excerpt) else blocks(source)

    def head(self, source: Any) -> tuple[Samples, int]:
        """A clip, or enough of a long one to tell that it is past `max_seconds`."""
        return gather(self.blocks(source), self.options.max_seconds)

    @property
    def segment_frames(self) -> int | None:
        return self.options.segment_ms and self.options.segment_ms // FRAME_MS

    def _features(self, samples: Samples, rate_hz: int) -> Sample:
        if rate_hz != self.log_mel.sample_rate_hz:
            notice(f"audio at another rate is resampled to the model's {self.log_mel.sample_rate_hz} Hz.")
        own_hz = self.log_mel.sample_rate_hz
        wave, span = resampled(samples, rate_hz, own_hz), self.segment_frames
        if self._whisper:
            return as_window(self._whisper(wave), len(samples) / rate_hz, span)
        logs = self.log_mel(wave, own_hz)
        if self.options.features == "waveform":
            wave = (
                (wave - wave.mean()) / np.sqrt(wave.var() + _QUIETEST_POWER) if self._is_standardised else wave.copy()
            )
            whole, rest = divmod(len(wave), size := (self.options.segment_ms or 0) * own_hz // 1000 or len(wave))
            segments = stretches([size] * whole + [rest] * bool(rest), "second", scale=1 / own_hz)
            return Sample(wave, segments, is_blank=is_steady(logs))
        frames = standardise(logs, by_band=self.options.centre == "bands")
        return Sample(frames, windows(len(frames), span, "second", scale=FRAME_MS / 1000), is_blank=is_steady(logs))
