"""Reads Pascal VOC folders."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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
    path_parts,
    report,
    walk,
)
from haltwise_detection.pairs import Pair, labelled, once_each, split_by_folders
from haltwise_detection.targets import Objects
from haltwise_detection.unused import Unused
from haltwise_detection.voc_xml import looks_like_voc, objects_of, parse, text_of, unused_tags

_XML_FOLDERS = ("annotations", "annotation", "annots", "xmls", "xml", "labels")
_MASK_FOLDERS = ("segmentationclass", "segmentationobject", "segmentationclassaug")
_CLASS_LISTS = ("labelmap.txt", "classes.txt", "labels.txt", "predefined_classes.txt")
_ORDER = ("train", "validation", "test")

_Key = tuple[str, ...]


@final
class VocFolder(haltwise.Reader):
    """Pascal VOC: an XML file for each image, in Annotations/ or beside it, and perhaps ImageSets/Main/train.txt."""

    target_kind = "boxes"
    priority = 30
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        path = anchored(path)
        if _is_image_set(path):
            path = path.parents[2]
        elif path.is_file():
            return path.suffix.lower() == ".xml" and looks_like_voc(path)
        return any(map(looks_like_voc, glance(path, ".xml")))

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        path, unused = anchored(path), Unused()
        pairs = _pairs(path, request, unused)
        if not request.needs_targets:
            yield from (haltwise.Example(pair.image, None, str(pair.image), pair.split) for pair in pairs)
            return
        declared = frozenset(_declared_labels(path, unused))
        for pair in labelled(pairs, "XML file", "Put each in Annotations/ or beside its image, under the same name."):
            if pair.annotation is None:
                yield haltwise.Example(pair.image, Objects(()), str(pair.image), pair.split)
            elif (root := parse(pair.annotation)) is not None:
                unused.fields.update(unused_tags(root))
                objects = replace(objects_of(root, pair.annotation), image=str(pair.image), declared_labels=declared)
                yield haltwise.Example(pair.image, objects, str(pair.annotation), pair.split)
        unused.account_for(pair.annotation for pair in pairs)
        unused.tell(path, (pair.image for pair in pairs), request)


def _declared_labels(top: Path, unused: Unused) -> Iterator[str]:
    """LabelImg lists the classes a line each, and CVAT follows each with a colon and a colour."""
    for file in glance(top, _CLASS_LISTS):
        unused.account_for([file])
        with suppress(haltwise.HaltwiseError):
            yield from (clean(line.partition(":")[0]) for _, line in listed_lines(file))


def _is_image_set(file: Path) -> bool:
    folders = [folded(name) for name in file.parts[-3:-1]]
    return folders == ["imagesets", "main"] and file.suffix.lower() == ".txt" and file.is_file()


def _pairs(path: Path, request: haltwise.ReadRequest, unused: Unused) -> list[Pair]:
    finder = Finder()
    if _is_image_set(path):
        top = path.parents[2]
        return once_each(_listed(path, _index(_paired(top, list(walk(top)), finder, request, unused), top), request))
    if path.is_file():
        folders = filter(None, [path.parent, finder.counterpart(path.parent, _XML_FOLDERS, IMAGE_FOLDERS)])
        images = [file for folder in folders for file in finder.files(folder) if is_image(file, request)]
        return [pair for pair in _match([path], images, path.parent, unused) if pair.annotation]
    files = list(walk(path))
    pairs = _paired(path, files, finder, request, unused)
    image_sets = defaultdict(list)
    for file in filter(_is_image_set, files):
        if folder_split(file.stem) or folded(file.stem) == "trainval":
            image_sets[file.parents[2]].append(file)
            unused.account_for([file])
    listed = []
    for top, lists in image_sets.items():
        listed += _split_by_lists(
            [pair for pair in pairs if pair.image.is_relative_to(top)], top, lists, request, unused
        )
        pairs = [pair for pair in pairs if not pair.image.is_relative_to(top)]
    if listed and not any(pair.annotation for pair in pairs):
        return listed
    return listed + split_by_folders(pairs, path, unused)


def _paired(
    top: Path, files: Sequence[Path], finder: Finder, request: haltwise.ReadRequest, unused: Unused
) -> list[Pair]:
    images = [file for file in files if is_image(file, request) and folded(file.parent.name) not in _MASK_FOLDERS]
    if not images and (elsewhere := finder.counterpart(top, _XML_FOLDERS, IMAGE_FOLDERS)):
        images = [file for file in walk(elsewhere) if is_image(file, request)]
    return _match([file for file in files if file.suffix.lower() == ".xml"], images, top, unused)


def _key(file: Path, top: Path) -> _Key:
    """What `Annotations/a/1.xml` and `JPEGImages/a/1.jpg` have in common."""
    folders = map(folded, file.parts[len(top.parts) : -1])
    return (*(name for name in folders if name not in _XML_FOLDERS + IMAGE_FOLDERS), folded(file.stem))


def _match(annotations: Sequence[Path], images: Sequence[Path], top: Path, unused: Unused) -> list[Pair]:
    """Pair by the files' own names. Renaming leaves `<filename>` stale, so it only settles what they leave open."""
    by_key: dict[_Key, list[Path]] = defaultdict(list)
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for image in images:
        by_key[_key(image, top)].append(image)
    keys = {file: _key(file, top) for file in annotations}
    for key in sorted(by_key.keys() - keys.values()):
        by_stem[key[-1]] += by_key[key]
    found: dict[Path, Path] = {}
    lost = []
    # Those with an image of their own name choose first, so that a stale <filename> takes no other file's image.
    for file, key in sorted(keys.items(), key=lambda item: item[1] not in by_key and item[1][-1] not in by_stem):
        choices = by_key.get(key) or by_stem.get(key[-1], [])
        if len(choices) != 1:
            if not (choices or looks_like_voc(file)) or (root := parse(file)) is None:
                continue
            name = Path(folded("".join(path_parts(text_of(root, "filename"))[-1:])))
            choices = choices or [image for image in by_stem.get(name.stem, []) if image not in found]
            choices = [image for image in choices if folded(image.name) == name.name] or choices
        if not choices:
            lost.append(file)
        elif len(choices) > 1:
            report(str(file), f"could describe {choices[0]} or {choices[1]}. Rename one, or move it away.")
        elif found.setdefault(choices[0], file) != file:
            report(str(file), f"{found[choices[0]]} describes {choices[0]} too. Remove one of the two.")
    if lost and not found:
        report(str(lost[0]), "its image was not found. Put the images in JPEGImages/ or beside their XML files.")
        return []
    for file in lost:
        unused.pass_over(file, "an XML file with no image was passed over.")
    return [Pair(image, found.get(image)) for image in images]


