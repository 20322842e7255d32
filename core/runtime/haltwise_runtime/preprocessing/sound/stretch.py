"""The stretch of a recording that is asked for, its limits, and the blocks in which it is read."""

import math
from pathlib import Path
from typing import Any, NamedTuple, final

from numpy.typing import NDArray

from haltwise_runtime.errors import HaltwiseError, notice

MAX_SECONDS = 24 * 3600  # Of the stretch that is read, so an offset and a duration reach into longer files.
SLACK_S = 0.1  # Manifests round their times.
BLOCK_FRAMES = 1 << 18


@final
class Block(NamedTuple):
    frames: NDArray[Any]  # frame, channel
    rate_hz: int
    is_lossy: bool = False


@final
class PastTheEnd(HaltwiseError):
    pass


@final
class Stretch(NamedTuple):
    offset_s: float
    duration_s: float | None

    @property
    def end_s(self) -> float:
        return math.inf if self.duration_s is None else self.offset_s + self.duration_s

    def within(self, length: int, rate_hz: int, name: str | Path) -> tuple[int, int]:
        """Of a recording with so many frames, the first to read, and how many."""
        start = round(self.offset_s * rate_hz)
        if start and start >= length:
            raise PastTheEnd(f"{name}: the offset {self.offset_s:g} s is past the end, at {length / rate_hz:g} s.")
        self.check_limit(length / rate_hz, name)
        if self.duration_s is None:
            return start, length - start
        if self.end_s > length / rate_hz + SLACK_S:
            notice("An excerpt runs past the end of its audio, which was read to the end.")
        return start, min(length - start, round(self.duration_s * rate_hz))

    def check_limit(self, length_s: float, name: str | Path) -> None:
        if min(length_s, self.end_s) - self.offset_s > MAX_SECONDS:
            raise HaltwiseError(
                f"{name}: is longer than the limit of {MAX_SECONDS // 3600} hours. "
                "Split it, or give a start and an end in a table."
            )


def cut_short(path: Path) -> HaltwiseError:
    return HaltwiseError(f"{path}: is cut short: it holds less audio than it declares. Copy it again.")
