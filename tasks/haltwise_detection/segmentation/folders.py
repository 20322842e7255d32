"""Reads images that each have a mask in a file of its own."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product, starmap
from pathlib import Path
from typing import final

import haltwise
from haltwise_detection.layout import (
    IMAGE_FOLDERS,
    Finder,
    anchored,
    clean,
    folded,
    folder_split,
    glance,
    is_image,
    listed_lines,
    walk,
)
from haltwise_detection.pairs import Pair, split_by_folders
from haltwise_detection.segmentation.targets import MaskFile, value_of
from haltwise_detection.unused import Unused

_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".jpg", ".jpeg")  # A JPEG is found, to be refused with its cause.
_MASK_FOLDER = re.compile(
    r"(.*[ _-])?(masks?|labels?|annot|annotations?|ann_dir|gt|ground[ _-]?truths?|trimaps|segmentation(class|s)?)"
)
_IMAGE_FOLDER = re.compile(rf"(.*[ _-])?({'|'.join(IMAGE_FOLDERS)}|image|img_dir|originals?|inputs?)")
_MARK = re.compile(r"[ _.-](mask|label|gt|seg|segmentation)$|^(mask|label|gt)[ _-]")
_AFFIX = re.compile(rf"{_MARK.pattern}|[ _.-](l|sat|img|image|jpe?g|png)$|^(img|image)[ _-]")
_NAME_LISTS = ("labelmap.txt", "classes.txt", "labels.txt", "class_names.txt", "_classes.csv", "class_dict.csv")
_COLOUR_ROW = re.compile(r"(.+?)\s*[:,;\t]\s*(\d{1,3})\s*[,; ]\s*(\d{1,3})\s*[,; ]\s*(\d{1,3})(:.*|[,;]*)")
_VALUE_ROW = re.compile(r"(\d{1,5})\s*[:,;\t ]\s*(.+?)[,;]*")


@final
class MaskFolders(haltwise.Reader):
    """Images with PNG masks of the same name, in a folder such as masks/, or beside them as NAME_mask.png."""

    target_kind = "pixel_classes"
    priority = 60  # Boxes often lie beside the masks.
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        top = anchored(path)
        return (
            request.target_kind == "pixel_classes"
            and top.is_dir()
            and any(_is_mask(e, top) for e in glance(top, _SUFFIXES))
        )

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        top, finder, unused = anchored(path), Finder(), Unused()
        files = [file for file in walk(top) if is_image(file, request)]
        masks = [file for file in files if _is_mask(file, top)]
        images = [
            file for file in files if not _is_mask(file, top) and folded(file.parent.name) != "segmentationobject"
        ]
        found = _paired(images, masks, top)
        pairs = _in_splits([Pair(each, found.get(each)) for each in images], top, finder, unused)
        if request.needs_targets:
            if not found:
                seen = " and ".join(str(each[0].relative_to(top)) for each in (images, masks) if each)
                raise haltwise.HaltwiseError(f"{path}: no mask has the name of an image; see {seen}. Name them alike.")
            for pair in (pair for pair in pairs if pair.annotation is None):
                unused.pass_over(pair.image, "an image with no mask, or with several, was passed over.")
            for lone in sorted({*masks} - {*found.values()}):
                unused.pass_over(lone, "a mask with no image of its own was passed over.")
        lists = {folder: _name_list(folder, top, finder) for folder in {each.parent for each in masks}}
        names = {file: _names(file) for file in set(lists.values())}
        for pair in pairs:
            if (mask := pair.annotation) or not request.needs_targets:
                target = MaskFile(mask, *names[lists[mask.parent]]) if mask else None
                yield haltwise.Example(pair.image, target, str(pair.image), pair.split)


def _is_mask(file: Path, top: Path) -> bool:
    """By its own name, or by the innermost folder that says what it holds."""
    is_lossless = file.suffix.lower() not in (".jpg", ".jpeg")
    for name in map(folded, reversed(file.parent.relative_to(top).parts)):
        if _IMAGE_FOLDER.fullmatch(name):
            break
        if name in ("mask", "masks") or (is_lossless and _MASK_FOLDER.fullmatch(name)):
            return True
    return _MARK.search(folded(file.stem)) is not None and is_lossless


def _paired(images: list[Path], masks: list[Path], top: Path) -> dict[Path, Path]:
    """Those that are alone in having their name, by whichever way of naming pairs the most."""

    def pairs(has_folders: bool, has_affix: bool) -> dict[Path, Path]:
        groups = defaultdict[tuple[str, ...], tuple[list[Path], ...]](lambda: ([], []))
        for side, files in enumerate((images, masks)):
            for file in files:
                stem = folded(file.stem) if has_affix else _AFFIX.sub("", _AFFIX.sub("", folded(file.stem)))
                groups[*(_place(file, top) if has_folders else ()), stem][side].append(file)
        return {ours[0]: theirs[0] for ours, theirs in groups.values() if len(ours) == len(theirs) == 1}

    return max(starmap(pairs, product((True, False), repeat=2)), key=len)


def _place(file: Path, top: Path) -> Iterator[str]:
    """The folders that an image and its mask have in common: `train_images` and `masks/train` both give `train`."""
    for name in map(folded, file.parent.relative_to(top).parts):
        kind = _MASK_FOLDER.fullmatch(name) or _IMAGE_FOLDER.fullmatch(name)
        if kept := folder_split(kind[1] or "") if kind else folder_split(name) or name:
            yield kept


def _in_splits(pairs: list[Pair], top: Path, finder: Finder, unused: Unused) -> list[Pair]:
    """By their folders, or by Pascal VOC's lists."""
    lists = finder.find(top, "ImageSets", "Segmentation")
    named = {file: split for file in (finder.files(lists) if lists else ()) if (split := folder_split(file.stem))}
    if "train" not in named.values():
        return split_by_folders(pairs, top, unused)
    splits = {folded(line): split for file, split in named.items() for _, line in listed_lines(file)}
    return [Pair(e.image, e.annotation, splits[stem]) for e in pairs if (stem := folded(e.image.stem)) in splits]


