"""Turn an audio file, or an array with its rate, into mono samples."""

import io
import math
import numbers
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO, final

import numpy as np
import soundfile
from numpy.typing import NDArray

import haltwise

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
MAX_SECONDS = 2 * 3600  # Of the stretch that is read, so an offset and a duration reach into longer files.

Samples = NDArray[np.float32]

_MAX_CHANNELS = 64
_MAX_PEAK = 32  # Floats above this are unscaled integers, not a loud recording.
_DURATION_SLACK_S = 0.1  # Manifests round their durations.
_WARM_UP_S = 0.5  # Opus and MP3 decode a frame from the ones before it.
_BLOCK_FRAMES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1  # What libsndfile reports for a streamed FLAC.
_MAX_OGG_PAGE_BYTES = 65_307


def open_audio(source: object, *, offset_s: float = 0.0, duration_s: float | None = None) -> tuple[Samples, int]:
    """Mono float32 samples in -1..1, and their rate in hertz.

    `source` is a path, or a pair of an array or tensor and its rate. An array's shorter axis is its channels.
    """
    name = str(source) if isinstance(source, str | Path) else "The audio array"
    if not (0 <= offset_s < math.inf and 0 <= (duration_s or 0) < math.inf):
        raise haltwise.HaltwiseError(
            f"{name}: offset and duration must be seconds, zero or more, but are {offset_s} and {duration_s}."
        )
    if isinstance(source, str | Path):
        return _from_file(Path(source), offset_s, duration_s)
    if not (isinstance(source, tuple | list) and len(source) == 2):
        raise haltwise.HaltwiseError(
            f"Cannot read audio from {type(source).__name__} alone. Give a path, or the samples with their sample "
            "rate, as in (array, 16000)."
        )
    frames, rate_hz = _as_frames(source[0]), _as_rate(source[1])
    start, count = _stretch(len(frames), rate_hz, offset_s, duration_s, name)
    return _mono(frames[start : start + count], name), rate_hz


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
            f"{name}: is longer than the limit of {MAX_SECONDS} s. Split it, or give an offset and a duration."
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


def _from_file(path: Path, offset_s: float, duration_s: float | None) -> tuple[Samples, int]:
    try:
        with path.open("rb") as file:
            mended = _inspect_container(file, path)
            # By descriptor, libsndfile goes by the content alone and reads without calling back into Python.
            with path.open("rb", buffering=0) as raw, _Decoder(mended or raw.fileno(), closefd=False) as decoder:
                is_mended_mp3 = mended is not None and decoder.format == "MP3"
                read = _read_stream if is_mended_mp3 or decoder.frames == _UNKNOWN_LENGTH else _read_stretch
                return read(decoder, offset_s, duration_s, path), decoder.samplerate
    except FileNotFoundError as error:
        raise haltwise.HaltwiseError(f"{path}: no such audio file. Check the path.") from error
    except OSError as error:
        raise haltwise.HaltwiseError(f"{path}: cannot be read ({error.strerror}). Give a readable file.") from error
    except soundfile.LibsndfileError as error:
        raise haltwise.HaltwiseError(
            f"{path}: is corrupt, cut short, or not WAV, FLAC, Ogg, Opus, MP3 or AIFF audio. Replace or convert it."
        ) from error


def _read_stretch(decoder: _Decoder, offset_s: float, duration_s: float | None, path: Path) -> Samples:
    sizes = re.search(r"(?:SSND|Riff size) *: (\d+) \(should be (\d+)\)", decoder.extra_info)
    if sizes and int(sizes[1]) > int(sizes[2]):
        raise _cut_short(path)  # For AIFF and RF64, libsndfile only logs it.
    start, count = _stretch(decoder.frames, decoder.samplerate, offset_s, duration_s, str(path))
    warm_up = min(start, round(_WARM_UP_S * decoder.samplerate))
    if start > warm_up:
        decoder.seek(start - warm_up)
    samples = _decode(decoder, warm_up + count, path)[warm_up:]
    if len(samples) < count:
        raise _cut_short(path)
    return samples


def _read_stream(decoder: _Decoder, offset_s: float, duration_s: float | None, path: Path) -> Samples:
    """Without a length in the header, only decoding finds the end."""
    rate_hz = decoder.samplerate
    skipped, to_skip = 0, round(offset_s * rate_hz)
    while block := len(decoder.read(min(_BLOCK_FRAMES, to_skip - skipped), dtype="float32")):
        skipped += block
    wanted_s = MAX_SECONDS + 1 if duration_s is None else min(duration_s, MAX_SECONDS) + 1
    samples = _decode(decoder, round(wanted_s * rate_hz), path)
    _, count = _stretch(skipped + len(samples), rate_hz, offset_s, duration_s, str(path))
    return samples[:count]


