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
    check_writable(path.parent, path)
    return path


def check_writable(folder: Path, subject: Path) -> None:
    """Refuse a folder, which need not exist yet, in which `subject` could not be written."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise HaltwiseError(f"{nearest} is a file, so {subject} cannot be written. Choose another --out.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise HaltwiseError(f"{subject} cannot be written: {error.strerror}. Choose another --out.") from error


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """A folder's files are all written aside and then moved, so that a failure leaves the earlier ones whole."""
    for folder in {path.parent for path in contents}:
        own = {path.name: content for path, content in contents.items() if path.parent == folder}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as aside:
                for name, content in own.items():
                    Path(aside, name).write_bytes(content)
                for name in own:
                    Path(aside, name).replace(folder / name)
        except OSError as error:
            raise HaltwiseError(f"{folder / [*own][-1]} could not be saved: {error.strerror}.") from error


def _paths(data: object) -> Iterable[Path]:
    if isinstance(data, Mapping):
        return [path for each in data.values() for path in _paths(each)]
    return [Path(data).expanduser()] if isinstance(data, str | os.PathLike) else []
