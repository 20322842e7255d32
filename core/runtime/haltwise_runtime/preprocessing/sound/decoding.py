"""Turn an audio file, or an array with its rate, into mono samples."""

import math
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.numpyfiles import untensored
from haltwise_runtime.preprocessing.sound.files import file_blocks
from haltwise_runtime.preprocessing.sound.stretch import BLOCK_FRAMES, Block, Stretch

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".caf"),
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".weba", ".mka", ".webm", ".mp4", ".mov", ".mkv", ".3gp"),
)

Samples = NDArray[np.float32]

_MAX_CHANNELS = 64
_MAX_PEAK = 32  # Floats above this are unscaled integers, not a loud recording.
_CANCELLED = 0.2  # Two equally loud channels reach this at a correlation of -0.8.


def open_audio(source: object, **choices: Any) -> tuple[Samples, int]:
    """Mono float32 samples in -1..1, and their rate in hertz. The choices are those of `audio_blocks`."""
    return gather(audio_blocks(source, **choices))


def gather(blocks: Iterator[tuple[Samples, int]], beyond_s: float = math.inf) -> tuple[Samples, int]:
    """Join blocks, and read no further once they last longer than `beyond_s`."""
    kept, count = [], 0
    for block, rate_hz in blocks:
        kept.append(block)
        count += len(block)
        if count > beyond_s * rate_hz:
            break
    return (kept[-1] if len(kept[-1]) == count else np.concatenate(kept)), rate_hz


def audio_blocks(
    source: object,
    *,
    offset_s: float = 0.0,
    duration_s: float | None = None,
    channel: int | None = None,
    track: int | None = None,
) -> Iterator[tuple[Samples, int]]:
    """The audio a block at a time, each with the rate. There is at least one, which may be empty.

    `source` is a path, or a pair of an array or tensor and its rate. An array's shorter axis is its channels.
    """
    name = str(source) if isinstance(source, str | Path) else "The audio array"
    if not (0 <= offset_s < math.inf and 0 <= (duration_s or 0) < math.inf):
        raise HaltwiseError(f"{name}: a start and a duration must be seconds, zero or more.")
    stretch = Stretch(offset_s, duration_s)
    if isinstance(source, str | Path):
        blocks = file_blocks(Path(source), stretch, track)
    elif isinstance(source, tuple | list) and len(source) == 2:
        frames, rate_hz = _as_frames(source[0]), _as_rate(source[1])
        start, count = stretch.within(len(frames), rate_hz, name)
        frames = frames[start : start + count]
        blocks = (Block(frames[at : at + BLOCK_FRAMES], rate_hz) for at in range(0, max(count, 1), BLOCK_FRAMES))
    else:
        raise HaltwiseError(
            f"Cannot read audio from {type(source).__name__} alone. Give a path, or the samples with their sample "
            "rate, as in (array, 16000)."
        )
    return ((_mono(block, name, channel), block.rate_hz) for block in blocks)


def stated_seconds(source: Any) -> float | None:
    """How long some audio that has been opened before says that it is."""
    if not isinstance(source, str | Path):
        return len(_as_frames(source[0])) / _as_rate(source[1])
    from haltwise_runtime.preprocessing.sound.tracks import stated_duration

    return stated_duration(Path(source))


def _as_rate(rate: object) -> int:
    if not (isinstance(rate, numbers.Real) and float(rate) >= 1 and float(rate).is_integer()):
        raise HaltwiseError(f"The sample rate must be a whole number of hertz, such as 16000, not {rate!r}.")
    return int(float(rate))


def _as_frames(samples: object) -> NDArray[Any]:
    """An array of shape (frame, channel)."""
    if not isinstance(samples := untensored(samples), np.ndarray):
        raise HaltwiseError(
            f"The audio pair starts with {type(samples).__name__}. Give a NumPy array or a tensor first and its "
            "sample rate second, as in (array, 16000)."
        )
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MAX_CHANNELS):
        raise HaltwiseError(
            f"An array of shape {samples.shape} is not one clip. Give (samples,), (samples, channels) or "
            f"(channels, samples), with at most {_MAX_CHANNELS} channels."
        )
    if samples.ndim == 1 or samples.size == 0:
        return samples.reshape(samples.size, 1)
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _mono(block: Block, name: str, channel: int | None) -> Samples:
    frames = block.frames
    if frames.size == 0:
        return np.zeros(0, np.float32)
    if channel is not None and frames.shape[1] > 1:
        if channel >= frames.shape[1]:
            raise HaltwiseError(
                f"{name}: modality.channel is {channel}, but the channels are 0 to {frames.shape[1] - 1}."
            )
        frames = frames[:, channel, None]
    if frames.dtype.kind in "iu" and frames.dtype.itemsize <= 4:
        full_scale = 2 ** (8 * frames.dtype.itemsize - 1)
        frames = frames.astype(np.float32) / full_scale - (frames.dtype.kind == "u")  # Unsigned PCM rests at mid-range.
    elif frames.dtype.kind != "f":
        raise HaltwiseError(
            f"{name}: {frames.dtype} samples have no agreed range. Convert them to int16, int32 or floats in -1..1."
        )
    peak = max(-float(frames.min()), float(frames.max()))
    if not math.isfinite(peak):
        raise HaltwiseError(f"{name}: holds NaN or infinite samples. Check the step that produced it.")
    if peak > _MAX_PEAK:
        raise HaltwiseError(
            f"{name}: float samples must lie in -1..1, but these reach {peak:g}. Divide 16-bit values by 32768."
        )
    if peak > 1:
        if not block.is_lossy:  # A lossy codec overshoots on any loud recording.
            notice("Audio samples outside -1..1 were clipped. Scale the audio down to keep its peaks.")
        frames = frames.clip(-1, 1)
    if frames.shape[1] == 1:
        return np.ascontiguousarray(frames[:, 0], dtype=np.float32)
    notice(f"Audio with {frames.shape[1]} channels was averaged to mono. modality.channel picks one, from 0.")
    return np.asarray(_in_phase(frames).mean(axis=1, dtype=np.float32))


def _in_phase(frames: NDArray[Any]) -> NDArray[Any]:
    """Turn over the channels that would cancel the others, as a cable that is wired backwards makes them."""
    channels = np.array(frames.T, np.float32, order="C")
    channels -= channels.mean(axis=1, keepdims=True)
    products = channels @ channels.T
    if products.sum() >= _CANCELLED * products.trace():  # Unrelated channels give the trace itself.
        return frames
    notice("A channel is in opposite phase, and would cancel the sound. It was inverted before averaging.")
    powers = products.diagonal()
    first_loud = np.argmax(powers >= powers.max() / 2)
    return np.where(products[first_loud] < 0, -frames, frames)
