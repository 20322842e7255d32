"""Files that a command writes for its user."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from haltwise.errors import HaltwiseError


def check_output(out: str | os.PathLike[str], suffix: str, *, unlike: object = ()) -> Path:
    """Refuse, before the work, a file that cannot be written, or that is or lies in one of the inputs `unlike`."""
    path = Path(out).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise HaltwiseError(f"{path} must be a file that ends in {suffix}.")
    for source in _paths(unlike) if path.exists() else ():
        if path.resolve().is_relative_to(source.resolve()) and not path.with_name(f"{path.stem}.details.json").exists():
            raise HaltwiseError(f"{path} is part of the data, and would be overwritten. Choose another --out.")
    nearest = next(each for each in path.absolute().parents if each.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise HaltwiseError(f"{path} cannot be written: {error.strerror}. Choose another place.") from error
    return path


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """Each file is written aside and moved into place, so that a failure leaves an earlier one whole."""
    for path, content in contents.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as aside:
                Path(aside, path.name).write_bytes(content)
                Path(aside, path.name).replace(path)
        except OSError as error:
            raise HaltwiseError(f"{path} could not be written: {error.strerror}.") from error


def _paths(data: object) -> Iterable[Path]:
    if isinstance(data, Mapping):
        return [path for each in data.values() for path in _paths(each)]
    return [Path(data).expanduser()] if isinstance(data, str | os.PathLike) else []
