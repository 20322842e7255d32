"""Finds files in a data set's folders, though its annotations may have been written on another machine."""

import codecs
import os
import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import final

import haltwise

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = frozenset({"obj", "data", "set", "split", "annotations", "labels", *IMAGE_FOLDERS})
_LITTER = frozenset({"__macosx", "@eadir", "__pycache__"})
# Until the modality is known, a request lists the endings of text and audio too.
_NOT_IMAGES = re.compile(
    r"\.(txt|json|xml|npy|wav|flac|og[ga]|opus|mp[34]|aiff?|caf|m4[ab]|aac|wma|amr|web[am]|mk[av]|mov|3gp)"
)


def clean(name: str) -> str:
    """Without the differences that nobody can see, which would make two classes of one."""
    return unicodedata.normalize("NFC", name.replace("\xa0", " ").replace("\0", "").strip())


def folded(name: str) -> str:
    """A file's name as Windows and macOS compare it."""
    return clean(name).casefold()


def anchored(path: Path) -> Path:
    """The path with its parents in sight. Links stay, because the labels lie beside a link, not beside its target."""
    return path.resolve() if ".." in path.parts else path.absolute()


def path_parts(written: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", written.strip()) if part not in ("", ".")]


def is_image(path: Path, request: haltwise.ReadRequest) -> bool:
    suffix = path.suffix.lower()
    return suffix in request.suffixes and not _NOT_IMAGES.fullmatch(suffix)


def file_split(stem: str) -> str | None:
    """The one split that a name such as `instances_val2017` mentions."""
    named = {_SPLITS[word] for word in re.findall("[a-z]+", stem.lower()) if word in _SPLITS}
    return named.pop() if len(named) == 1 else None


def folder_split(name: str) -> str | None:
    """Stricter than for a file: `train2017` and `obj_train_data` are splits, but `train_station` is a subject."""
    words = re.findall("[a-z]+", name.lower())
    return file_split(name) if all(word in _SPLITS or word in _FILLERS for word in words) else None


def report(where: str, cause: str) -> None:
    """An error after which a check goes on."""
    with haltwise.checking(where):
        raise haltwise.HaltwiseError(cause)


def listed_lines(file: Path) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is neither blank nor a comment."""
    for number, line in enumerate(haltwise.read_text(file).split("\n"), start=1):
        if (text := line.strip(" \t\xa0\ufeff\x1a")) and not text.startswith("#"):
            yield f"{file}:{number}", text


def peek(file: Path, size: int, *, at_end: bool = False) -> str:
    """Roughly how a file begins or ends. Without its zero bytes, UTF-16 shows its ASCII too."""
    try:
        with file.open("rb") as stream:
            stream.seek(max(0, file.stat().st_size - size) if at_end else 0)
            content = stream.read(size).replace(b"\0", b"")
    except OSError:
        return ""
    return content.lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16).decode(errors="replace").replace("\r", "\n").lstrip()


def glance(top: Path, suffix: str | tuple[str, ...]) -> Iterator[Path]:
    """A few files with this ending from each folder near the top, at a cost that does not grow with the tree."""
    queue = deque([top])
    for _ in range(100):
        if not queue:
            return
        folder = queue.popleft()
        try:
            with os.scandir(folder) as entries:
                seen = [entry for entry in islice(entries, 2_000) if _is_visible(entry.name)]
            queue.extend(sorted(Path(entry.path) for entry in seen if entry.is_dir()))
            files = [entry.path for entry in seen if entry.name.lower().endswith(suffix) and entry.is_file()]
        except OSError:
            continue
        yield from map(Path, files[:20])


def walk(top: Path) -> Iterator[Path]:
    """Every visible file, in order. Links to folders are followed, except back up."""

    def visit(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:
            return
        try:
            with os.scandir(folder) as entries:
                children = sorted((entry.name, entry.is_dir()) for entry in entries if _is_visible(entry.name))
        except OSError as error:
            report(str(folder), f"cannot be read ({error.strerror}). Allow reading it, or move it away.")
            return
        for name, is_folder in children:
            yield from visit(folder / name, above | {real}) if is_folder else [folder / name]

    return visit(top, frozenset())


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


@final
class Finder:
    """Looks names up whatever their case and Unicode form, listing each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, tuple[dict[str, bool], dict[str, str]]] = {}

    def files(self, folder: Path) -> list[Path]:
        return [folder / name for name, is_folder in self._listing(folder)[0].items() if not is_folder]

    def folders(self, folder: Path) -> list[Path]:
        return [folder / name for name, is_folder in self._listing(folder)[0].items() if is_folder]

    def find(self, folder: Path, *parts: str) -> Path | None:
        for part in parts:
            exact, loose = self._listing(folder)
            if part == "..":
                folder = folder.parent
            elif name := part if part in exact else loose.get(folded(part)):
                folder = folder / name
            else:
                return None
        return folder

    def locate(self, written: str, folders: Sequence[Path], *, keep: int = 1) -> Path | None:
        """Where a written path leads from one of `folders`. Failing that, its longest end of `keep` parts or more."""
        parts = path_parts(written)
        if os.path.isabs(written) and os.path.exists(written):  # noqa: PTH110, PTH117 (pathlib raises on odd names)
            return Path(written)
        for start in range(max(1, len(parts) - keep + 1)):
            for folder in folders:
                if found := self.find(folder, *parts[start:]):
                    return found
        return None

    def counterpart(self, folder: Path, old: Collection[str], new: Sequence[str]) -> Path | None:
        """From `images/train` to `labels/train`: the last folder named as in `old`, swapped for one in `new`."""
        parts = folder.parts
        for index in reversed(range(1, len(parts))):
            if folded(parts[index]) in old:
                found = (self.find(Path(*parts[:index]), name, *parts[index + 1 :]) for name in new)
                return next(filter(None, found), None)
        return None

    def _listing(self, folder: Path) -> tuple[dict[str, bool], dict[str, str]]:
        if folder not in self._listings:
            try:
                with os.scandir(folder) as entries:
                    exact = dict(sorted((each.name, each.is_dir()) for each in entries if _is_visible(each.name)))
            except OSError:
                exact = {}
            self._listings[folder] = exact, {folded(name): name for name in exact}
        return self._listings[folder]
