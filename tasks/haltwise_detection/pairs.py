"""Decides which images count, and in which split, in the formats that have one annotation file for each image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

import haltwise
from haltwise_detection.layout import IMAGE_FOLDERS, folded, folder_split, report
from haltwise_detection.unused import Unused


@final
@dataclass(frozen=True, slots=True)
class Pair:
    image: Path
    annotation: Path | None
    split: str | None = None


def split_by_folders(pairs: Sequence[Pair], top: Path, unused: Unused) -> list[Pair]:
    """Take splits from the folders below `top`, and leave out pictures that merely lie near the data."""
    annotated = {pair.image.parent for pair in pairs if pair.annotation}
    placed = []
    for pair in pairs:
        folder = pair.image.parent
        names = folder.relative_to(top).parts if folder.is_relative_to(top) else ()
        split = next(filter(None, map(folder_split, names)), None)
        if split or not annotated or folder in annotated or any(folded(name) in IMAGE_FOLDERS for name in names):
            placed.append(replace(pair, split=split))
        else:
            unused.pass_over(pair.image, "an image in a folder with no annotations was passed over.")
    # Splitting scripts leave the originals beside their copies. A lone "train" folder may be a class, though.
    splits = {pair.split for pair in placed}
    if "train" not in splits or splits <= {"train", None}:
        return placed
    for pair in placed:
        if pair.split is None:
            unused.pass_over(pair.image, "an image outside the splits' folders was passed over.")
            unused.account_for([pair.annotation])
    return [pair for pair in placed if pair.split]


def once_each(pairs: Iterable[Pair]) -> list[Pair]:
    """An image stays in the first split that names it, so that no score comes from what was trained on."""
    kept: dict[Path, Pair] = {}
    for pair in pairs:
        first = kept.setdefault(pair.image, pair)
        if first.split != pair.split:
            cause = f"an image of the {pair.split} split is also in the {first.split} split, and was kept only there."
            haltwise.notice(cause, where=str(pair.image))
    return list(kept.values())


def labelled(pairs: Sequence[Pair], kind: str, hint: str) -> Iterator[Pair]:
    """One image with no annotation file has no objects. A whole split of them was never labelled."""
    annotated = {pair.split for pair in pairs if pair.annotation}
    told = set()
    for pair in pairs:
        if pair.split in annotated:
            if pair.annotation is None:
                haltwise.notice(f"an image with no {kind} was taken to have no objects.", where=str(pair.image))
            yield pair
        elif pair.split not in told:
            told.add(pair.split)
            if pair.split == "test" and annotated:
                haltwise.notice(f"the test split has no {kind}s, so it was passed over.", where=str(pair.image.parent))
            else:
                report(str(pair.image.parent), f"no image here has a matching {kind}. {hint}")
