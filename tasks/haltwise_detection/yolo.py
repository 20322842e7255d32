"""Reads YOLO data sets."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import final

import haltwise
from haltwise_detection.layout import (
    IMAGE_FOLDERS,
    Finder,
    anchored,
    folded,
    folder_split,
    glance,
    is_image,
    listed_lines,
    peek,
    report,
    walk,
)
from haltwise_detection.pairs import Pair, labelled, once_each, split_by_folders
from haltwise_detection.targets import Box, Objects
from haltwise_detection.yolo_yaml import Description, is_description, is_name_list, read_description, read_name_list

_ROW = re.compile(r"\S+([ \t]+[-+.0-9][-+.,0-9eE]*){4}")
_PART_FOLDERS = (*IMAGE_FOLDERS, "labels", "data", "obj")
_OVERSHOOT = 0.5  # A share this far outside the image is a sloppy box. Further out, it is a number of pixels.


@final
class YoloFolder(haltwise.Reader):
    """YOLO: a .txt file of boxes for each image, with the classes named in data.yaml, classes.txt or obj.names."""

    target_kind = "boxes"
    priority = 40
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        path, finder = anchored(path), Finder()
        files = _describing_files(path, finder)
        if not files or (is_description(files[0]) and path in (files[0], files[0].parent)):
            return bool(files)
        # LabelImg leaves a classes.txt among VOC files too.
        folders = [path, *_label_folders(path, finder)]
        return any(_has_rows(file) for folder in folders for file in glance(folder, ".txt"))

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        path, finder = anchored(path), Finder()
        top = path if path.is_dir() else path.parent
        files = _describing_files(path, finder)
        if (description := _description(files, top, finder)) is None:
            return
        pairs = _pairs(description, top, finder, request)
        if not request.needs_targets:
            yield from (haltwise.Example(pair.image, None, str(pair.image), pair.split) for pair in pairs)
            return
        # Splits that were labelled apart may each number the classes in their own way.
        own_names = {file.parent: read_name_list(file) for file in files if is_name_list(file)}
        for pair in labelled(pairs, "label file", "Put them in labels/, next to images/, or beside the images."):
            file, boxes = pair.annotation or pair.image, []
            if pair.annotation:
                names = next(filter(None, map(own_names.get, file.parents)), description.names)
                with haltwise.checking(str(file)):
                    boxes = _boxes(file, names, description.has_keypoints)
            yield haltwise.Example(pair.image, Objects(tuple(boxes), is_relative=True), str(file), pair.split)
        _notice_lost_labels(pairs, finder, request)


def _is_part(folder: Path) -> bool:
    return folded(folder.name) in _PART_FOLDERS or folder_split(folder.name) is not None


def _describing_files(path: Path, finder: Finder) -> list[Path]:
    """The YAML files here, or else the lists of names here and below, or else whichever lies above one split."""
    if not path.is_dir():
        return [path] if is_description(path) else []

    def with_parts(folder: Path, depth: int) -> list[Path]:
        children = filter(_is_part, finder.folders(folder) if depth else ())
        return [folder, *(each for child in children for each in with_parts(child, depth - 1))]

    upwards = [path]
    while len(upwards) < 3 and _is_part(upwards[-1]):
        upwards.append(upwards[-1].parent)
    for folder in upwards:
        if files := list(filter(is_description, finder.files(folder))):
            return [file for file in files if folded(file.stem) in ("data", "dataset")] or files
    for folders in [with_parts(path, 2) + _label_folders(path, finder), *(with_parts(up, 1) for up in upwards[1:])]:
        if files := [file for folder in dict.fromkeys(folders) for file in finder.files(folder) if is_name_list(file)]:
            return files
    return []


def _description(files: Sequence[Path], top: Path, finder: Finder) -> Description | None:
    if not files:
        raise haltwise.HaltwiseError(f"{top}: the classes have no names. Add a data.yaml or a classes.txt.")
    if is_name_list(files[0]):
        return Description(read_name_list(files[0]), {}, [top])
    if len(files) > 1:
        raise haltwise.HaltwiseError(f"{top}: both {files[0].name} and {files[1].name} name classes. Give one of them.")
    return read_description(files[0], finder, needs_sources=files[0].parent == top)


def _pairs(description: Description, top: Path, finder: Finder, request: haltwise.ReadRequest) -> list[Pair]:
    label_folders: dict[Path, list[Path]] = {}

    def pair(image: Path, split: str | None) -> Pair:
        if (folder := image.parent) not in label_folders:
            label_folders[folder] = _label_folders(folder, finder)
        labels = (finder.find(each, f"{image.stem}.txt") for each in label_folders[folder])
        return Pair(image, next(filter(None, labels), None), split)

    sources = description.sources or _image_lists(top, finder)
    if not sources:
        return split_by_folders([pair(file, None) for file in walk(top) if is_image(file, request)], top)
    return once_each(
        pair(image, split)
        for split in ("train", "validation", "test")
        for source in sources.get(split, ())
        for image in _images(source, description.roots, finder, request)
    )


def _image_lists(top: Path, finder: Finder) -> dict[str, list[Path]]:
    """Darknet's train.txt and its siblings, as opposed to the labels of a picture of a train."""
    lists: dict[str, list[Path]] = {}
    for file in finder.files(top):
        if file.suffix.lower() == ".txt" and (split := folder_split(file.stem)) and peek(file, 64):
            lists.setdefault(split, []).extend([] if _has_rows(file) else [file])
    return lists if lists.get("train") else {}


