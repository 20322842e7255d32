"""Turn an audio file, or an array with its rate, into mono samples."""

import math
import numbers
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, final

import numpy as np
import soundfile
from numpy.typing import NDArray

import haltwise
from haltwise_audio.containers import cut_short, inspect_container

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
MAX_SECONDS = 24 * 3600  # Of the stretch that is read, so an offset and a duration reach into longer files.

Samples = NDArray[np.float32]

_MAX_CHANNELS = 64
_MAX_PEAK = 32  # Floats above this are unscaled integers, not a loud recording.
_DURATION_SLACK_S = 0.1  # Manifests round their durations.
_WARM_UP_S = 0.5  # Opus and MP3 decode a frame from the ones before it.
_BLOCK_FRAMES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1  # What libsndfile reports for a streamed FLAC.


def open_audio(source: object, *, offset_s: float = 0.0, duration_s: float | None = None) -> tuple[Samples, int]:
    """Mono float32 samples in -1..1, and their rate in hertz."""
    return gather(audio_blocks(source, offset_s=offset_s, duration_s=duration_s))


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
    source: object, *, offset_s: float = 0.0, duration_s: float | None = None
) -> Iterator[tuple[Samples, int]]:
    """The audio a block at a time, each with the rate. There is at least one, which may be empty.

    `source` is a path, or a pair of an array or tensor and its rate. An array's shorter axis is its channels.
    """
    name = str(source) if isinstance(source, str | Path) else "The audio array"
    if not (0 <= offset_s < math.inf and 0 <= (duration_s or 0) < math.inf):
        raise haltwise.HaltwiseError(
            f"{name}: offset and duration must be seconds, zero or more, but are {offset_s} and {duration_s}."
        )
    if isinstance(source, str | Path):
        return _file_blocks(Path(source), offset_s, duration_s)
    if not (isinstance(source, tuple | list) and len(source) == 2):
        raise haltwise.HaltwiseError(
            f"Cannot read audio from {type(source).__name__} alone. Give a path, or the samples with their sample "
            "rate, as in (array, 16000)."
        )
    frames, rate_hz = _as_frames(source[0]), _as_rate(source[1])
    start, count = _stretch(len(frames), rate_hz, offset_s, duration_s, name)
    frames = frames[start : start + count]
    starts = range(0, max(count, 1), _BLOCK_FRAMES)
    return ((_mono(frames[first : first + _BLOCK_FRAMES], name), rate_hz) for first in starts)


def _stretch(length: int, rate_hz: int, offset_s: float, duration_s: float | None, name: str) -> tuple[int, int]:
    """The first frame to read, and how many."""
    start = round(offset_s * rate_hz)
    if start and start >= length:
        raise haltwise.HaltwiseError(
            f"{name}: the offset {offset_s:g} s is past the end, at {length / rate_hz:g} s. Give offsets in seconds."
        )
    count = length - start
    if duration_s is not None:
        if duration_s > count / rate_hz + _DURATION_SLACK_S:
            haltwise.notice("A duration runs past the end of its audio, which was read to the end.")
        count = min(count, round(duration_s * rate_hz))
    if count > MAX_SECONDS * rate_hz:
        raise haltwise.HaltwiseError(
            f"{name}: is longer than the limit of {MAX_SECONDS // 3600} hours. "
            "Split it, or give an offset and a duration."
        )
    return start, count


def _as_rate(rate: object) -> int:
    if not (isinstance(rate, numbers.Real) and float(rate) >= 1 and float(rate).is_integer()):
        raise haltwise.HaltwiseError(f"The sample rate must be a whole number of hertz, such as 16000, not {rate!r}.")
    return int(float(rate))


