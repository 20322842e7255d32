"""What only a model can tell a report, and so is saved beside its trace."""

from pathlib import Path
from typing import Literal

import pydantic

from haltwise.errors import HaltwiseError


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


class Point(_Record):
    setting: float  # A number of steps, a threshold or a level of noise.
    mean_steps: float
    quality: float


class Panel(_Record):
    """One modality of an example: a picture, or stretches of text with their depths. A depth of 0 is no segment."""

    part: str = ""
    jpeg: str | None = pydantic.Field(default=None, pattern=r"^[A-Za-z0-9+/=]*$")
    words: list[tuple[str, int]] = []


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
    quality: float
    curve_examples: int = 0
    fixed: list[Point] = []
    adaptive: list[Point] = []
    shuffled: list[Point] = []
    noise: list[Point] = []
    exhibits: list[Exhibit] = []


class Details(_Record):
    format: int = 1
    streams: dict[str, StreamDetails] = {}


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
