"""A trace on disk: a CSV file with a row for each segment, and beside it what only a model can tell a report."""

import base64
import hashlib
import io
import json
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pydantic
from numpy.typing import NDArray

from haltwise.config.schema import flatten
from haltwise.data.formats.delimited import find_header
from haltwise.data.formats.tables import column_name
from haltwise_runtime.errors import HaltwiseError, encodable
from haltwise_runtime.textfiles import read_text

REQUIRED = ("example", "modality", "segment", "tokens", "steps", "max_steps")
COLUMNS = (
    *REQUIRED, "start", "end", "unit", "x0", "y0", "x1", "y1", "text", "segment_label", "input", "label", "prediction",
    "loss", "correct", "stream", "part", "task", "min_steps", "threshold", "objective", "stop_rule", "penalty",
    "region", "fingerprint", "gates", "split", "matched", "seed", "setup",
)  # fmt: skip
COUNTS = ("segment", "tokens", "steps", "max_steps", "min_steps")
MEASURES = ("start", "end", "x0", "y0", "x1", "y1", "loss", "threshold", "penalty")
PLACE_COLUMNS = {2: ("start", "end"), 4: ("x0", "y0", "x1", "y1"), 6: ("x0", "y0", "start", "x1", "y1", "end")}
BETWEEN_REGIONS = "; "
LONGEST_TEXT = 200
SCORE_LOGITS = np.arange(-80, 121) / 10  # A stored score is the count of these that its logit reaches.
UNKNOWN_SCORE = 255
MAX_BYTES = 1 << 30
MAX_STEPS = 10_000

_NO_SETUP = ("seed", "init", "tracking", "trace", "checkpoint", "data.workers", "data.cache_mb", "data.disk_cache_mb")
_CHOSEN_CAP = ("core.max_steps", "core.schedule", "core.last_exit")
_FLAGS = {"true": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "0": 0.0, "0.0": 0.0, "": np.nan, "nan": np.nan}
_HEAD_CHARACTERS = 200_000
# Where a spreadsheet may begin a cell, whichever delimiter it expects, and what it would then run as a formula.
_CELL = r"(^|[;\t\r\n])"
_LIVE = r"""(?=\s*'|[\t\r]|[\s"]*[=+\-@])"""
_DEFUSED = re.compile(_CELL + "'")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)
    _encodable = pydantic.field_validator("*", mode="before")(encodable)


class Point(_Record):
    setting: float  # A number of steps, a threshold or a level of noise.
    mean_steps: float
    quality: float
    low: float | None = None  # Of the quality's 95% interval; under noise, of the depth's.
    high: float | None = None

    def bounded(self, field: str) -> tuple[float, float, float]:
        value: float = getattr(self, field)
        return (value, value, value) if self.low is None or self.high is None else (value, self.low, self.high)


class Courses(_Record):
    """What happens step by step if nothing halts. The arrays are `packed`, by the trace's row and the step."""

    steps: int
    scores: str
    found: str  # What the answer puts in a segment, by its place among the `kinds`.
    kinds: list[str]
    answers: list[list[str]]  # By example and step.
    is_exact: bool  # Whether the scores give the depths at any threshold, since each input halts as a whole.


class Panel(_Record):
    """One modality of an example: a picture, or stretches of text with their depths. A depth of 0 is no segment."""

    part: str = ""
    jpeg: str | None = pydantic.Field(default=None, pattern=r"^[A-Za-z0-9+/=]*$")
    words: list[tuple[str, int]] = []
    marked: list[int] = []  # The words that lie on a region.


class Exhibit(_Record):
    kind: Literal["shallowest", "deepest", "given"]
    name: str
    mean_steps: float
    prediction: str
    label: str | None = None
    correct: bool | None = None
    panels: list[Panel]


class StreamDetails(_Record):
    examples: int
    metric: str
    quality: float | None
    overall: Point | None = None
    courses: Courses | None = None
    has_common_colours: bool = False  # If not, the colours in its pictures run from step 1 to its own cap.
    has_own_regions: bool = False  # Whether its regions are where the model itself finds something.
    curve_examples: int = 0
    fixed: list[Point] = []
    adaptive: list[Point] = []
    shuffled: list[Point] = []
    noise: list[Point] = []
    exhibits: list[Exhibit] = []


class Details(_Record):
    format: int = 1
    streams: dict[str, StreamDetails] = {}
    run: str | None = pydantic.Field(default=None, pattern=r"^[0-9a-f]{32}$")  # The key of its training run.


def packed(array: NDArray[Any]) -> str:
    return base64.b64encode(zlib.compress(array.astype(array.dtype.newbyteorder("<")).tobytes())).decode()


def unpacked(text: str, dtype: type) -> NDArray[Any]:
    """Empty if it is damaged."""
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES)
        return np.frombuffer(content, np.dtype(dtype).newbyteorder("<"))
    except (ValueError, zlib.error):
        return np.zeros(0, dtype)


