"""Decodes one sound track of a container, through PyAV."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, BinaryIO, final

import av
import numpy as np

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.preprocessing.sound.stretch import MAX_SECONDS, SLACK_S, Block, Stretch, cut_short

# Only formats that hold their own sound, and no protocol: a playlist or a concat script can open nothing.
SELF_CONTAINED = {
    "format_whitelist": "mov,matroska,mp3,aac,wav,w64,aiff,caf,flac,ogg,asf,amr,ac3,avi,mpegts",
    "protocol_whitelist": "none",
}
_BLOCK_FRAMES = 1 << 16
_WARM_UP_S = 2.0  # A frame is decoded from the ones before it, and in MP3 it may borrow the bits of many.
_SHORTEST_SEEK_S = 10.0
_MP3_DELAY_FRAMES = 529  # The decoder's own, which FFmpeg takes off only where a header gives the encoder's too.
_AAC_FRAMES = 2048  # The most that a last packet is padded by.
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # Joined files have these between their sound.
_PICTURE_SLACK_S = 2.0  # A video's last picture may not say how long it is shown.


def track_blocks(
    file: BinaryIO, path: Path, stretch: Stretch, number: int | None, *, may_seek: bool
) -> Iterator[Block]:
    """There is at least one block. Only decoding finds the end, as a header may lack the length or guess it."""
    try:
        with _opened(file, path, number) as track:
            first = next(track.decoded(), None)
            if first is None:
                raise HaltwiseError(f"{path}: is corrupt, or holds no sound that can be decoded. Replace it.")
            rate_hz, origin_s = first.sample_rate, (first.time or 0.0) + track.delay / first.sample_rate
            too_late_s = stretch.offset_s + MAX_SECONDS + 1
            if min(stretch.end_s, track.declared_s or math.inf) > too_late_s - 1 and track.reaches(too_late_s):
                stretch.check_limit(too_late_s, path)
        start = round(stretch.offset_s * rate_hz)
        end = math.inf if stretch.duration_s is None else start + round(stretch.duration_s * rate_hz)
        with _opened(file, path, number) as track:
            at = -track.delay
            if may_seek and stretch.offset_s > _SHORTEST_SEEK_S and track.seek(origin_s + stretch.offset_s):
                at = round((track.peek_s() - origin_s) * rate_hz)
            for frames in track.blocks(rate_hz, at):
                yield Block(frames[max(start - at, 0) : min(max(end - at, 0), len(frames))], rate_hz, track.is_lossy)
                stretch.check_limit((at := at + len(frames)) / rate_hz, path)
                if at >= end and at > start:
                    return
            if track.is_cut_short():
                raise cut_short(path)
            stretch.within(max(at, 0), rate_hz, path)
    except av.FFmpegError as error:
        raise HaltwiseError(
            f"{path}: is corrupt, cut short, or not sound in a known format, such as WAV, FLAC, MP3, Ogg, M4A or WebM. "
            "Replace or convert it."
        ) from error


def stated_duration(path: Path) -> float | None:
    """In seconds, if its header says."""
    with (
        suppress(av.FFmpegError, OSError, HaltwiseError),
        path.open("rb", buffering=0) as file,
        _opened(file, path, 0) as track,
    ):
        return track.declared_s or None
    return None


@contextmanager
def _opened(file: BinaryIO, path: Path, number: int | None) -> Iterator["_Track"]:
    options = {**SELF_CONTAINED, "skip_initial_bytes": str(_padded_tag_bytes(file))}
    file.seek(0)
    with (
        open(file.fileno(), "rb", buffering=0, closefd=False) as nameless,
        av.open(nameless, "r", container_options=options, metadata_errors="replace") as container,
    ):
        streams = container.streams.audio
        if not streams:
            raise HaltwiseError(
                f"{path}: has no sound track. Give a file with sound, or for pictures set modality=video."
            )
        if (number or 0) >= len(streams):
            raise HaltwiseError(f"{path}: modality.track is {number}, but it has {len(streams)} track(s).")
        if number is None and len(streams) > 1:
            notice(f"Of a file's {len(streams)} sound tracks, one is heard. modality.track picks it, from 0.")
        usual = max(streams, key=lambda each: bool(each.disposition & av.stream.Disposition.default))
        stream = usual if number is None else streams[number]
        if stream.codec_context is None:
            raise HaltwiseError(f"{path}: its sound is in an unknown codec. Convert it to FLAC or AAC.")
        yield _Track(container, stream)


def _padded_tag_bytes(file: BinaryIO) -> int:
    """Some taggers leave zeros after an ID3 tag, behind which FFmpeg would not find an MP3's own header."""
    file.seek(0)
    if not (tag := file.read(10)).startswith(b"ID3"):
        return 0
    end = file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:]))))
    padding = len(lead := file.read(8192)) - len(lead.lstrip(b"\0"))
    return end + padding if padding else 0


