"""Reads what describes a YOLO data set: its `data.yaml`, or a plain list of class names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import final

import yaml

import haltwise
from haltwise_detection.layout import Finder, clean, folded, folder_split, path_parts, peek, report

_NAMES_KEY = re.compile(r"""(^|[{,])\s*["']?names["']?\s*:""", re.MULTILINE)
_NAME_LISTS = ("classes.txt", "_darknet.labels")


@final
@dataclass(frozen=True)
class Description:
    names: Mapping[int, str]
    sources: Mapping[str, list[Path]]
    """For each split, its folders of images and its lists of them."""
    roots: list[Path]
    """Where relative paths may start."""
    has_keypoints: bool = False
    name_list: Path | None = None
    """The file that `names` points to, if it does."""


def is_description(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml") and file.is_file() and bool(_NAMES_KEY.search(peek(file, 65_536)))


def is_name_list(file: Path) -> bool:
    return folded(file.name) in _NAME_LISTS or file.suffix.lower() == ".names"


def read_name_list(file: Path) -> dict[int, str]:
    names = dict(enumerate(map(clean, haltwise.read_text(file).rstrip().split("\n"))))
    for index, name in names.items():
        if not name:  # Tools disagree on whether a blank line takes an index.
            report(f"{file}:{index + 1}", "this line is blank. Give one class name on each line, in order.")
    return names


def read_description(file: Path, finder: Finder, *, needs_sources: bool = True) -> Description | None:
    """`None` once the file has been reported as broken. No key runs or fetches anything, `download` included."""
    try:
        # Nodes keep their lines, and their text as typed: a class may be called `no` or `007`.
        document = yaml.compose(haltwise.read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        where, cause = str(file), str(error).partition("\n")[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            where, cause = f"{file}:{error.problem_mark.line + 1}", str(error.problem)
        report(where, f"is not valid YAML ({cause}). Mend it; a path with backslashes needs single quotes or none.")
        return None
    keys: dict[str, yaml.Node] = {}
    for key, value in document.value if isinstance(document, yaml.MappingNode) else ():
        if keys.setdefault(_text(key), value) is not value:
            report(_place(file, key), f"{_text(key)!r} is given twice. Remove one.")
    written = _text(keys["names"]) if "names" in keys else ""
    name_list = finder.locate(written, [file.parent]) if written else None
    names = read_name_list(name_list) if name_list else _names(file, keys)
    if names is None:
        return None
    roots = _roots(file, keys, finder)
    sources: dict[str, list[Path]] = {}
    for name, node in keys.items():
        if needs_sources and name.isalpha() and (split := folder_split(name)) and not _is_null(node):
            sources.setdefault(split, []).extend(_sources(file, split, node, roots, finder, "roboflow" in keys))
    return Description(names, sources, roots, "kpt_shape" in keys, name_list)


def _place(file: Path, node: yaml.Node) -> str:
    return f"{file}:{node.start_mark.line + 1}"


def _text(node: yaml.Node) -> str:
    return clean(node.value) if isinstance(node, yaml.ScalarNode) else ""


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and _text(node).lower() in ("", "~", "null", "none")


def _names(file: Path, keys: Mapping[str, yaml.Node]) -> dict[int, str] | None:
    node = keys.get("names")
    if not (isinstance(node, yaml.CollectionNode) and node.value):
        report(_place(file, node) if node else str(file), "'names' lists no classes. Write it as names: [cat, dog].")
        return None
    if isinstance(node, yaml.MappingNode):
        entries = [(_text(key), value) for key, value in node.value]
    else:
        entries = [(str(index), value) for index, value in enumerate(node.value)]
    names: dict[int, str] = {}
    for index, value in entries:
        with haltwise.checking(_place(file, value)):
            if not re.fullmatch("[0-9]{1,9}", index):
                raise haltwise.HaltwiseError(f"{index!r:.40} is not a class index. Write each class as `0: cat`.")
            if int(index) in names:
                raise haltwise.HaltwiseError(f"class {index} is named twice. Give each class its own index.")
            names[int(index)] = _text(value)
            if not _text(value):
                raise haltwise.HaltwiseError(f"class {index} has no plain name. Give it one, in quotes.")
    # A missing comma joins two names and shifts all the later ones, and only this count shows it.
    if (count := keys.get("nc")) and _text(count).isdecimal() and float(_text(count)) != len(entries):
        report(_place(file, count), f"'nc' is {_text(count)}, but 'names' lists {len(entries)}. Make them agree.")
    return names or None


def _roots(file: Path, keys: Mapping[str, yaml.Node], finder: Finder) -> list[Path]:
    """`path` is often stale, or relative to a setting of another tool, so the file's own folder is tried too."""
    written = _text(keys["path"]) if "path" in keys else ""
    root = finder.locate(written, [file.parent]) if written else None
    return list(dict.fromkeys(filter(None, [root, file.parent])))


def _sources(
    file: Path, split: str, node: yaml.Node, roots: list[Path], finder: Finder, is_roboflow: bool
) -> Iterator[Path]:
    for entry in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        written = _text(entry).removeprefix("../") if is_roboflow else _text(entry)
        parts = path_parts(written)
        # Cut down to "images", a missing "valid/images" would find another split's.
        keep = 2 if len(parts) > 1 and (folder_split(parts[-2]) or folded(parts[-2]) == "images") else 1
        found = finder.locate(written, roots, keep=keep) or finder.locate(_text(entry), roots, keep=keep)
        if found and written:
            yield found
        elif split == "test":
            haltwise.notice("the test split was not found, so it was passed over.", where=_place(file, entry))
        else:
            cause = f"the {split} split, {_text(entry)!r}, is not in {' or '.join(map(str, roots))}."
            report(_place(file, entry), f"{cause} Put it there (nothing is downloaded), or mend or remove this line.")
