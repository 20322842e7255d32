"""Catches the damaged and unusual files that libsndfile would read short without a word."""

import io
from pathlib import Path
from typing import BinaryIO

import haltwise

_MAX_OGG_PAGE_BYTES = 65_307


def inspect_container(file: BinaryIO, path: Path) -> io.BytesIO | None:
    """Refuse a file that has lost audio. Returns a mended copy where only its header is at fault."""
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
            raise cut_short(path)
        return None
    start, declared = file.tell(), int.from_bytes(chunk[4:], "little")
    # A recorder that writes to a pipe cannot go back to fill in the length. It leaves zero, or about 2 or 4 GiB.
    if declared == 0 and size > start and riff_bytes + 8 != size:
        file.seek(0)
        content = file.read()
        return io.BytesIO(content[: start - 4] + b"\xff\xff\xff\xff" + content[start:])
    is_placeholder = min(abs(declared - 2**31), 2**32 - declared) <= 2**17
    if start + declared > size and not is_placeholder:
        raise cut_short(path)
    return None


def _inspect_ogg(file: BinaryIO, size: int, path: Path) -> None:
    file.seek(0)
    first_page = file.read(27)
    file.seek(max(0, size - _MAX_OGG_PAGE_BYTES))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise cut_short(path)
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


def cut_short(path: Path) -> haltwise.HaltwiseError:
    return haltwise.HaltwiseError(f"{path}: is cut short: it holds less audio than it declares. Copy it again.")
