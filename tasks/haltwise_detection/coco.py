"""Reads COCO annotation files."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, final

import haltwise
from haltwise_detection.coco_json import Record, looks_like_coco, parse
from haltwise_detection.layout import IMAGE_FOLDERS, Finder, anchored, clean, file_split, folded, folder_split, report
from haltwise_detection.outlines import coco_outline
from haltwise_detection.targets import Box, Corners, Objects, Unlabelled, as_number, rotated
from haltwise_detection.unused import Unused, says_something

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_")
_USUAL_NAMES = re.compile("coco|instances|annot|labels|result|train|val|test", re.IGNORECASE)
_MOST_TRIED = 32  # Some tools write a JSON file for each image.
# What is read, and the bookkeeping that says nothing about the picture.
_KNOWN_FIELDS = {
    "images": {"id", "file_name", "coco_url", "flickr_url", "url", "width", "height", "license", "date_captured"},
    "annotations": {"id", "image_id", "category_id", "bbox", "area", "iscrowd", "difficult", "bbox_mode"},
}
_FLAGS = {"0": False, "0.0": False, "false": False, "none": False, "1": True, "1.0": True, "true": True}


@final
class CocoFiles(haltwise.Reader):
    """A COCO JSON file, or a folder with one for each split, with the images nearby."""

    target_kind = ("boxes", "pixel_classes")
    priority = 50
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        return any(_annotation_files(anchored(path), Finder()))

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        finder, unused, images = Finder(), Unused(), []
        files = dict(_annotation_files(anchored(path), finder)) or ({anchored(path): None} if path.is_file() else {})
        has_train = "train" in files.values()
        taken: dict[str | None, Path] = {}
        unlabelled = []
        unused.account_for(files)
        for file, split in files.items():
            if has_train and split is None:
                haltwise.notice("an annotation file that names no split was passed over.", where=str(file))
                continue
            lists = None
            with haltwise.checking(str(file)):
                lists = parse(file, keeps_outlines=_needs_outlines(request))
            if lists is None:
                continue
            if request.needs_targets and "annotations" not in lists:
                unlabelled.append(file)
                folders, names = (
                    _image_folders(file, finder),
                    (each.fields.get("file_name") for each in lists.get("images", ())),
                )
                unused.account_for(finder.locate(str(name), folders) for name in names)
            elif request.needs_targets and taken.setdefault(split, file) != file:
                role = f"the {split} split" if split else "the annotations"
                report(str(path), f"both {taken[split]} and {file} could be {role}. Move one away, or name a file.")
            else:
                examples = list(_examples(file, lists, split, finder, request))
                images += [example.source for example in examples]
                unused.fields.update(_unused_fields(lists))
                if _needs_outlines(request):
                    del unused.fields["'segmentation'"]
                yield from examples
        for file in unlabelled:
            if taken:
                haltwise.notice("a file of images with no 'annotations' list was passed over.", where=str(file))
            else:
                report(str(file), "has no 'annotations' list, so it serves only for prediction. Give a labelled file.")
        unused.tell(anchored(path), images, request)


def _needs_outlines(request: haltwise.ReadRequest) -> bool:
    return request.needs_targets and request.target_kind == "pixel_classes"


def _annotation_files(path: Path, finder: Finder) -> Iterator[tuple[Path, str | None]]:
    if not path.is_dir():
        if path.suffix.lower() == ".json" and path.is_file() and looks_like_coco(path):
            yield path, None
        return
    for folder, split in _annotation_folders(path, None, finder, depth=2):
        files = [file for file in finder.files(folder) if file.suffix.lower() == ".json"]
        files = [file for file in files if not file.name.lower().startswith(_OTHER_TASKS)]
        for file in sorted(files, key=lambda file: not _USUAL_NAMES.search(file.stem))[:_MOST_TRIED]:
            if file.is_file() and looks_like_coco(file):
                named = split or file_split(file.stem)
                yield file, None if named == folder_split(path.name) else named


def _annotation_folders(top: Path, split: str | None, finder: Finder, depth: int) -> Iterator[tuple[Path, str | None]]:
    yield top, split
    for child in finder.folders(top) if depth else ():
        if folder_split(child.name) or folded(child.name) in ("annotations", "annotation", "labels"):
            yield from _annotation_folders(child, split or folder_split(child.name), finder, depth - 1)


def _image_folders(file: Path, finder: Finder) -> list[Path]:
    """Where the file's images may be. Its own split's folders come first, as splits often reuse file names."""
    split, tag = folder_split(file.parent.name) or file_split(file.stem), folded(file.stem).removeprefix("instances_")
    bases = [file.parent]
    for parent in file.parents[:2]:
        if not folder_split(parent.name) and not folded(parent.name).startswith(("annot", "labels")):
            break
        bases.append(parent.parent)

    def with_images(folder: Path) -> list[Path]:
        return [folder, *filter(None, (finder.find(folder, name) for name in (*IMAGE_FOLDERS, "data")))]

    def own(folder: Path) -> list[Path]:
        children = finder.folders(folder)
        exact = [child for child in children if f"_{tag}".endswith(f"_{folded(child.name)}")]
        alike = [child for child in children if split and folder_split(child.name) == split]
        return [each for child in dict.fromkeys(exact + alike) for each in with_images(child)]

    general = [folder for base in bases for folder in with_images(base)]
    return list(dict.fromkeys([*(folder for each in general for folder in own(each)), *general]))


def _examples(
    file: Path, lists: Mapping[str, list[Record]], split: str | None, finder: Finder, request: haltwise.ReadRequest
) -> Iterator[haltwise.Example]:
    for needed in ("images", "categories") if request.needs_targets and lists["annotations"] else ("images",):
        if needed not in lists:
            report(str(file), f"has no {needed!r} list. Give a COCO file of instances, not of captions or results.")
            return
    images = _by_id(lists["images"])
    boxes = _boxes(lists, images, _needs_outlines(request)) if request.needs_targets else {}
    if request.needs_targets and images and not lists["annotations"]:
        haltwise.notice("the 'annotations' list is empty, so no image has objects.", where=str(file))
    unlabelled = Unlabelled(
        {} if request.needs_targets else dict(_labels(_by_id(lists.get("categories", []))).values())
    )
    for key, source in _sources(file, images, finder).items():
        image = images[key]
        objects = (
            Objects(tuple(boxes[key]), False, _size(image.fields), str(source)) if request.needs_targets else unlabelled
        )
        image_id = key if isinstance(image.fields["id"], str) else int(key)
        yield haltwise.Example(source, objects, image.where, split, id=image_id)


def _key(record: Record, field: str) -> str:
    """An id as text, because spreadsheets and scripts turn 7 into 7.0 and "7"."""
    value = record.fields.get(field)
    if type(value) in (int, str):
        return str(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    found = "is no id" if field in record.fields else "is missing"
    raise haltwise.HaltwiseError(f"its {field!r} {found}. Give a whole number or a string.")


def _by_id(records: Sequence[Record]) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for record in records:
        with haltwise.checking(record.where):
            key = _key(record, "id")
            if found.setdefault(key, record) is not record:
                raise haltwise.HaltwiseError("an earlier record of this list has the same id. Give each its own.")
    return found


def _labels(categories: Mapping[str, Record]) -> dict[str, tuple[str, int | None]]:
    labels = {}
    for key, category in categories.items():
        name = category.fields.get("name")
        if type(name) not in (str, int) or not clean(str(name)):
            report(category.where, f"the name of category {key} is {name!r:.40}. Give it a name.")
        labels[key] = clean(str(name)), int(key) if re.fullmatch("-?[0-9]{1,18}", key) else None
    return labels


def _boxes(lists: Mapping[str, list[Record]], images: Mapping[str, Record], has_outlines: bool) -> dict[str, list[Box]]:
    labels = _labels(_by_id(lists.get("categories", [])))
    boxes: dict[str, list[Box]] = {key: [] for key in images}
    for record in lists["annotations"]:
        with haltwise.checking(record.where):
            image, category = _key(record, "image_id"), _key(record, "category_id")
            if image not in boxes:
                raise haltwise.HaltwiseError("no image has its 'image_id'. Add the image, or remove this annotation.")
            if category not in labels:
                raise haltwise.HaltwiseError(f"no category has the id {category}. Add it, or mend this annotation.")
            outline = coco_outline(record.fields.get("segmentation")) if has_outlines else None
            corners = (
                outline.corners if outline else _corners(record.fields.get("bbox"), record.fields.get("bbox_mode"))
            )
            corners = corners if math.isnan(degrees := _rotation(record)) else rotated(corners, degrees)
            is_crowd, is_difficult = _flag(record, "iscrowd"), _flag(record, "difficult")
            boxes[image].append(Box(corners, *labels[category], is_crowd, record.where, is_difficult, outline))
    return boxes


def _flag(record: Record, field: str) -> bool:
    if (flag := _FLAGS.get(str(record.fields.get(field)).lower())) is None:
        raise haltwise.HaltwiseError(f"its {field!r} is {record.fields[field]!r:.40}. Give 0 or 1.")
    return flag


def _attributes(record: Record) -> Mapping[str, Any]:
    return attributes if isinstance(attributes := record.fields.get("attributes"), dict) else {}


def _rotation(record: Record) -> float:
    """CVAT writes a box as it was before it was turned. The box of a mask is already upright."""
    return math.nan if record.fields.get("segmentation") else as_number(_attributes(record).get("rotation"))


def _unused_fields(lists: Mapping[str, list[Record]]) -> Iterator[str]:
    for name, known in _KNOWN_FIELDS.items():
        for record in lists.get(name, ()):
            fields = (
                {**record.fields, "attributes": None, **attributes}
                if (attributes := _attributes(record))
                else record.fields
            )
            for key in sorted(fields.keys() - known):
                if says_something(fields[key]) and (key != "rotation" or math.isnan(_rotation(record))):
                    yield repr(key[:40])


def _corners(bbox: Any, mode: Any) -> Corners:
    """Detectron2's `bbox_mode` is 0 for two corners, and 1 for COCO's own form."""
    if mode not in (None, 0, 1):
        raise haltwise.HaltwiseError(
            f"its 'bbox_mode' is {mode!r:.40}. Give 0 for two corners, or 1 for x, y and size."
        )
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = map(as_number, bbox)
        if math.isfinite(x + y + width + height):
            return (x, y, width, height) if mode == 0 else (x, y, x + width, y + height)
    found = "missing" if bbox is None else "not four numbers"
    raise haltwise.HaltwiseError(f"its 'bbox' is {found}. Give x, y, width and height.")


def _size(fields: Mapping[str, Any]) -> tuple[float, float] | None:
    width, height = as_number(fields.get("width")), as_number(fields.get("height"))
    return (width, height) if width > 0 and height > 0 else None


def _sources(file: Path, images: Mapping[str, Record], finder: Finder) -> dict[str, Path]:
    folders = _image_folders(file, finder)
    sources, missing = {}, {}
    owners: dict[Path, tuple[str, str]] = {}
    for key, image in images.items():
        name = image.fields.get("file_name") or image.fields.get("coco_url")
        if not (isinstance(name, str) and name.strip()):
            report(image.where, f"its 'file_name' is {name!r:.40}. Give the name of the image's file.")
        elif (source := finder.locate(name, folders)) is None:
            missing[image.where] = name
        else:
            first_key, first_name = owners.setdefault(source, (key, name))
            if first_name != name:
                report(image.where, "an earlier record's name leads to the same file. Restore the images' folders.")
            elif first_key != key:
                haltwise.notice("an image is listed under two ids, each with its own boxes.", where=image.where)
            sources[key] = source
    searched = ", ".join(map(str, folders))
    if len(missing) > 1 and not sources:
        cause = f"none of its {len(missing):,} images, such as {next(iter(missing.values()))!r}, is in {searched}."
        report(str(file), f"{cause} Put them there, or name the annotation file of a split that you have.")
    else:
        for where in missing:
            report(where, f"the image is not in {searched}. Put it there, or remove it from this file.")
    return sources
