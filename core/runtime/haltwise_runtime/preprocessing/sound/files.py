"""Reads a stretch of a sound file, a block at a time.

libsndfile reads PCM, FLAC and Ogg: it opens them several times faster, and keeps the rate at which Opus was recorded.
The other files go to FFmpeg.
"""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, final

import soundfile

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.preprocessing.sound.stretch import BLOCK_FRAMES, Block, Stretch, cut_short

_WARM_UP_S = 0.5  # Opus decodes a frame from the ones before it.
_UNKNOWN_LENGTH = 2**63 - 1  # What libsndfile reports for a streamed FLAC.
_MAX_OGG_PAGE_BYTES = 65_307
_TAG_BYTES = 1024  # So much may follow the sound without a notice.
_MPEG_OPENINGS = (b"ID3", b"\xff", b"\0")  # libsndfile would guess their length, and stop there.
_SIGNATURE = re.compile(rb"fLaC\0\0\0\x22|OggS\0\x02\0{8}|....ftyp....|WAVEfmt |AIF[FC](?:COMM|FVER)", re.DOTALL)


@final
class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Stop soundfile from seeking after each read, which restarts a lossy decoder."""
        return False


def file_blocks(path: Path, stretch: Stretch, track: int | None) -> Iterator[Block]:
    """There is at least one block. Both libraries get a descriptor and no name, so they go by the content alone."""
    try:
        with path.open("rb", buffering=0) as file:
            head, status = file.read(16), os.fstat(file.fileno())
            is_joined = functools.partial(_repeats_its_signature, path, head, status.st_size, status.st_mtime_ns)
            if decoder := None if track or head.startswith(_MPEG_OPENINGS) else _open(file, status.st_size):
                with decoder:
                    stretch.check_limit(decoder.frames / decoder.samplerate, path)
                    if decoder.format not in ("OGG", "FLAC") or not is_joined():
                        _check_length(decoder, path, status.st_size)
                        start, count = stretch.within(decoder.frames, decoder.samplerate, path)
                        yield from _decode(decoder, start, count, path)
                        return
            from haltwise_runtime.preprocessing.sound.tracks import track_blocks  # Most runs never load FFmpeg.

            if is_joined() and not head.startswith((b"OggS", b"fLaC")):
                raise HaltwiseError(f"{path}: is several files joined end to end. Give each on its own.")
            yield from track_blocks(file, path, stretch, track, may_seek=not is_joined())
    except FileNotFoundError as error:
        raise HaltwiseError(f"{path}: no such audio file. Check the path.") from error
    except OSError as error:
        raise HaltwiseError(f"{path}: cannot be read ({error.strerror}). Give a readable file.") from error
    except soundfile.LibsndfileError as error:
        raise HaltwiseError(f"{path}: is corrupt or cut short. Copy it again.") from error


def _open(file: BinaryIO, size: int) -> _Decoder | None:
    """`None` for a format that libsndfile lacks, and for a header that does not give the length."""
    file.seek(0)
    try:
        decoder = _Decoder(os.dup(file.fileno()))  # It closes the descriptor when it fails, whatever it is told.
    except soundfile.LibsndfileError:
        return None
    # A recorder that writes to a pipe, or is switched off, cannot go back to fill in the length.
    is_unfinished = (
        decoder.format.startswith("WAV") and not decoder.frames and f": {size - 8}\n" not in decoder.extra_info
    )
    if is_unfinished or decoder.frames == _UNKNOWN_LENGTH or decoder.subtype.startswith("MPEG"):
        decoder.close()
        return None
    return decoder


@functools.lru_cache(maxsize=64)
def _repeats_its_signature(path: Path, head: bytes, size: int, changed_ns: int) -> bool:
    """Whether it is several files joined end to end. Cached, as a table may take many excerpts from one file."""
    if not (signature := _SIGNATURE.search(head)):
        return False
    with path.open("rb") as file:
        held = file.read(len(head))[signature.start() + 1 :]
        while more := file.read(1 << 20):
            if signature[0] in (held := held[-len(head) :] + more):
                return True
    return False


def _check_length(decoder: _Decoder, path: Path, size: int) -> None:
    """Where a header and the file's size disagree, libsndfile reads the shorter, and says so only in its log."""
    if decoder.format == "OGG":
        _check_last_page(path, size)
        return
    log = decoder.extra_info
    if sizes := re.search(r"(?:data|SSND|Riff size|riff|Data Size) *: (\d+) \(should be (\d+)\)", log):
        declared, found = map(int, sizes.groups())
        is_placeholder = min(abs(declared - 2**31), abs(declared - 2**32)) <= 2**17
        if declared > found and not is_placeholder:
            raise cut_short(path)
    sizes_given = re.findall(r"^ *(?:RIFF|FORM|data|SSND) : (\d+)", log, re.MULTILINE)
    if len(sizes_given) == 2 and size > max(map(int, sizes_given)) + _TAG_BYTES:
        notice(
            "A sound file goes on past the end that its header gives, as when a recorder is switched off. "
            "The rest was left out. To hear it, mend the header in an audio editor."
        )


def _check_last_page(path: Path, size: int) -> None:
    """Ogg declares no length, and both libraries stop without a word at a page that is cut."""
    with path.open("rb") as file:
        file.seek(max(0, size - _MAX_OGG_PAGE_BYTES))
        page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise cut_short(path)
    if not page[5] & 4:  # Recordings of live streams lack the mark too, so this is no proof of damage.
        notice("An Ogg file has no end-of-stream mark, so it may be cut short. It was read as far as it goes.")


def _decode(decoder: _Decoder, start: int, count: int, path: Path) -> Iterator[Block]:
    rate_hz, is_lossy = decoder.samplerate, decoder.format == "OGG"
    warm_up = min(start, round(_WARM_UP_S * rate_hz))
    if start > warm_up:
        decoder.seek(start - warm_up)
    yield Block(decoder.read(warm_up, dtype="float32", always_2d=True)[:0], rate_hz, is_lossy)
    while count:
        frames = decoder.read(min(count, BLOCK_FRAMES), dtype="float32", always_2d=True)
        if not len(frames):
            raise cut_short(path)
        count -= len(frames)
        yield Block(frames, rate_hz, is_lossy)
