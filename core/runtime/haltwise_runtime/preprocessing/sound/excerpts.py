"""The part of a recording that a table's row picks by its times."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Excerpt
from haltwise_runtime.preprocessing.sound.decoding import Samples
from haltwise_runtime.preprocessing.sound.stretch import SLACK_S, PastTheEnd

_UNITS = ("", "_time", "_s", "_sec", "_seconds", "_ms")
_STARTS = tuple(name + unit for name in ("start", "begin", "onset") for unit in _UNITS)
_ENDS = tuple(name + unit for name in ("end", "stop") for unit in _UNITS)
EXCERPT_COLUMNS = ("offset", *_STARTS, *_ENDS, "duration")
_CLOCK = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):(\d\d?(?:\.\d*)?)")

_Blocks = Iterator[tuple[Samples, int]]


def excerpt_blocks(excerpt: Excerpt, blocks: Callable[..., _Blocks]) -> _Blocks:
    """No message holds a row's own times, so that a table in another unit is one problem."""
    start_s, duration_s = _times(excerpt.fields)
    if start_s and duration_s and "offset" not in excerpt.fields and _is_cut(blocks(excerpt.path), start_s, duration_s):
        notice("a clip is just as long as its row's times say, so it was cut before. It is read whole.")
        start_s, duration_s = 0.0, None
    try:
        yield from blocks(excerpt.path, offset_s=start_s, duration_s=duration_s)
    except PastTheEnd as error:
        raise HaltwiseError(
            "this row starts past the end of its audio. Give times in seconds, or call the columns start_ms and end_ms."
        ) from error


def _is_cut(blocks: _Blocks, start_s: float, duration_s: float) -> bool:
    """Some data sets ship the excerpts, with the times that they had in the source. Those times overrun the file."""
    for length_s in accumulate(len(samples) / rate_hz for samples, rate_hz in blocks):
        if length_s > duration_s + SLACK_S:
            return False
    return duration_s - SLACK_S <= length_s < start_s + duration_s - SLACK_S


def _times(fields: Mapping[str, str]) -> tuple[float, float | None]:
    """The start and the duration. Columns that give one of them twice must agree."""
    given = {name: _seconds(cell, name) for name, cell in fields.items() if cell and name in EXCERPT_COLUMNS}
    # After an onset, an offset is where the sound ends.
    starts, ends = (_STARTS, (*_ENDS, "offset")) if "onset" in given else (("offset", *_STARTS), _ENDS)
    start_s = _agreed({name: given[name] for name in starts if name in given}, "starts") or 0.0
    lengths = {name: given[name] - start_s * (name in ends) for name in ("duration", *ends) if name in given}
    if any(lengths.get(name, 1) <= 0 for name in ends):
        raise HaltwiseError("this row's end is not after its start. Mend it, or empty it to read to the end.")
    return start_s, _agreed(lengths, "ends")


def _agreed(times: Mapping[str, float], verb: str) -> float | None:
    if times and max(times.values()) - min(times.values()) > SLACK_S:
        raise HaltwiseError(
            f"the columns {' and '.join(map(repr, times))} disagree on where this row {verb}. "
            "Rename or remove the one that is not meant."
        )
    return next(iter(times.values()), None)


def _seconds(cell: str, column: str) -> float:
    text = cell.replace(",", ".")
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        return float(text) / (1000 if column.endswith("_ms") else 1)
    except ValueError as error:
        raise HaltwiseError(
            f"the {column!r} cell must be a number of seconds, or a time such as 1:02.5. "
            "If the column does not cut the audio, rename it."
        ) from error
