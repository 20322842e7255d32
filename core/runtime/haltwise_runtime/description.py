"""`model.json`: all of a model folder but its weights and its graphs."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from haltwise_runtime.calibration import Calibration, PolicyConfig
from haltwise_runtime.errors import HaltwiseError

FORMAT = 2
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"


class _Facts(BaseModel):
    """What a description holds for a model, beside its config and its plugins' states."""

    channels: tuple[NonNegativeInt, ...] | None
    threshold: float | None = Field(ge=0, le=1)
    steps: PositiveInt | None
    scale: float = Field(default=1.0, gt=0, le=1)
    policy: PolicyConfig = PolicyConfig()
    has_gate: bool
    calibration: dict[str, Any]
    validation: dict[str, Any]
    source: dict[str, Any] | None


def facts_in(description: Mapping[str, Any]) -> tuple[tuple[int, ...] | None, dict[str, Any] | None, Calibration]:
    """One stream's channels, its source and its calibration."""
    facts = dict(_Facts.model_validate({**description, **description["stop_rule"]}))
    channels, source, report = (facts.pop(key) for key in ("channels", "source", "calibration"))
    return channels, source, Calibration(**facts, report=report)


def read_description(folder: Path, made_by: str) -> Any:
    if not (folder / DESCRIPTION).is_file():
        if seeds := sorted(folder.glob(f"seed-*/{DESCRIPTION}")):
            raise HaltwiseError(f"{folder} holds a model for each seed. Give one of them, such as {seeds[0].parent}.")
        cause = f"it has no {DESCRIPTION}" if folder.is_dir() else "there is no such folder"
        raise HaltwiseError(f"{folder} is not a model folder: {cause}. Give the --out of `haltwise {made_by}`.")
    description = read_json(folder / DESCRIPTION)
    with intact(folder):
        if description["format"] > FORMAT:
            raise HaltwiseError(
                f"{folder} has format {description['format']}, and this haltwise reads up to {FORMAT}. Upgrade it."
            )
    return description


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise HaltwiseError(f"{path} is missing or damaged: {error}.") from error


@contextlib.contextmanager
def intact(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise HaltwiseError(f"{folder / DESCRIPTION} is damaged at {error.errors()[0]['loc'][0]!r}.") from error
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise HaltwiseError(f"{folder / DESCRIPTION} is damaged: {error!r}.") from error


def checksum(path: Path) -> int | None:
    """`None` if it cannot be read."""
    found = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                found = zlib.crc32(block, found)
    except OSError:
        return None
    return found


def check_file(path: Path, wanted: int | None) -> Path:
    """A changed byte among the weights would otherwise load, and give wrong answers."""
    if (found := checksum(path)) is None or wanted not in (None, found):
        raise bad_file(path)
    return path


def bad_file(path: Path) -> HaltwiseError:
    way_out = " Export the model again." if path.suffix == ".onnx" else ""
    return HaltwiseError(f"{path} is missing, damaged or from another model.{way_out}")