def _images(source: Path, roots: Sequence[Path], finder: Finder, request: haltwise.ReadRequest) -> list[Path]:
    if source.is_dir() or is_image(source, request):
        images = [file for file in (walk(source) if source.is_dir() else [source]) if is_image(file, request)]
        if not images:
            haltwise.notice("a split's folder holds no images.", where=str(source))
        return images
    images = []
    with haltwise.checking(str(source)):
        for where, line in listed_lines(source):
            if image := finder.locate(line, [source.parent, *roots]):
                images.append(image)
            else:
                report(where, f"the image {line!r:.200} was not found. Add it, or remove this line.")
    return images


def _label_folders(images: Path, finder: Finder) -> list[Path]:
    places = [finder.counterpart(images, IMAGE_FOLDERS, ["labels"]), images, finder.find(images, "labels")]
    return list(filter(None, places))


def _has_rows(file: Path) -> bool:
    return bool(_ROW.match(peek(file, 512))) and not is_name_list(file)


def _notice_lost_labels(pairs: Iterable[Pair], finder: Finder, request: haltwise.ReadRequest) -> None:
    """Compared with all the images in a folder, since a list may leave some out on purpose."""
    stems: dict[Path, set[str]] = {}
    for folder in dict.fromkeys(pair.image.parent for pair in pairs):
        found = {folded(file.stem) for file in finder.files(folder) if is_image(file, request)}
        for labels in _label_folders(folder, finder):
            stems.setdefault(labels, set()).update(found)
    for labels, known in stems.items():
        for file in finder.files(labels):
            if file.suffix.lower() == ".txt" and folded(file.stem) not in known and _has_rows(file):
                haltwise.notice("a label file with no image was passed over.", where=str(file))


def _boxes(file: Path, names: Mapping[int, str], has_keypoints: bool) -> list[Box]:
    boxes = []
    for where, line in listed_lines(file):
        with haltwise.checking(where):
            index, *values = map(_number, line.split()[: 5 if has_keypoints else None])
            corners = _corners(values)
            if not index.is_integer() or int(index) not in names:
                known = f"{len(names)} named classes ({min(names)} to {max(names)})"
                raise haltwise.HaltwiseError(f"class {index:g} is not among the {known}. Mend it, or add its name.")
            boxes.append(Box(corners, names[int(index)], int(index), where=where))
    return boxes


def _number(word: str) -> float:
    try:
        if math.isfinite(value := float(word)):
            return value
    except ValueError:
        pass
    raise haltwise.HaltwiseError(f"{word!r:.40} is not a number. Write each row like `0 0.5 0.5 0.25 0.1`.")


def _corners(values: Sequence[float]) -> tuple[float, float, float, float]:
    is_box = len(values) in (4, 5)  # The fifth is a confidence.
    if not is_box and (len(values) < 6 or len(values) % 2):
        cause = f"this row has {len(values) + 1} value(s)."
        raise haltwise.HaltwiseError(f"{cause} Give a class, then the centre's x and y, the width and the height.")
    shares = values[:4] if is_box else values
    if wild := [value for value in shares if not -_OVERSHOOT <= value <= 1 + _OVERSHOOT]:
        cause = f"{wild[0]:g} looks like pixels, but YOLO coordinates run from 0 to 1."
        raise haltwise.HaltwiseError(f"{cause} Divide them by the image's width and height.")
    if is_box:
        x, y, width, height = shares
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return min(shares[::2]), min(shares[1::2]), max(shares[::2]), max(shares[1::2])
