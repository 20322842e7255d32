"""Reads class folders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import final

import haltwise
from haltwise_runtime.examples import suffix_among

_LITTER = frozenset({"__macosx", "@eadir", "__pycache__", "thumbs.db", "desktop.ini"})
_NOTES = re.compile(r"(readme|licen[cs]e)(\.(txt|md|rst))?", re.IGNORECASE)
_MASKS = re.compile(r"(.*[-_ ])?(masks?|labels?|annotations?|segmentations?|ground[-_ ]?truth|gt)", re.IGNORECASE)
_SPLITS = frozenset({"train", "training", "validation", "valid", "val", "dev", "test", "testing"})


@final
class ClassFolders(haltwise.Reader):
    """A folder for each class, named after it, with that class's files anywhere inside."""

    target_kind = "label"

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        folders = list(_classes(path)) if path.is_dir() else []
        # One folder that holds no input itself is not a class, but the folder round a download.
        files = folders[0].iterdir() if len(folders) == 1 else (file for each in folders for file in _files(each))
        inputs = (file for file in files if suffix_among(file, request.suffixes) and not _NOTES.fullmatch(file.name))
        return any(each.stem.lower() not in _SPLITS for each in inputs)

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        folders = list(_classes(path))
        if request.needs_targets and len(folders) > 1 and all(each.name.lower() in _SPLITS for each in folders):
            raise haltwise.HaltwiseError(
                f"{path}: {' and '.join(each.name for each in folders)} could be classes, or splits without labels. "
                "Put a folder for each class inside each split, or list the files and their labels in a table."
            )
        inner = [each for folder in folders for each in _classes(folder) if each.name.lower() in _SPLITS]
        if inner and request.is_training:
            haltwise.notice(
                f"{len(inner):,} folder(s) inside classes, such as {inner[0]}, are not taken for splits. "
                "To use them so, put the classes inside the splits."
            )
        masks = [each for folder in folders for each in _classes(folder) if _MASKS.fullmatch(each.name)]
        if masks and request.is_training:
            haltwise.notice(
                f"{len(masks):,} folder(s) inside classes, such as {masks[0]}, are read like the rest of their class. "
                "If they hold masks or labels, and not inputs, move them away."
            )
        strays = [file for file in sorted(path.iterdir()) if file.is_file() and _is_visible(file.name)]
        strays, empty = [file for file in strays if not _NOTES.fullmatch(file.name)], []
        for folder in folders:
            files = list(_files(folder))
            inputs = [file for file in files if suffix_among(file, request.suffixes)]
            strays += [file for file in files if not suffix_among(file, request.suffixes)]
            empty += [] if inputs else [folder.name]
            yield from (haltwise.Example(file, folder.name, str(file)) for file in inputs)
        if request.is_inline is None:  # Until the modality is known, a stray file is not known either.
            return
        if strays:
            haltwise.notice(
                f"passed over {len(strays):,} stray file(s), such as {strays[0]}. An input lies in the folder of its "
                f"class, and ends in {', '.join(sorted(request.suffixes))}. To read a table, give it as the data."
            )
        if empty:
            haltwise.notice(f"{len(empty):,} folder(s) hold no input, and so are no class: {', '.join(empty[:10])}.")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _classes(path: Path) -> Iterator[Path]:
    yield from (child for child in sorted(path.iterdir()) if child.is_dir() and _is_visible(child.name))


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise haltwise.HaltwiseError(f"{error.filename}: cannot be read: {error.strerror}.") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        if links := [name for name in folders if Path(parent, name).is_symlink()]:
            haltwise.notice("links to folders inside a class are not followed.", where=str(Path(parent, links[0])))
        folders[:] = sorted(filter(_is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(_is_visible, names)))