def _as_frames(samples: object) -> NDArray[Any]:
    """An array of shape (frame, channel)."""
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if torch is not None and isinstance(samples, torch.Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    if not isinstance(samples, np.ndarray):
        raise haltwise.HaltwiseError(
            f"The audio pair starts with {type(samples).__name__}. Give a NumPy array or a tensor first and its "
            "sample rate second, as in (array, 16000)."
        )
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MAX_CHANNELS):
        raise haltwise.HaltwiseError(
            f"An array of shape {samples.shape} is not one clip. Give (samples,), (samples, channels) or "
            f"(channels, samples), with at most {_MAX_CHANNELS} channels."
        )
    if samples.ndim == 1 or samples.size == 0:
        return samples.reshape(samples.size, 1)
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _mono(frames: NDArray[Any], name: str, *, is_lossy: bool = False) -> Samples:
    if frames.size == 0:
        return np.zeros(0, np.float32)
    if frames.dtype.kind in "iu" and frames.dtype.itemsize <= 4:
        full_scale = 2 ** (8 * frames.dtype.itemsize - 1)
        frames = frames.astype(np.float32) / full_scale - (frames.dtype.kind == "u")  # Unsigned PCM rests at mid-range.
    elif frames.dtype.kind != "f":
        raise haltwise.HaltwiseError(
            f"{name}: {frames.dtype} samples have no agreed range. Convert them to int16, int32 or floats in -1..1."
        )
    peak = max(-float(frames.min()), float(frames.max()))
    if not math.isfinite(peak):
        raise haltwise.HaltwiseError(f"{name}: holds NaN or infinite samples. Check the step that produced it.")
    if peak > _MAX_PEAK:
        raise haltwise.HaltwiseError(
            f"{name}: float samples must lie in -1..1, but these reach {peak:g}. Divide 16-bit values by 32768."
        )
    if peak > 1:
        if not is_lossy:  # A lossy codec overshoots on any loud recording.
            haltwise.notice("Audio samples outside -1..1 were clipped. Scale the audio down to keep its peaks.")
        frames = frames.clip(-1, 1)
    if frames.shape[1] == 1:
        return np.ascontiguousarray(frames[:, 0], dtype=np.float32)
    haltwise.notice("Audio with several channels was averaged to mono.")
    return np.asarray(frames.mean(axis=1, dtype=np.float32))


@final
class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Stop soundfile from seeking after each read, which restarts a lossy decoder and fails on a streamed FLAC."""
        return False


def _file_blocks(path: Path, offset_s: float, duration_s: float | None) -> Iterator[tuple[Samples, int]]:
    try:
        with path.open("rb") as file:
            mended = inspect_container(file, path)
            # By descriptor, libsndfile goes by the content alone and reads without calling back into Python.
            with path.open("rb", buffering=0) as raw, _Decoder(mended or raw.fileno(), closefd=False) as decoder:
                is_mended_mp3 = mended is not None and decoder.format == "MP3"
                read = _read_stream if is_mended_mp3 or decoder.frames == _UNKNOWN_LENGTH else _read_stretch
                yield np.zeros(0, np.float32), decoder.samplerate
                yield from ((block, decoder.samplerate) for block in read(decoder, offset_s, duration_s, path))
    except FileNotFoundError as error:
        raise haltwise.HaltwiseError(f"{path}: no such audio file. Check the path.") from error
    except OSError as error:
        raise haltwise.HaltwiseError(f"{path}: cannot be read ({error.strerror}). Give a readable file.") from error
    except soundfile.LibsndfileError as error:
        raise haltwise.HaltwiseError(
            f"{path}: is corrupt, cut short, or not WAV, FLAC, Ogg, Opus, MP3 or AIFF audio. Replace or convert it."
        ) from error


def _read_stretch(decoder: _Decoder, offset_s: float, duration_s: float | None, path: Path) -> Iterator[Samples]:
    sizes = re.search(r"(?:SSND|Riff size) *: (\d+) \(should be (\d+)\)", decoder.extra_info)
    if sizes and int(sizes[1]) > int(sizes[2]):
        raise cut_short(path)  # For AIFF and RF64, libsndfile only logs it.
    start, count = _stretch(decoder.frames, decoder.samplerate, offset_s, duration_s, str(path))
    warm_up = min(start, round(_WARM_UP_S * decoder.samplerate))
    if start > warm_up:
        decoder.seek(start - warm_up)
    _skip(decoder, warm_up)
    if (yield from _decode(decoder, count, path)) < count:
        raise cut_short(path)


def _read_stream(decoder: _Decoder, offset_s: float, duration_s: float | None, path: Path) -> Iterator[Samples]:
    """Without a length in the header, only decoding finds the end."""
    rate_hz = decoder.samplerate
    length = _skip(decoder, round(offset_s * rate_hz))
    wanted_s = min(math.inf if duration_s is None else duration_s, MAX_SECONDS + 1)
    length += yield from _decode(decoder, round(wanted_s * rate_hz), path)
    _stretch(length + _skip(decoder, 1), rate_hz, offset_s, duration_s, str(path))


def _skip(decoder: _Decoder, count: int) -> int:
    skipped = 0
    while block := len(decoder.read(min(_BLOCK_FRAMES, count - skipped), dtype="float32")):
        skipped += block
    return skipped


def _decode(decoder: _Decoder, count: int, path: Path) -> Generator[Samples, None, int]:
    """Up to `count` frames, mixed down block by block. Returns how many there were."""
    done = 0
    while len(block := decoder.read(min(count - done, _BLOCK_FRAMES), dtype="float32", always_2d=True)):
        yield _mono(block, str(path), is_lossy=decoder.format in ("OGG", "MP3"))
        done += len(block)
    return done
