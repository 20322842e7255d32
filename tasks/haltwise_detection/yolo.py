"""Reads YOLO data sets."""

import re
from collections import Counter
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
from haltwise_detection.outlines import polygons
from haltwise_detection.pairs import Pair, labelled, once_each, split_by_folders
from haltwise_detection.targets import Box, Objects
from haltwise_detection.unused import Unused
from haltwise_detection.yolo_rows import Row, Shape, advice, corners, guess_shape, read_rows, unused_part
from haltwise_detection.yolo_yaml import Description, is_description, is_name_list, read_description, read_name_list

_ROW = re.compile(r"\S+([ \t]+[-+.0-9][-+.,0-9eE]*){4}")
_PART_FOLDERS = (*IMAGE_FOLDERS, "labels", "data", "obj")


@final
class YoloFolder(haltwise.Reader):
    """YOLO: a .txt file of boxes or polygons for each image, with names in data.yaml, classes.txt or obj.names."""

    target_kind = ("boxes", "pixel_classes")
    priority = 40
    finds_splits = True

    class Options(haltwise.Options):
        rows: Shape | None = None
        """Whether a long row is a polygon, or a box with more after it. By default the rows themselves tell."""

    options: Options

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
        pairs = _pairs(description, top, finder, request, unused := Unused())
        if not request.needs_targets:
            yield from (haltwise.Example(pair.image, None, str(pair.image), pair.split) for pair in pairs)
            return
        # Splits that were labelled apart may each number the classes in their own way.
        own_names = {file.parent: read_name_list(file) for file in files if is_name_list(file)}
        kept = list(labelled(pairs, "label file", "Put them in labels/, next to images/, or beside the images."))
        rows: dict[Path | None, list[Row]] = {}
        for file in filter(None, (pair.annotation for pair in kept)):
            with haltwise.checking(str(file)):
                rows[file] = list(read_rows(file))
        given: Shape | None = self.options.rows or ("box" if description.has_keypoints else None)
        every = [row for each in rows.values() for row in each]
        is_mask = request.target_kind == "pixel_classes"
        shape = given or guess_shape(every)
        for pair in kept:
            file = pair.annotation or pair.image
            names = next(filter(None, map(own_names.get, file.parents)), description.names)
            boxes = _boxes(rows.get(pair.annotation, ()), names, shape, is_guess=given is None, has_outlines=is_mask)
            yield haltwise.Example(pair.image, Objects(boxes, is_relative=True), str(file), pair.split)
        if request.is_training and not is_mask:
            for part, count in Counter(filter(None, (unused_part(row, shape) for row in every))).items():
                is_guess = given is None and any(
                    len(row.values) > 5 and unused_part(row, shape) == part for row in every
                )
                more = f" {advice(shape)}" if is_guess else ""
                haltwise.notice(f"only boxes are used, and not {part}: {count:,} row(s).{more}", where=str(path))
        _notice_lost_labels(pairs, finder, request, unused)
        unused.account_for([*files, description.name_list, *rows])
        is_within = all(pair.image.is_relative_to(top) for pair in pairs)
        unused.tell(top if is_within else path, (pair.image for pair in pairs), request)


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


def _pairs(
    description: Description, top: Path, finder: Finder, request: haltwise.ReadRequest, unused: Unused
) -> list[Pair]:
    label_folders: dict[Path, list[Path]] = {}

    def pair(image: Path, split: str | None) -> Pair:
        if (folder := image.parent) not in label_folders:
            label_folders[folder] = _label_folders(folder, finder)
        labels = (finder.find(each, f"{image.stem}.txt") for each in label_folders[folder])
        return Pair(image, next(filter(None, labels), None), split)

    sources = description.sources or _image_lists(top, finder)
    if not sources:
        return split_by_folders([pair(file, None) for file in walk(top) if is_image(file, request)], top, unused)
    unused.account_for(source for listed in sources.values() for source in listed)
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
                report(where, "the image on this line was not found. Add it, or remove the line.")
    return images


def _label_folders(images: Path, finder: Finder) -> list[Path]:
    places = [finder.counterpart(images, IMAGE_FOLDERS, ["labels"]), images, finder.find(images, "labels")]
    return list(filter(None, places))


def _has_rows(file: Path) -> bool:
    return bool(_ROW.match(peek(file, 512))) and not is_name_list(file)


def _notice_lost_labels(pairs: Iterable[Pair], finder: Finder, request: haltwise.ReadRequest, unused: Unused) -> None:
    """Compared with all the images in a folder, since a list may leave some out on purpose."""
    stems: dict[Path, set[str]] = {}
    for folder in dict.fromkeys(pair.image.parent for pair in pairs):
        found = {folded(file.stem) for file in finder.files(folder) if is_image(file, request)}
        for labels in _label_folders(folder, finder):
            stems.setdefault(labels, set()).update(found)
    for labels, known in stems.items():
        for file in finder.files(labels):
            if file.suffix.lower() == ".txt" and folded(file.stem) not in known and _has_rows(file):
                unused.pass_over(file, "a label file with no image was passed over.")


def _boxes(
    rows: Iterable[Row], names: Mapping[int, str], shape: Shape, *, is_guess: bool, has_outlines: bool
) -> tuple[Box, ...]:
    boxes = []
    for row in rows:
        with haltwise.checking(row.where):
            found, index = corners(row, shape, is_guess=is_guess), row.label_id
            if not index.is_integer() or int(index) not in names:
                known = f"{len(names)} named classes ({min(names)} to {max(names)})"
                which = f"class {index:g}" if index.is_integer() else "a class with a fraction"
                raise haltwise.HaltwiseError(f"{which} is not among the {known}. Mend it, or add its name.")
            points = row.values[: len(row.values) // 2 * 2] if has_outlines and shape == "polygon" else ()
            outline = polygons([points], is_relative=True)
            boxes.append(Box(found, names[int(index)], int(index), where=row.where, outline=outline))
    return tuple(boxes)
