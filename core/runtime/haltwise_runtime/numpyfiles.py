"""Opens .npy and .npz files, without running anything in them."""

import os
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.errors import HaltwiseError

MAX_ARCHIVE_BYTES = 8 << 30
_DAMAGE = (ValueError, EOFError, SyntaxError, OverflowError, MemoryError, NotImplementedError)
_OBJECTS = (
    "it holds Python objects, which are not loaded because they could run code. Save text with dtype=str. For inputs "
    "of uneven length, pad them with NaN, add an array `lengths`, or save each in a file of its own"
)


def read_array(source: Any) -> NDArray[Any]:
    """The numbers in a .npy file, an array, a tensor or a nested list. Anything else is a `HaltwiseError`."""
    if isinstance(source, str | os.PathLike):
        source = open_npy(Path(source))
    try:
        array = np.asarray(untensored(source))
    except ValueError as error:
        raise HaltwiseError("the rows of this input differ in length, so it is not an array.") from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise HaltwiseError(
            f"this input is not an array of real numbers: it has type {array.dtype}, shape {array.shape}."
        )
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])  # As torch needs it.


def untensored(source: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if torch is None or not isinstance(source, torch.Tensor):
        return source
    return (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)


def open_npy(path: Path) -> NDArray[Any]:
    """Mapped, so that a large file is read only as far as it is used."""
    with _explained(path):
        return np.asarray(np.lib.format.open_memmap(path, mode="c"))


def open_npz(path: Path) -> dict[str, NDArray[Any]]:
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        if sum(each.file_size for each in members) > MAX_ARCHIVE_BYTES:
            raise HaltwiseError(
                f"{path}: this unpacks to more than {MAX_ARCHIVE_BYTES >> 30} GB. Save x.npy and y.npy in a folder "
                "instead: those need not fit in memory."
            )
        return {each.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(each)) for each in members}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise HaltwiseError(f"{path}: no such file.") from error
    except OSError as error:
        raise HaltwiseError(f"{path}: cannot be read: {error.strerror or error}.") from error
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        writer = "numpy.savez" if path.suffix.lower() == ".npz" else "numpy.save"
        cause = _OBJECTS if "object" in str(error).lower() else f"it is damaged, cut short, or not from {writer}"
        raise HaltwiseError(f"{path}: {cause}.") from error
