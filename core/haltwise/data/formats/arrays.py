"""Examples from the rows of arrays: `x` and `y`, in memory, in a .npz file or in a folder."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np
import torch

from haltwise.data.datasets import check_class_names, named_labels
from haltwise.data.splitnames import GROUP_NAMES, SPLIT_NAMES, visible
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise_runtime.errors import HaltwiseError, notice, suggest
from haltwise_runtime.examples import Example
from haltwise_runtime.numpyfiles import open_npy, open_npz

_PADDING_TAG = -100  # As torch's losses have it.
_ROLES = {
    "input": ("x", "inputs", "input", "data", "features", "signals", "series", "images", "arr_0"),
    "target": ("y", "labels", "label", "targets", "target", "tags", "arr_1"),
    "group": tuple(name + end for name in ("group", "subject", *GROUP_NAMES) for end in ("", "s")),
    "length": ("lengths", "length"),
    "split": ("split",),
    "classes": ("classes",),
}


@final
class ArrayReader(Reader):
    """A .npz file of the arrays x and y, or a folder that holds x.npy and y.npy: a row an example."""

    priority = 5
    finds_splits = True

    def recognises(self, path: Path, request: ReadRequest) -> bool:
        if path.is_file():
            return path.suffix.lower() in (".npz", ".npy")
        roles = {_meaning(file.stem, request)[1] for file in _npy_files(path)}
        return {"input", "target" if request.needs_targets else "input"} <= roles

    def read(self, path: Path, request: ReadRequest) -> list[Example]:
        if path.is_dir():
            files = {file.stem: file for file in _npy_files(path)}
            opened = {name: open_npy(file) if _meaning(name, request)[1] else None for name, file in files.items()}
            return array_examples(opened, request, str(path))
        return array_examples(
            open_npz(path) if path.suffix.lower() == ".npz" else {"x": open_npy(path)}, request, str(path)
        )


def as_arrays(data: object, request: ReadRequest) -> Mapping[str, Any] | None:
    """Data in memory by its arrays' names, if it is `(x, y)`, `(x, y, groups)` or such a dict."""
    if isinstance(data, Mapping):
        return data if any(_meaning(str(name), request)[1] == "input" for name in data) else None
    if isinstance(data, np.ndarray | torch.Tensor):
        return {"x": data}
    if isinstance(data, tuple | list) and len(data) in (2, 3) and not isinstance(data[0], tuple | Mapping):
        return dict(zip(("x", "y", "groups"), data, strict=False))
    return None


def array_examples(arrays: Mapping[str, Any], request: ReadRequest, where: str) -> list[Example]:
    by_split: dict[str | None, dict[str, str]] = {}
    for name in arrays:
        split, role = _meaning(name, request)
        if role and (other := by_split.setdefault(split, {}).setdefault(role, name)) != name:
            raise HaltwiseError(f"{where}: both {other!r} and {name!r} could be the {role}. Set data.{role}_column.")
    if request.is_training and (unused := [repr(name) for name in arrays if not _meaning(name, request)[1]]):
        notice(
            f"{len(unused):,} array(s) are not used: {', '.join(unused[:20])}. "
            "To use one, set data.input_column, data.target_column or data.group_column.",
            where=where,
        )
    named = by_split.get(None, {}).pop("classes", None)
    classes = [] if named is None else check_class_names(_plain(_column(arrays[named], named, where)))
    splits = {split: names for split, names in by_split.items() if names} or {None: {}}
    needed = ["input", *["target"] * request.needs_targets]
    needed += ["group"] * (request.is_training and request.group_column not in (None, "none"))
    examples: list[Example] = []
    for split, names in splits.items():
        is_unlabelled_test = split == "test" and len(splits) > 1  # Its rows have no target, and are passed over.
        if role := next((role for role in needed[: 1 if is_unlabelled_test else None] if role not in names), None):
            wanted = _chosen(request, role) or _ROLES[role][0]
            raise HaltwiseError(
                f"{where}: there is no array of {role}s{f' for {split}' if split else ''}. Call it {wanted!r}, "
                f"or name it in data.{role}_column. {suggest(wanted, arrays, listed_as='The arrays are')}"
            )
        columns = {role: _column(arrays[name], name, where) for role, name in names.items()}
        for role, column in columns.items():
            if len(column) != len(columns["input"]):
                raise HaltwiseError(
                    f"{where}: {names['input']} has {len(columns['input']):,} rows, but {names[role]} has "
                    f"{len(column):,}. The first axis of each must count the examples."
                )
        examples += _rows(columns, classes, request, f"{where}: {names['input']}", split)
    if not examples:
        raise HaltwiseError(f"{where}: there are no examples here.")
    return examples


