"""Whisper's frames, and which stretches of them are idle. The recipe is that of Radford et al. (2022)."""

import math
from typing import Any, final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from haltwise_runtime.preprocessing.sound.decoding import Samples
from haltwise_runtime.preprocessing.sound.features import FRAME_MS, BandPower, Frames, is_steady, triangles
from haltwise_runtime.samples import Sample, Segments, shifted

RATE_HZ, WINDOW_S = 16_000, 30
WINDOW_FRAMES = WINDOW_S * 1000 // FRAME_MS
PADDING_FRAMES = 4
"""A sample ends in so many frames of silence, from which the encoder makes all that are missing to 30 s."""
_SIZE, _HOP = 400, 160
_REACH = 2  # The frames on each side that the encoder's convolutions read.
_LEAST_POWER, _DECADES = 1e-10, 8
_NATS = 4 * math.log(10)  # In one unit of a frame.
_MARGIN_FRAMES = 12  # Words fade in and out.
_OPENING_FRAMES = 48  # Attention rests on the first tokens whatever they hold, so none of them can stand for others.
_SHORTEST_HALVED = 600
_EVEN_DB = 10  # A pause so far below the speech scores a half.


@final
class WhisperFrames:
    def __init__(self, bands: int) -> None:
        corners_hz = _slaney_hz(np.linspace(0, 15 + 27 * math.log(RATE_HZ / 2000, 6.4), bands + 2))
        filters = triangles(np.linspace(0, RATE_HZ / 2, _SIZE // 2 + 1), corners_hz)
        areas = (corners_hz[2:] - corners_hz[:-2])[:, None] / 2
        self._power = BandPower(np.hanning(_SIZE + 1)[:-1], _HOP, filters / areas)

    def __call__(self, samples: Samples) -> Frames:
        """Those that hear anything of at most 30 s."""
        padded = np.pad(samples, (0, _SIZE + _HOP))[: WINDOW_S * RATE_HZ]
        count = min(math.ceil((len(samples) + _SIZE // 2) / _HOP), WINDOW_FRAMES)
        logs = np.log10(self._power(np.pad(padded, _SIZE // 2, "reflect"))[:count].clip(min=_LEAST_POWER))
        frames: Frames = logs.clip(min=logs.max() - _DECADES) / 4 + 1
        return frames


def _slaney_hz(mels: NDArray[Any]) -> NDArray[Any]:
    """Slaney's scale is linear up to 1 kHz, and logarithmic above."""
    return np.asarray(np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27)))


def as_window(frames: Frames, seconds: float, segment_frames: int | None) -> Sample:
    """With a last segment, just past the end, for the padding."""
    heard = min(len(frames) + len(frames) % 2 + _REACH, WINDOW_FRAMES)
    length = min(heard + PADDING_FRAMES, WINDOW_FRAMES)
    silence = max(frames.max() - _DECADES / 4, math.log10(_LEAST_POWER) / 4 + 1)
    values = np.pad(frames, ((0, length - len(frames)), (0, 0)), constant_values=silence)
    starts = np.arange(0, max(math.ceil(seconds * 1000 / FRAME_MS) - 1, 1), segment_frames or length)
    edges = np.append(starts * FRAME_MS / 1000, seconds)
    is_blank = is_steady(frames[: -_REACH or None] * np.float32(_NATS))
    idle = np.ones(len(starts)) if is_blank else _pauses(frames, starts)
    if length - heard == PADDING_FRAMES:
        starts, idle = np.append(starts, heard), np.append(idle, np.float64(1))
        edges = np.append(edges, seconds + PADDING_FRAMES * FRAME_MS / 1000)
    ids = np.arange(len(starts), dtype=np.int32).repeat(np.diff(starts, append=length))
    places = sliding_window_view(edges, 2).astype(np.float32)
    return Sample(values, Segments(ids, places, "second", idle=idle.astype(np.float32)), is_blank)


def halves(window: Sample, segment_frames: int | None) -> list[Sample]:
    """Cut where the middle half is quietest. A short one is not cut."""
    frames, (start, _) = np.asarray(window.values)[: heard_frames(window)], window.segments._span
    if len(frames) < _SHORTEST_HALVED:
        return []
    first, weights = len(frames) // 4, np.hanning(2 * _MARGIN_FRAMES + 1)
    cut = first + _MARGIN_FRAMES + int(np.convolve(_power(frames[first:-first]), weights, "valid").argmin())
    parts = (frames[:cut], start), (frames[cut:], start + cut * FRAME_MS / 1000)
    return [shifted(as_window(each, len(each) * FRAME_MS / 1000, segment_frames), by) for each, by in parts]


def _power(frames: Frames) -> NDArray[Any]:
    return np.asarray(np.exp(frames * np.float32(_NATS)).sum(axis=1))


def heard_frames(sample: Sample) -> int:
    """How many of a window's frames come before its padding."""
    return len(sample.values) - (PADDING_FRAMES + _REACH) * (len(sample.values) < WINDOW_FRAMES)


def _pauses(frames: Frames, starts: NDArray[Any]) -> NDArray[Any]:
    """From 0 to 1 for each segment, by how far it and its margins lie below the window's loud frames."""
    levels = 10 * np.log10(_power(frames))
    nearby = sliding_window_view(np.pad(levels, _MARGIN_FRAMES, "edge"), 2 * _MARGIN_FRAMES + 1).max(axis=1)
    below = (np.percentile(levels, 95) - np.maximum.reduceat(nearby, starts)).clip(0, 10 * _DECADES)
    return np.asarray(below / (below + _EVEN_DB) * (starts >= _OPENING_FRAMES))