def setup_digest(
    config: Mapping[str, Any], source: Any, record: Mapping[str, Any], depth: Any = None, chosen: Collection[str] = ()
) -> str:
    """Equal for models that differ only in their seed, and in what validation has `chosen` for their task and cap."""
    left_out = [*_NO_SETUP, *(f"task.{each}" for each in chosen), *_CHOSEN_CAP * config["halting"].get("choose_cap", 0)]
    starts = tuple(f"{each}." for each in left_out)
    settings = {key: value for key, value in flatten(config) if not f"{key}.".startswith(starts)}
    settings["init"] = bool(config.get("init"))  # Each seed may start from a folder of its own.
    setup = settings, source and source["model"], record.get("train"), record.get("inherited"), depth
    return hashlib.blake2b(json.dumps(setup, sort_keys=True).encode(), digest_size=6).hexdigest()


def details_path(trace: Path) -> Path:
    return trace.with_name(f"{trace.stem}.details.json")


def read_details(path: Path) -> Details:
    try:
        details = Details.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise HaltwiseError(f"{path} is damaged. Trace again, or delete it to compare without it.") from error
    if details.format > Details().format:
        raise HaltwiseError(f"{path} has format {details.format}, which is newer than this haltwise. Upgrade it.")
    return details


def as_csv(frame: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run gets an apostrophe in front, which `read_trace` takes off again."""
    texts = {
        name: frame[name].astype("category").map(defused)
        for name in frame
        if name not in (*COUNTS, *MEASURES, "example", "correct")
    }
    text: str = frame.assign(**texts).to_csv(index=False, lineterminator="\n", float_format="%.9g")
    return text.encode(errors="replace")


def defused(text: object) -> object:
    return re.sub(_CELL + _LIVE, r"\1'", text) if isinstance(text, str) and not _NUMBER.fullmatch(text) else text


def read_trace(path: Path) -> pd.DataFrame:
    if path.stat().st_size > MAX_BYTES:
        raise HaltwiseError(f"{path} is over the limit of {MAX_BYTES >> 30} GB for a trace. Trace fewer examples.")
    text = read_text(path)
    head = text if len(text) < _HEAD_CHARACTERS else text[:_HEAD_CHARACTERS].rpartition("\n")[0]
    header = find_header(io.StringIO(head), path, lambda cell: column_name(cell) in COLUMNS)
    names = [] if header is None else [column_name(cell) for cell in header.record.cells]
    if header is None or not set(REQUIRED) <= set(names):
        missing = ", ".join(name for name in REQUIRED if name not in names)
        raise HaltwiseError(f"{path} is not a trace: it lacks the columns {missing}. `haltwise trace` writes one.")
    wanted = {names.index(name): name for name in COLUMNS if name in names}
    body = io.BytesIO((text + "\n").encode().split(b"\n", header.record.line)[-1])
    del text
    try:
        frame = pd.read_csv(
            body, sep=header.delimiter, header=None, names=range(len(names)), usecols=list(wanted), index_col=False,
            dtype="category", na_filter=False, skipinitialspace=True,
        )  # fmt: skip
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise HaltwiseError(f"{path} cannot be read as a table: {error}. Trace again.") from error
    return checked(frame.rename(columns=wanted), str(path), is_defused=True)


def checked(frame: pd.DataFrame, where: str, *, is_defused: bool = False) -> pd.DataFrame:
    """With numbers as numbers, `correct` as 1, 0 or NaN, and all else as categories. Equal cells are parsed once."""
    if missing := [name for name in REQUIRED if name not in frame]:
        raise HaltwiseError(f"{where} is not a trace: it lacks the columns {', '.join(missing)}.")
    is_empty_or_header = frame["steps"].isin(["", "steps"]) & frame["tokens"].isin(["", "tokens"])
    frame = frame[~is_empty_or_header]
    columns: dict[str, Any] = {}
    for name in (name for name in COLUMNS if name in frame):
        codes, distinct = pd.factorize(frame[name])
        cells = [*(str(cell).strip() for cell in distinct.tolist()), ""]  # A missing value's code is -1.
        if name in (*COUNTS, *MEASURES, "correct"):
            values, is_bad = _numbers(cells, name)
            if is_bad[codes].any():
                row = int(is_bad[codes].argmax())
                raise HaltwiseError(
                    f"{where}: {name} is {cells[codes[row]]!r} in row {frame.index[row] + 1} of the data. Trace again."
                )
            columns[name] = values[codes]
        else:
            cells = [_DEFUSED.sub(r"\1", cell).strip() if is_defused and "'" in cell else cell for cell in cells]
            merged, names = pd.factorize(np.array(cells, object))
            columns[name] = pd.Categorical.from_codes(merged[codes], names)
    result = pd.DataFrame(columns)
    if ((result["steps"] > 2 * result["max_steps"]) | (result["max_steps"] > MAX_STEPS)).any():
        raise HaltwiseError(
            f"{where}: steps must be at most max_steps, or twice that with a second pass, "
            f"and max_steps at most {MAX_STEPS:,}. Trace again."
        )
    return result


def _numbers(cells: list[str], name: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Also which cells hold nothing that this column allows."""
    values, is_bad = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    for index, cell in enumerate(cells):
        try:
            values[index] = _FLAGS[cell.lower()] if name == "correct" else float(cell.replace(",", ".") or "nan")
        except (KeyError, ValueError):
            is_bad[index] = True
    if name in COUNTS:
        is_bad |= ~(np.isfinite(values) & (values >= (name != "segment")) & (values == values.round()))
    return values, is_bad
