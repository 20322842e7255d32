"""Unpacks archives, and files that a table holds, into a folder that lasts as long as the process."""

import functools
import gzip
import hashlib
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from haltwise.errors import HaltwiseError

ARCHIVE_SUFFIXES = (".gz", ".zip")
MAX_ARCHIVE_BYTES = 8 << 30
_ALWAYS_ALLOWED_BYTES = 256 << 20
_MOST_GROWTH = 100  # A gzip file does not declare its size, so a bomb is known early only by how it grows.


def unpacked(path: Path) -> Path:
    """The folder of what an archive holds, or its only file."""
    try:
        status = path.stat()
        return _unpack(path.absolute(), status.st_mtime_ns, status.st_size)
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise HaltwiseError(f"{path}: cannot be unpacked ({error}). Copy it again, or unpack it yourself.") from error


def check_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(each.file_size for each in archive.infolist()))
        for name in archive.namelist():
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise HaltwiseError(f"{path}: the name {name!r} leaves the archive's folder. Pack it again.")


def as_file(content: bytes, name: str) -> Path:
    path = Path(_scratch().name, f"{hashlib.blake2b(content, digest_size=8).hexdigest()}-{name[-50:]}")
    if not path.exists():
        path.write_bytes(content)
    return path


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="haltwise-")


@functools.cache
def _unpack(path: Path, *version: int) -> Path:
    (folder := Path(tempfile.mkdtemp(dir=_scratch().name), path.name)).mkdir()
    if path.suffix.lower() == ".zip":
        check_zip(path)
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if "__MACOSX" not in name])
    else:
        with gzip.open(path) as packed, (folder / path.stem).open("wb") as file:
            while piece := packed.read(1 << 20):
                _check_size(path, file.tell() + len(piece))
                file.write(piece)
    inside = list(folder.iterdir())
    if len(inside) != 1 or (only := inside[0]).is_dir():
        return folder
    if only.suffix:
        return only
    with only.open("rb") as table:  # pandas names the table inside a.zip plain `a`.
        ending = ".json" if table.read(1) in b"[{" else ".csv"
    return only.rename(only.with_suffix(ending))


def _check_size(path: Path, size: int) -> None:
    limit = min(MAX_ARCHIVE_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * path.stat().st_size))
    if size > limit:
        raise HaltwiseError(f"{path}: this unpacks to more than {limit >> 20:,} MB. If you trust it, unpack it first.")