def _decode(decoder: _Decoder, count: int, path: Path) -> Samples:
    """Up to `count` frames, mixed down block by block so that a long file's channels never fill memory."""
    blocks = [np.zeros(0, np.float32)]
    while len(block := decoder.read(min(count, _BLOCK_FRAMES), dtype="float32", always_2d=True)):
        blocks.append(_mono(block, str(path), is_lossy=decoder.format in ("OGG", "MP3")))
        count -= len(block)
    return np.concatenate(blocks)


def _inspect_container(file: BinaryIO, path: Path) -> io.BytesIO | None:
    """Catch what libsndfile would read short without a word. Returns a mended copy where the audio is all there."""
    head = file.read(12)
    size = file.seek(0, io.SEEK_END)
    if head[4:8] == b"ftyp" or head.startswith(b"\x1a\x45\xdf\xa3"):
        raise haltwise.HaltwiseError(
            f"{path}: M4A, MP4 and WebM audio cannot be read. Convert it, as with: ffmpeg -i {path.name} clip.flac"
        )
    if head.startswith(b"RIFF") and head[8:] == b"WAVE":
        return _inspect_wav(file, size, int.from_bytes(head[4:8], "little"), path)
    if head.startswith(b"OggS"):
        _inspect_ogg(file, size, path)
        return None
    return _inspect_mp3(file, size)


def _inspect_wav(file: BinaryIO, size: int, riff_bytes: int, path: Path) -> io.BytesIO | None:
    file.seek(12)
    while len(chunk := file.read(8)) == 8 and not chunk.startswith(b"data"):
        chunk_bytes = int.from_bytes(chunk[4:], "little")
        file.seek(chunk_bytes + chunk_bytes % 2, io.SEEK_CUR)
    if len(chunk) < 8:
        if chunk.startswith(b"data"):
            raise _cut_short(path)
        return None
    start, declared = file.tell(), int.from_bytes(chunk[4:], "little")
    # A recorder that writes to a pipe cannot go back to fill in the length. It leaves zero, or about 2 or 4 GiB.
    if declared == 0 and size > start and riff_bytes + 8 != size:
        file.seek(0)
        content = file.read()
        return io.BytesIO(content[: start - 4] + b"\xff\xff\xff\xff" + content[start:])
    is_placeholder = min(abs(declared - 2**31), 2**32 - declared) <= 2**17
    if start + declared > size and not is_placeholder:
        raise _cut_short(path)
    return None


def _inspect_ogg(file: BinaryIO, size: int, path: Path) -> None:
    file.seek(0)
    first_page = file.read(27)
    file.seek(max(0, size - _MAX_OGG_PAGE_BYTES))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise _cut_short(path)
    if page[14:18] != first_page[14:18]:  # Serial numbers. libsndfile stops after the first stream.
        raise haltwise.HaltwiseError(f"{path}: is damaged, or joins several Ogg streams. Convert it to FLAC or WAV.")
    if not page[5] & 4:  # Recordings of live streams lack the mark too, so this is no proof of damage.
        haltwise.notice("An Ogg file has no end-of-stream mark, so it may be cut short. It was read as far as it goes.")


def _inspect_mp3(file: BinaryIO, size: int) -> io.BytesIO | None:
    """With no Xing frame, libsndfile guesses the length from the first bit rate and stops there. Give it a high one."""
    file.seek(0)
    start = 0
    while (tag := file.read(10)).startswith(b"ID3"):
        start = file.seek(sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:]))), io.SEEK_CUR)
    file.seek(start)
    lead = file.read(8192)
    padding = len(lead) - len(lead.lstrip(b"\0"))  # Some taggers leave zeros here, which libsndfile cannot see past.
    file.seek(start + padding)
    frame = file.read(48)
    is_layer_3 = len(frame) == 48 and frame[0] == 0xFF and frame[1] & 0xE6 == 0xE2
    if not is_layer_3:
        return None
    if b"Xing" in frame or b"Info" in frame:
        return io.BytesIO(frame + file.read()) if padding else None
    version, rate_index, is_mono = frame[1] >> 3 & 3, frame[2] >> 2 & 3, frame[3] >> 6 == 3
    if version == 1 or rate_index == 3:  # Reserved values.
        return None
    rate_hz = (44_100, 48_000, 32_000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    # Bit-rate index 9 is 128 kbit/s in MPEG-1 (version 3), and 80 kbit/s in the half-size frames of the others.
    frame_bytes = (144 * 128_000 if version == 3 else 72 * 80_000) // rate_hz
    side_bytes = (17 if is_mono else 32) if version == 3 else (9 if is_mono else 17)
    header = bytes([0xFF, frame[1] | 1, 9 << 4 | rate_index << 2, frame[3]])
    xing = header + bytes(side_bytes) + b"Xing\0\0\0\1" + (size // 24 + 1).to_bytes(4)  # No frame is under 24 bytes.
    return io.BytesIO(xing.ljust(frame_bytes, b"\0") + frame + file.read())


def _cut_short(path: Path) -> haltwise.HaltwiseError:
    return haltwise.HaltwiseError(f"{path}: is cut short: it holds less audio than it declares. Copy it again.")