@final
class _Track:
    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self._format = container.format.name.partition(",")[0]
        is_guessed = self._format == "matroska" and stream.duration  # Its own length is the container's alone.
        self.declared_s: float = 0 if is_guessed else (container.duration or 0) / av.time_base
        self.is_lossy: bool = stream.codec_context.codec.lossy
        is_bare_mp3 = self._format == "mp3" and stream.codec_context.name.startswith("mp3") and not stream.start_time
        self.delay = _MP3_DELAY_FRAMES * is_bare_mp3
        self._ends: dict[int, int] = {}  # How far each stream has been read, in its own ticks.
        self._tag_bytes: int | None = None  # Before the first packet.
        self._frames = self.decoded()
        self._peeked: list[av.AudioFrame] = []

    def decoded(self) -> Iterator[av.AudioFrame]:
        for packet in self._container.demux():
            if (pts := packet.pts) is not None:
                index = packet.stream_index
                self._ends[index] = max(self._ends.get(index, 0), pts + (packet.duration or 0))
            if packet.stream is not self._stream:
                continue
            if self._tag_bytes is None:
                self._tag_bytes = packet.pos or 0
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if (content := bytes(packet).lstrip(b"\0")) and not content.startswith(_TAGS):
                    notice("A damaged stretch of sound cannot be decoded, and was left out. Copy it again.")

    @property
    def _reached_s(self) -> float:
        streams = self._container.streams
        return max((float(end * streams[index].time_base) for index, end in self._ends.items()), default=0.0)

    def seek(self, time_s: float) -> bool:
        """Go to somewhat before a time, if the format can."""
        with suppress(av.FFmpegError, OverflowError):
            self._container.seek(int((time_s - _WARM_UP_S) / self._stream.time_base), stream=self._stream)
            self._tag_bytes = 0
            return True
        return False

    def peek_s(self) -> float:
        """The time of the next frame."""
        self._peeked = list(islice(self._frames, 1))
        return (self._peeked[0].time or 0.0) if self._peeked else self._reached_s

    def reaches(self, time_s: float) -> bool:
        """Found without decoding."""
        first_s = float((self._stream.start_time or 0) * self._stream.time_base)
        packets = self._container.demux(self._stream) if self.seek(first_s + time_s) else ()
        return any(each.pts and each.pts * each.time_base - first_s >= time_s - 1 for each in packets)

    def blocks(self, rate_hz: int, at: int) -> Iterator[Any]:
        """Arrays of (frame, channel), the first of which starts at frame `at`."""
        held: Any = np.zeros((0, 1), np.float32)
        for frame in self._at_one_rate(rate_hz):
            yield held
            held = frame.to_ndarray().reshape(frame.samples, -1)
            at += len(held)
        if self._format == "mov" and self._stream.duration and not self._stream.start_time:
            padding = at - round(self._stream.duration * self._stream.time_base * rate_hz)
            held = held[:-padding] if 0 < padding < _AAC_FRAMES else held
        yield held

    def _at_one_rate(self, rate_hz: int) -> Iterator[av.AudioFrame]:
        """The parts of a joined file may differ in their rate and their channels."""
        frames = chain(self._peeked, self._frames)
        for _, alike in groupby(frames, lambda each: (each.sample_rate, each.format.name, each.layout.name)):
            resampler = av.AudioResampler("flt", rate=rate_hz, frame_size=_BLOCK_FRAMES)
            for frame in alike:
                frame.pts = None
                yield from resampler.resample(frame)
            yield from resampler.resample(None)

    def is_cut_short(self) -> bool:
        """Once every packet is read."""
        if self._format not in ("mov", "matroska", "flac"):
            # FFmpeg may have guessed the length from the file's size. Then the file is never too small for it.
            held_bits = 8 * (self._container.size - (self._tag_bytes or 0))
            if held_bits >= (self.declared_s - 0.01) * (self._stream.codec_context.bit_rate or 0):
                return False
            slack_s = 0.0 if self._format == "mp3" else SLACK_S
        else:
            slack_s = SLACK_S if len(self._container.streams) == 1 else _PICTURE_SLACK_S
        # Matroska counts its length from zero, and the others from their first packet.
        first_s = 0 if self._format == "matroska" else (self._container.start_time or 0) / av.time_base
        return self._reached_s - first_s < self.declared_s - slack_s - 0.001