def _rows(
    columns: Mapping[str, Any], classes: Sequence[Any], request: ReadRequest, where: str, split: str | None
) -> Iterator[Example]:
    plain = {role: _plain(column) for role, column in columns.items() if role != "input"}
    if request.group_column == "none" or not request.is_training:
        plain.pop("group", None)
    for index in range(len(columns["input"])):
        cells, source = {role: column[index] for role, column in plain.items()}, columns["input"][index]
        target = cells.get("target") if request.needs_targets else None
        given = cells.get("length", _tagged_length(target) if request.labels_places else None)
        if isinstance(source, str | bytes):
            source = _plain(source)
        elif (length := _length(source, given, f"{where}[{index}]")) is not None:
            has_padded_target = request.labels_places and isinstance(target, list) and len(target) == len(source)
            source, target = source[:length], target[:length] if target and has_padded_target else target
        yield Example(
            source,
            named_labels(target, classes, request),
            f"{where}[{index}]",
            split=split or (str(cells["split"]) if "split" in cells else None),
            group=None if cells.get("group") is None else str(cells["group"]),
            error="there is no label for this row." if request.needs_targets and "target" not in cells else None,
        )


def _tagged_length(tags: Any) -> int | None:
    if not (isinstance(tags, list) and tags and tags[-1] == _PADDING_TAG):
        return None
    notice(f"rows whose tags end in {_PADDING_TAG} are taken to be padded, and are cut there.")
    return int(np.flatnonzero(np.array(tags) != _PADDING_TAG).max(initial=0)) + 1


def _length(source: Any, given: Any, where: str) -> int | None:
    """The places along the first axis that are not padding, if any are."""
    if given is not None:
        if not (isinstance(given, int | float) and np.ndim(source) and 1 <= given <= len(source) and given % 1 == 0):
            raise HaltwiseError(f"{where}: its length is {given!r}; it must be a whole number from 1 to that of a row.")
        return int(given)
    if not (isinstance(source, np.ndarray) and source.dtype.kind == "f" and source.ndim and source.size):
        return None
    if not np.isnan(source[-1]).all():
        return None
    notice("rows that end in NaN are taken to be padded, and are cut there.")
    return int(np.flatnonzero(~np.isnan(source).reshape(len(source), -1).all(axis=1)).max(initial=-1)) + 1


def _column(values: Any, name: str, where: str) -> Any:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values  # pandas would look rows up by their labels.
    values = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise HaltwiseError(f"{where}: {name} must be an array or a list with a row for each example.")
    return values


def _plain(value: Any) -> Any:
    """As Python's own lists, numbers and strings."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _meaning(name: str, request: ReadRequest) -> tuple[str | None, str | None]:
    """The split and the role that a name such as `X_train` stands for."""
    words = re.split(r"[-_. ]", name.casefold())
    edge = next((index for index in (0, -1) if len(words) > 1 and words[index] in SPLIT_NAMES), None)
    split = None if edge is None else SPLIT_NAMES[words.pop(edge)]
    rest = "_".join(words)
    chosen = {role: re.sub(r"[-. ]", "_", pick.casefold()) for role in _ROLES if (pick := _chosen(request, role))}
    roles = [role for role, pick in chosen.items() if pick == rest]
    roles += [role for role, usual in _ROLES.items() if rest in usual and role not in chosen]
    return split, roles[0] if roles else None


def _chosen(request: ReadRequest, role: str) -> str | None:
    return {"input": request.input_column, "target": request.target_column, "group": request.group_column}.get(role)


def _npy_files(folder: Path) -> list[Path]:
    return [each for each in visible(folder) if each.suffix.lower() == ".npy"]