def _index(pairs: Sequence[Pair], top: Path) -> dict[_Key, list[Pair]]:
    """Pairs under each name by which a list may call them: with their folders, or without."""
    index = defaultdict(list)
    for pair in pairs:
        keys = [_key(file, top) for file in (pair.image, pair.annotation) if file]
        for ending in {key[start:] for key in keys for start in range(len(key))}:
            index[ending].append(pair)
    return index


def _listed(file: Path, index: Mapping[_Key, list[Pair]], request: haltwise.ReadRequest) -> Iterator[Pair]:
    for where, line in listed_lines(file):
        *folders, name = [folded(part) for part in path_parts(line)] or [line]
        folders = [folder for folder in folders if folder not in _XML_FOLDERS + IMAGE_FOLDERS]
        stems = [name, Path(name).stem] if is_image(Path(name), request) or name.endswith(".xml") else [name]
        keys = ((*folders[start:], stem) for start in range(len(folders) + 1) for stem in stems)
        choices = next(filter(None, map(index.get, keys)), [])
        choices = [pair for pair in choices if pair.annotation] or choices
        if len(choices) == 1:
            yield choices[0]
        elif choices:
            report(where, f"{line!r:.60} could be {choices[0].image} or {choices[1].image}. Add its folder.")
        else:
            report(where, "no image has the name on this line. Add it, or remove the line.")


def _split_by_lists(
    pairs: Sequence[Pair], top: Path, lists: Sequence[Path], request: haltwise.ReadRequest, unused: Unused
) -> list[Pair]:
    index = _index(pairs, top)
    listed = once_each(
        replace(pair, split=split)
        for split in _ORDER
        for file in lists
        if folder_split(file.stem) == split
        for pair in _listed(file, index, request)
    )
    splits, taken = {pair.split for pair in listed}, {pair.image for pair in listed}
    rest = "validation" if "train" in splits and "validation" not in splits else "train"
    for file in lists:
        if folded(file.stem) == "trainval":
            uncovered = (pair for pair in _listed(file, index, request) if pair.image not in taken)
            listed += once_each(replace(pair, split=rest) for pair in uncovered)
    taken = {pair.image for pair in listed}
    unlisted = [pair for pair in pairs if pair.image not in taken]
    if not any(pair.split == "train" for pair in listed):
        return listed + (split_by_folders(unlisted, top, unused) if any(pair.annotation for pair in unlisted) else [])
    for pair in unlisted:
        unused.pass_over(pair.image, "an image in none of the lists in ImageSets/Main was passed over.")
        unused.account_for([pair.annotation])
    return listed
