"""Unpacks archives, and files that a table holds, into a folder that lasts as long as the process."""

import bz2
import functools
import gzip
import hashlib
import lzma
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import IO, Any, final

from haltwise_runtime.errors import UNPACKED, HaltwiseError, as_known, notice
from haltwise_runtime.numpyfiles import MAX_ARCHIVE_BYTES

COMPRESSED: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ARCHIVE_SUFFIXES = (*COMPRESSED, ".zip", ".tar", ".tgz")
_ALWAYS_ALLOWED_BYTES = 256 << 20
_MOST_GROWTH = 100  # A gzip file does not declare its size, so a bomb is known early only by how it grows.
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.error, tarfile.TarError, zlib.error, lzma.LZMAError)
_UTF_8_FLAG = 0x800
_DEEPEST = 3  # Archives, one inside another.
_SMALLEST_FILE_BYTES = 4096  # On a disk, however little it holds.


@final
@dataclass
class _Budget:
    """What an archive may unpack to, together with the archives inside it."""

    archive: Path
    spent: int = 0

    def spend(self, size: int) -> None:
        self.spent += size
        limit = min(MAX_ARCHIVE_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * self.archive.stat().st_size))
        if self.spent > limit:
            raise HaltwiseError(
                f"{self.archive}: this unpacks to more than {limit >> 20:,} MB. If you trust it, unpack it first."
            )


_folders: dict[Path, tuple[_Budget, int]] = {}  # Each that has been unpacked, with how many archives lay round it.


def unpacked(path: Path) -> Path:
    """The folder of what an archive holds, or its only file."""
    try:
        status = path.stat()
        return _unpack(path.absolute(), status.st_mtime_ns, status.st_size)
    except _DAMAGE as error:
        cause = str(error).partition(":\n")[0]
        raise HaltwiseError(f"{path}: cannot be unpacked ({cause}). Copy it again, or unpack it yourself.") from error


def check_zip(path: Path, budget: _Budget | None = None) -> None:
    budget = budget or replace(_enclosing(path)[0])
    with zipfile.ZipFile(path) as archive:
        for each in archive.infolist():
            _admit(path, each.filename, each.file_size, budget)


def _admit(archive: Path, name: str, size: int, budget: _Budget) -> None:
    budget.spend(max(size, _SMALLEST_FILE_BYTES))
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise HaltwiseError(f"{archive}: the name {name!r} leaves the archive's folder. Pack it again.")


def as_file(content: bytes, name: str) -> Path:
    path = Path(_scratch().name, hashlib.blake2b(content, digest_size=8).hexdigest(), name)
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        path.write_bytes(content)
    return path


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=UNPACKED)


def _enclosing(path: Path) -> tuple[_Budget, int]:
    return next((_folders[each] for each in path.absolute().parents if each in _folders), (_Budget(path), 0))


@functools.cache
def _unpack(path: Path, *version: int) -> Path:
    budget, depth = _enclosing(path)
    if depth == _DEEPEST:
        raise HaltwiseError(f"{budget.archive}: its archives lie more than {_DEEPEST} deep. Unpack it first.")
    folder = Path(tempfile.mkdtemp(dir=_scratch().name), as_known(str(path)) if depth else path.name)
    folder.mkdir(parents=True)
    _folders[folder] = budget, depth + 1
    for name, packed, is_declared in _members(path, budget):
        if "__MACOSX" not in name:
            (target := folder / name.replace("\\", "/")).parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                while piece := packed.read(1 << 20):
                    budget.spend(0 if is_declared else len(piece))
                    file.write(piece)
    inside = list(folder.iterdir())
    if len(inside) != 1 or (only := inside[0]).is_dir():
        return folder
    # pandas names the table inside a.zip plain `a`, and that inside a.csv.tar.gz as the archive itself.
    if only.name == path.name:
        only = only.rename(only.with_name(only.name.partition(".tar.")[0]))
    if only.suffix:
        return only
    with only.open("rb") as table:
        ending = ".json" if table.read(1) in b"[{" else ".csv"
    return only.rename(only.with_suffix(ending))


def _members(path: Path, budget: _Budget) -> Iterator[tuple[str, IO[bytes], bool]]:
    """Each file's name and content, and whether its size is declared, and so already spent."""
    if path.suffix.lower() == ".zip":
        check_zip(path, budget)
        with zipfile.ZipFile(path) as archive:
            for each in archive.infolist():
                name = each.filename
                with suppress(UnicodeError):  # macOS writes names in UTF-8, and does not say so.
                    name = name if each.flag_bits & _UTF_8_FLAG else name.encode("cp437").decode()
                if not name.endswith(("/", "\\")):
                    yield name, archive.open(each), True
    elif {".tar", ".tgz"} & {each.lower() for each in path.suffixes[-2:]}:
        with tarfile.open(path) as tar:
            for member in tar:
                _admit(path, member.name, member.size, budget)
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, content, True
                elif not member.isdir():
                    notice("links in an archive are not followed. To use them, unpack it first.", where=str(path))
    else:
        with COMPRESSED[path.suffix.lower()](path) as content:
            yield path.stem.replace("\\", "_"), content, False
