"""Reads class folders."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import final

import haltwise

_LITTER = frozenset({"__macosx", "@eadir", "__pycache__", "thumbs.db", "desktop.ini"})


@final
class ClassFolders(haltwise.Reader):
    """A folder for each class, named after it, with that class's files anywhere inside."""

    target_kind = "label"

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        files = (file for folder in _classes(path) for file in _files(folder))
        return path.is_dir() and any(file.suffix.lower() in request.suffixes for file in files)

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        strays = [file for file in sorted(path.iterdir()) if file.is_file() and _is_visible(file.name)]
        strays = [file for file in strays if file.suffix.lower() in request.suffixes - {".txt"}]
        for folder in _classes(path):
            for file in _files(folder):
                if file.suffix.lower() in request.suffixes:
                    yield haltwise.Example(file, folder.name, str(file))
                else:
                    strays.append(file)
        if strays and request.is_inline is not None:  # Until the modality is known, a stray file is not known either.
            haltwise.notice(f"passed over {len(strays):,} stray file(s), such as {strays[0]}.")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _classes(path: Path) -> Iterator[Path]:
    yield from (child for child in sorted(path.iterdir()) if child.is_dir() and _is_visible(child.name))


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise haltwise.HaltwiseError(f"{error.filename}: cannot be read: {error.strerror}.") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(filter(_is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(_is_visible, names)))
