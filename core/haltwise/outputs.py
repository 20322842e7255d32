"""Files that a command writes for its user."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from haltwise_runtime.errors import HaltwiseError

_PARTIAL, _COMPLETE = ".writing-", ".written"
_LOCK = ".training"
_LOCK_SECONDS = 8  # The data workers of a killed run hold its lock for up to five.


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


def check_writable(folder: Path, subject: Path, option: str = "--out") -> None:
    """Refuse a folder, which need not exist yet, in which `subject` could not be written."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise HaltwiseError(f"{nearest} is a file, so {subject} cannot be written. Choose another {option}.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise HaltwiseError(f"{subject} cannot be written: {error.strerror}. Choose another {option}.") from error


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """A folder's files are all written aside and then moved, so that a failure leaves the earlier ones whole."""
    for folder in {path.parent for path in contents}:
        own = {path.name: content for path, content in contents.items() if path.parent == folder}
        with _aside(folder, own) as aside:
            for name in own:
                (aside / name).replace(folder / name)


def write_together(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Replace all of these files or none, whenever the process dies. Their readers call `finish_writing` first.

    One rename marks the new files as complete. Swapping `folder` itself would lose whatever else the user keeps in it.
    """
    finish_writing(folder)
    with _aside(folder, contents) as aside:
        aside.rename(folder / _COMPLETE)
    finish_writing(folder)


def finish_writing(folder: Path) -> None:
    """Move into place any files that were complete when their writer died."""
    if not os.path.isdir(folder / _COMPLETE):  # noqa: PTH112  # Unlike pathlib's, this never raises.
        return
    try:
        with suppress(FileNotFoundError):  # Another process may be doing the same.
            for file in list((folder / _COMPLETE).iterdir()):
                with suppress(FileNotFoundError):
                    file.replace(folder / file.name)
            (folder / _COMPLETE).rmdir()
    except OSError as error:
        raise HaltwiseError(
            f"saving {folder} was cut short, and cannot be finished: {error.strerror}. Copy it where it can be written."
        ) from error


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Keeps other writers out of a model folder. The system frees the lock of a process that dies."""
    lock = FileLock(folder / _LOCK, timeout=_LOCK_SECONDS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # Some network file systems have no locks.
            lock.acquire()
    except Timeout as error:
        raise HaltwiseError(f"another run is training into {folder}. Wait, stop it, or use another folder.") from error
    except OSError as error:
        raise HaltwiseError(f"{folder} cannot be written: {error.strerror}. Use another folder.") from error
    try:
        for aside in folder.glob(f"{_PARTIAL}*"):  # Of writers that were killed.
            shutil.rmtree(aside, ignore_errors=True)
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


@contextmanager
def _aside(folder: Path, contents: Mapping[str, bytes]) -> Iterator[Path]:
    """Inside `folder`, because a move is atomic only within one file system."""
    aside = folder / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
    try:
        aside.mkdir(parents=True)
        for name, content in contents.items():
            with (aside / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could keep the move and lose the content.
        yield aside
    except OSError as error:
        raise HaltwiseError(f"{folder / [*contents][-1]} could not be saved: {error.strerror}.") from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _paths(data: object) -> Iterable[Path]:
    if isinstance(data, Mapping):
        return [path for each in data.values() for path in _paths(each)]
    return [Path(data).expanduser()] if isinstance(data, str | os.PathLike) else []
