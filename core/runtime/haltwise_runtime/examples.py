"""A labelled input, before anything is decoded."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from haltwise_runtime.errors import HaltwiseError, as_known, notice

_NAMED_FILES = 20


@final
@dataclass(frozen=True)
class Excerpt:
    """A part of a file, as a table's row picks it: `fields` holds the row's `Modality.excerpt_columns`."""

    path: Path
    fields: Mapping[str, str]
    start: str = ""
    """The cell of the first of those columns, which tells one part of a file from another."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@final
@dataclass(frozen=True, slots=True)
class Example:
    source: Any
    """What the modality reads: a `Path`, an `Excerpt`, text, or an object in memory."""
    target: Any
    where: str
    """Its place in the user's data, for messages: "train.csv:12"."""
    split: str | None = None
    """Set where the data itself says so."""
    group: str | None = None
    """Examples of one group, such as a speaker, are never cut into different splits."""
    id: str | int | None = None
    """The user's own name for it, such as a COCO image's id."""
    error: str | None = None
    """Why this row cannot be used, as with an empty cell."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put an example's place in front of any error raised inside."""
    try:
        yield
    except HaltwiseError as error:
        if str(error).startswith(as_known(where)):
            raise
        raise HaltwiseError(f"{where}: {error}") from error
    except Exception as error:
        note_place(error, where)
        raise


def note_place(error: Exception, where: str) -> None:
    """A plugin's own exception keeps its type, and gains the input that it failed on."""
    if not hasattr(error, "__notes__"):
        error.add_note(f"in {where}")


def suffix_among(name: str | os.PathLike[str], suffixes: Collection[str]) -> str | None:
    """The longest of these endings that a file has. One may have several dots, as `.fa.gz` has."""
    lowered = os.fspath(name).lower()
    return max(filter(lowered.endswith, suffixes), key=len, default=None)


def files_in(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The inputs that lie in a folder itself. Whatever else is there is named."""
    children = [each for each in sorted(path.iterdir()) if not each.name.startswith(".")] if path.is_dir() else [path]
    files = [each for each in children if suffix_among(each, suffixes) and not each.is_dir()]
    others = sorted((not each.is_dir(), each.name) for each in {*children} - {*files})
    if files and others:
        listed = ", ".join(name + "/" * (not is_file) for is_file, name in others[:_NAMED_FILES])
        notice(
            f"{len(others):,} subfolder(s) or file(s) of other endings are not read: "
            f"{listed}{', ...' * (len(others) > _NAMED_FILES)}. To read one, give its own path.",
            where=str(path),
        )
    return files
