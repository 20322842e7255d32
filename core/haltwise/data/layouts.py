"""Finds the data in a file or a folder: its splits by their names, and a reader for each."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from haltwise.data.formats.archives import ARCHIVE_SUFFIXES, unpacked
from haltwise.data.formats.manifests import tables_at
from haltwise.data.formats.tables import TEXT_SUFFIXES
from haltwise.data.splitnames import SPLIT_NAMES, are_shards, split_of, visible
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise.registry.hooks import summary
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example, files_in, suffix_among

_Readers = Mapping[str, Reader]
_DEEPEST = 3  # Folders between what the user names and the data.
_SPARE = 3  # The rank of archives and of .txt files, which often lie beside the data.


def read_path(path: Path, readers: _Readers, request: ReadRequest, *, has_splits: bool = True) -> Iterator[Example]:
    willing = _willing(path, readers, request)
    has_splits = has_splits and not any(each.finds_splits for each in willing.values())
    if has_splits and (splits := _split_paths(path, readers, request)):
        parts = [(name, part) for name, paths in splits.items() for part in paths]
        parts = [pair for pair in parts if not (request.skips_test and pair[0] == "test")] or parts
        # Training's tables come first, to show which column a test table lacks.
        parts.sort(key=lambda pair: request.needs_targets and pair[0] == "test")
        examples = (
            replace(each, split=name)
            for name, part in parts
            for each in read_path(part, readers, request, has_splits=False)
        )
        yield from _naming_unused(examples, path, [part for _, part in parts], request)
    elif willing:
        highest = max(reader.priority for reader in willing.values())
        name, *rivals = (name for name, reader in willing.items() if reader.priority == highest)
        if rivals:
            raise HaltwiseError(f"{path}: the readers {name} and {rivals[0]} both recognise this. Set data.reader.")
        found = iter(willing[name].read(path, request))
        if not (first := list(islice(found, 1))):
            raise HaltwiseError(f"{path}: there are no examples here.")
        found = chain(first, found)
        yield from _naming_unused(found, path, tables_at(path), request) if name == "table" else found
    elif len(inner := _inside(path, readers, request, _DEEPEST)) == 1:
        yield from _naming_unused(read_path(inner[0], readers, request, has_splits=has_splits), path, inner, request)
    elif inner:
        listed = " and ".join(each.name for each in inner[:5]) + " and more" * (len(inner) > 5)
        raise HaltwiseError(f"{path}: {listed} could each be the data. Give one of them.")
    elif not request.needs_targets and (files := files_in(path, request.suffixes)):
        yield from (Example(file, None, str(file)) for file in files)
    elif not request.needs_targets and path.is_dir() and [each.is_dir() for each in visible(path)] == [True]:
        yield from read_path(visible(path)[0], readers, request, has_splits=has_splits)
    else:
        offers = "".join(f"\n  {name}: {summary(type(reader))}" for name, reader in readers.items())
        raise HaltwiseError(f"{path}: no reader recognises this.{_wanted(path, request)} The readers are:{offers}")


def _wanted(path: Path, request: ReadRequest) -> str:
    if request.is_training or request.is_inline is None or not path.is_dir():
        return ""
    endings = ", ".join(sorted(request.suffixes))
    return " This model reads text." if request.is_inline else f" This model reads files that end in {endings}."


def has_layout(path: Path, readers: _Readers, request: ReadRequest, depth: int = _DEEPEST) -> bool:
    found = _willing(path, readers, request) or _split_paths(path, readers, request)
    return bool(found or (depth and _inside(path, readers, request, depth)))


def _willing(path: Path, readers: _Readers, request: ReadRequest) -> dict[str, Reader]:
    """The tables' reader gives way where a file's ending is less than proof, as with .txt."""
    willing = {name: reader for name, reader in readers.items() if reader.recognises(path, request)}
    if len(willing) > 1 and path.is_file() and path.suffix.lower() not in TEXT_SUFFIXES:
        willing.pop("table", None)
    return willing


def _inside(path: Path, readers: _Readers, request: ReadRequest, depth: int) -> list[Path]:
    """Where the data may be, in an archive or in the folder round a download."""
    if path.is_file():
        return [unpacked(path)] if path.suffix.lower() in ARCHIVE_SUFFIXES else []
    children = visible(path)
    if not request.needs_targets and any(suffix_among(each, request.suffixes) for each in children):
        return []  # A folder of inputs.
    for is_spare in (False, True):
        tried = (each for each in children if (_rank(each) == _SPARE) == is_spare)
        if found := [each for each in tried if has_layout(each, readers, request, depth - 1)]:
            break
    return found


def _rank(path: Path) -> int:
    """Of two with one name, such as train.csv and the folder of its images, the lower is the data."""
    if path.is_dir():
        return 1 if path.name.lower() in SPLIT_NAMES else 2
    return _SPARE if path.suffix.lower() in (*ARCHIVE_SUFFIXES, ".txt") else 2 * (path.suffix in (".parquet", ".xlsx"))


def _split_paths(folder: Path, readers: _Readers, request: ReadRequest) -> dict[str, list[Path]]:
    """Folders called `train`, and files called `train.csv` or `reviews_train.csv`, with their shards."""
    children = visible(folder) if folder.is_dir() else []
    named = {child: name for child in children if (name := split_of(child))}
    folders = [child for child in children if child.is_dir()]
    if not {"train"} < {named.get(each) for each in folders} - {None}:
        # `seg_train` is a split beside `seg_test`, but `freight_train` is a class beside `bus`.
        named = {each: name for each, name in named.items() if each.is_file() or each.name.lower() in SPLIT_NAMES}
    splits: dict[str, list[Path]] = {}
    for child in sorted(named, key=_rank):
        paths = splits.get(named[child], [])
        rivals = [each[0] for each in splits.values()] if _rank(child) == _SPARE else paths
        if all(_rank(each) == _rank(child) for each in rivals) and has_layout(child, readers, request, 1):
            splits[named[child]] = [*paths, child]
    for name, paths in splits.items():
        if not are_shards(paths):
            listed = " and ".join(path.name for path in paths)
            raise HaltwiseError(f"{folder}: both {listed} could be the {name} split. Move one away, or name a file.")
    if len(splits) == 1 and (only := next(iter(splits.values()))[0]).is_dir() and _willing(folder, readers, request):
        others = [each for each in folders if each not in named]
        if others and (len(readers) == 1 or not any(child.is_dir() for child in only.iterdir())):
            return {}  # A class called "train", beside "bus" and "car".
        rivals = [each for each in others if _willing(each, readers, request)]
        with_inputs = [each for each in others if any(suffix_among(file, request.suffixes) for file in visible(each))]
        if rival := next(iter(rivals or with_inputs[1:]), None):
            raise HaltwiseError(
                f"{folder}: {only.name!r} could be a split, or a class like {rival.name!r}. "
                f"For the split, give {only}. For the class, set data.reader=class_folders."
            )
    return dict(sorted(splits.items(), key=lambda split: split[1]))


def _naming_unused(
    examples: Iterable[Example], path: Path, read: list[Path], request: ReadRequest
) -> Iterator[Example]:
    """After the examples, count the files in a folder that are neither in what was `read` nor among their inputs."""
    if not (request.is_training and path.is_dir()):
        yield from examples
        return
    used: set[str] = set()
    for example in examples:
        sources = example.source.values() if isinstance(example.source, Mapping) else [example.source]
        used.update(os.path.normpath(each) for each in sources if isinstance(each, os.PathLike))
        yield example
    if used and request.is_inline is None and not request.parts:
        return  # It is read again, for one modality.

    def files(folder: Path) -> Iterator[Path]:
        for each in visible(folder) if os.access(folder, os.R_OK) else ():
            if each not in read and os.path.normpath(each) not in used:
                yield from [each] if not each.is_dir() else () if each.is_symlink() else files(each)

    if unused := list(files(path)):
        tops = list(dict.fromkeys(each.relative_to(path).parts[0] for each in unused))
        notice(
            f"{len(unused):,} file(s) are not used, in {', '.join(tops[:10])}{', ...' * (len(tops) > 10)}. "
            "To use them, list them in the table, or give them as the data or as a split.",
            where=str(path),
        )
