"""Reads the IDX files in which MNIST and its relatives come."""

import gzip
import math
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

import haltwise

_IMAGES = re.compile(r"(?P<prefix>.*)images(?P<dot>[-._])idx3(?P<rest>-ubyte(\.gz)?)", re.IGNORECASE)
_SPLITS = {"train": "train", "t10k": "test", "test": "test", "val": "validation", "valid": "validation"}
_MOST_BYTES = 8 << 30
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@final
class IdxFiles(haltwise.Reader):
    """MNIST-style pairs, such as train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not."""

    target_kind = "label"
    priority = 20
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        return bool(_image_files(path))

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        files = _image_files(path)
        if len(sets := sorted({re.split(r"train|t10k|test|val|images", file.name.lower())[0] for file in files})) > 1:
            haltwise.notice(f"{len(sets)} sets of IDX files are read as one: {', '.join(sets)}. Move the others away.")
        for file in files:
            images = _map(file, axes=3)
            labels = _map(_label_file(file), axes=1).tolist() if request.needs_targets else [None] * len(images)
            if len(labels) != len(images):
                raise haltwise.HaltwiseError(f"{file} holds {len(images):,} images, but has {len(labels):,} labels.")
            named = [_SPLITS[word] for word in re.split(r"[-._]", file.name.lower()) if word in _SPLITS]
            split = named[0] if named and path.is_dir() else None
            for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                yield haltwise.Example(image, label, f"{file}, image {index}", split)


def _image_files(path: Path) -> list[Path]:
    """Where a file lies beside its own archive, as torchvision leaves them, the unpacked one is taken."""
    files = [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if not file.name.startswith(".")]
    files = [file for file in files if file.is_file() and _IMAGES.fullmatch(file.name)]
    return [file for file in files if not (file.suffix == ".gz" and file.with_suffix("") in files)]


def _label_file(images: Path) -> Path:
    name = _IMAGES.sub(r"\g<prefix>labels\g<dot>idx1-ubyte", images.name).lower()
    for file in sorted(images.parent.iterdir()):
        if file.name.lower() in (name, f"{name}.gz"):
            return file
    raise haltwise.HaltwiseError(f"{images}: its labels, {name}, are not beside it.")


def _map(path: Path, axes: int) -> NDArray[Any]:
    """The array, mapped from disk so that it need not fit in memory. An archive is unpacked to a nameless file."""
    try:
        with path.open("rb") as file:
            is_archive = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if is_archive else path.open("rb") as file, tempfile.TemporaryFile() as unpacked:
            if not (header := file.read(4 + 4 * axes)):
                raise EOFError("it is empty")
            if len(header) < 4 + 4 * axes or header[:2] != b"\0\0" or header[2] not in _TYPES or header[3] != axes:
                raise haltwise.HaltwiseError(f"{path}: is not an IDX file with {axes} axes.")
            shape, dtype = np.frombuffer(header[4:], ">u4").tolist(), np.dtype(_TYPES[header[2]])
            declared = math.prod(shape) * dtype.itemsize
            if is_archive and declared > _MOST_BYTES:
                raise haltwise.HaltwiseError(
                    f"{path}: this unpacks to more than {_MOST_BYTES >> 30} GB. Unpack it first."
                )
            unpacked.write(header)
            while is_archive and unpacked.tell() <= len(header) + declared and (piece := file.read(1 << 20)):
                unpacked.write(piece)
            unpacked.flush()
            body = np.asarray(np.memmap(unpacked if is_archive else path, mode="r"))[len(header) :]
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise haltwise.HaltwiseError(f"{path}: cannot be read ({error}). Copy it again.") from error
    if len(body) != declared:
        held = "more" if len(body) > declared else f"{len(body):,}"
        raise haltwise.HaltwiseError(f"{path}: declares {declared:,} bytes, but holds {held}. Copy it again.")
    return body.view(dtype).reshape(shape)
