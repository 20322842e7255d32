"""Names what a data set holds and detection does not use: masks, key points and attributes, and files."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import final

import haltwise
from haltwise_detection.layout import Finder, is_image, walk

_BLANKS = ("", "0", "0.0", "false", "none", "unspecified", "unknown")
_NOTES = re.compile(r"(readme|licen[cs]e)(\..*)?|.*\.cache|thumbs\.db|desktop\.ini", re.IGNORECASE)
_LISTED = 10


def says_something(value: object) -> bool:
    """Exporters write every field, mostly with a value that means nothing was marked."""
    return bool(value) and (isinstance(value, list | dict) or str(value).strip().lower() not in _BLANKS)


@final
class Unused:
    """Counts over one reading, so that each kind gets one notice however many files and rows have it."""

    def __init__(self) -> None:
        self.fields = Counter[str]()
        self._accounted: set[Path | None] = set()

    def account_for(self, files: Iterable[Path | None]) -> None:
        """These are used, or have a message of their own."""
        self._accounted.update(files)

    def pass_over(self, file: Path, cause: str) -> None:
        self._accounted.add(file)
        haltwise.notice(cause, where=str(file))

    def tell(self, path: Path, images: Iterable[Path], request: haltwise.ReadRequest) -> None:
        """Where `path` is one file of a data set, only the folders of its `images` are looked through."""
        if not (request.is_training and request.needs_targets and (images := set(images))):
            return
        if self.fields:
            learned = (
                "segmentation learns outlines"
                if request.target_kind == "pixel_classes"
                else "detection learns upright boxes"
            )
            cause = f"{learned}, and no setting uses the rest: {_counted(self.fields)}."
            haltwise.notice(cause, where=str(path))
        if path.is_dir():
            top, files = path, walk(path)
        else:
            top, finder = path.parent, Finder()
            beside = (file for folder in sorted({each.parent for each in images}) for file in finder.files(folder))
            files = (file for file in beside if is_image(file, request))
        known = images | self._accounted
        if rest := [file for file in files if file not in known and not _NOTES.fullmatch(file.name)]:
            haltwise.notice(
                f"{len(rest):,} file(s) are not used: {_counted(_kinds(rest, top))}. To use an image, list it in a "
                "split's annotations. To read other annotations, give their file, or set data.reader.",
                where=str(path),
            )


def _kinds(files: list[Path], top: Path) -> Counter[str]:
    """Files of one folder and ending count together, unless they are few."""
    named = (file.relative_to(top) if file.is_relative_to(top) else file for file in files)
    return Counter(str(file if len(files) <= _LISTED else file.with_name(f"*{file.suffix}")) for file in named)


def _counted(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name} ({count:,})" if count > 1 else name for name, count in counts.most_common(_LISTED))
    return listed + f" and {len(counts) - _LISTED:,} more" * (len(counts) > _LISTED)
