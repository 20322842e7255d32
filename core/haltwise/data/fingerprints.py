"""Names an input by its content, so that it is recognised after its file is moved or its table reordered."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Excerpt


def fingerprint(source: object) -> str:
    """Saved in model folders: a change here makes every stored split unrecognisable."""
    digest = hashlib.blake2b(digest_size=8)
    for piece in _content(source):
        digest.update(piece)
    return digest.hexdigest()


def _content(source: object) -> Iterator[bytes]:
    if isinstance(source, os.PathLike):
        yield from _file_content(Path(source))
        if isinstance(source, Excerpt):  # Parts that start alike are one input, however their ends are written.
            yield _start(source.start).encode()
    elif isinstance(source, str | int | float):
        yield str(source).encode(errors="surrogatepass")
    elif isinstance(source, Mapping):
        yield from _content([source[name] for name in sorted(source, key=str)])
    elif isinstance(source, tuple | list):
        for part in source:
            yield from _content(part)
    elif isinstance(source, torch.Tensor):
        yield source.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    else:
        array = np.asarray(source)  # Arrays and PIL images.
        yield repr(source).encode() if array.dtype == object else array.tobytes()


def _start(cell: str) -> str:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return cell
    return repr(number) if number else ""


def _file_content(path: Path, probes: int = 4, probe_bytes: int = 16_384) -> Iterator[bytes]:
    """A small file whole; of a large one, its size and evenly spaced stretches."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            yield str(size).encode()
            for probe in range(probes):
                file.seek(probe * max(probe_bytes, (size - probe_bytes) // (probes - 1)))
                yield file.read(probe_bytes)
    except FileNotFoundError as error:
        raise HaltwiseError(f"{path}: no such file.") from error
    except OSError as error:
        raise HaltwiseError(f"{path}: cannot be read: {error.strerror}.") from error