def _name_list(folder: Path, top: Path, finder: Finder) -> Path | None:
    """The nearest one above the masks."""
    folders = (each for each in (folder, *folder.parents) if each.is_relative_to(top))
    return next((file for each in folders for name in _NAME_LISTS if (file := finder.find(each, name))), None)


def _names(file: Path | None) -> tuple[dict[int, str], bool]:
    """By value, and whether those are colours. A row is a name and a colour, a value and a name, or only a name."""
    lines = [line.replace('"', "") for _, line in (listed_lines(file) if file else ())]
    is_table = str(file).lower().endswith(".csv")
    lines = _plain_rows(lines) if is_table else lines
    for pattern in (_COLOUR_ROW, _VALUE_ROW):
        rows = [pattern.fullmatch(each) for each in lines]
        if (found := [each for each in rows if each]) and all(rows[1:]) and (rows[0] or is_table):
            if pattern is _VALUE_ROW:
                return {int(row[1]): clean(row[2]) for row in found}, False
            return {int(value_of(*map(int, row.groups()[1:4]))): clean(row[1]) for row in found}, True
    if any(map(_COLOUR_ROW.fullmatch, lines)) or (is_table and any("," in each for each in lines)):
        odd = next((each for each in lines[1:] if not _COLOUR_ROW.fullmatch(each)), lines[0])
        raise haltwise.HaltwiseError(
            f"{file}: the row {odd[:60]!r} is not like the others. Give each class a name and a colour, as in "
            "road,128,0,0, or a value and a name, as in 1,road."
        )
    named = (each for each in lines if each != "__ignore__")  # Labelme lists it first, and numbers it -1.
    return dict(enumerate(map(clean, named))), False


def _plain_rows(lines: list[str]) -> list[str]:
    """Parted by commas. Under a header that names the channels, each is a name and its colour, and nothing else."""
    rows = [[re.sub(r"(?<=\d)\.0+$", "", cell.strip()) for cell in re.split("[,;\t]", line)] for line in lines]
    for start, row in enumerate(rows):
        header = [cell.lower() for cell in row]
        name = next((each for each in ("name", "class_name", "class_names", "class", "label") if each in header), None)
        for channels in (("r", "g", "b"), ("red", "green", "blue")) if name else ():
            if {*channels} <= {*header}:
                named = (dict(zip(header, each, strict=False)) for each in rows[start:])
                rows = [[each.get(key or "", "") for key in (name, *channels)] for each in named]
                return [",".join(each) for each in rows if any(each)]
    return [",".join(each).rstrip(",") for each in rows if any(each)]
