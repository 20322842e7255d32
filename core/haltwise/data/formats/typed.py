"""Cells from tables whose values have types: Parquet, workbooks, pandas' and Hugging Face's."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, final

import numpy as np
from torch import is_tensor

from haltwise.data.datasets import TARGET_KEYS, check_class_names
from haltwise.data.formats.archives import as_file
from haltwise.interfaces.reader import ReadRequest
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.predicting import is_table

_BATCH_ROWS = 64  # Each may hold a recording.
Rows = Iterable[tuple[str, list[str], list[str] | str]]  # The place, the headers, and the cells or why it has none.


@final
class Held(str):
    """A cell with more in it than text, such as an array or a picture. As an input, it is its `value`."""

    value: Any


def as_cell(value: Any, feature: Any = None, column: str = "", where: str = "") -> str:
    """The text that a CSV file would have. A file inside the table is written out, and its path is the cell."""
    kind = feature.get("_type") if isinstance(feature, dict) else None
    match value:
        case None:
            return ""
        case float():
            return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(float(value))
        case bytes():
            with suppress(UnicodeDecodeError):
                return value.decode()
            return as_cell({"bytes": value}, feature, column, where)
        case {"bytes": bytes(content)}:
            # Decoders go by a file's content. Its ending only has to tell the modality.
            name = PureWindowsPath(value.get("path") or column).name[-40:]
            ending = ".wav" if kind == "Audio" or column.lower() in ("audio", "speech", "wav") else ".png"
            return str(as_file(content, f"{Path(where).name[-40:]}, {name}{ending * (not Path(name).suffix)}"))
        case {"bytes": None, "path": path}:
            return as_cell(path)
        case {"array": samples, "sampling_rate": rate}:  # Sound, as Hugging Face decodes it.
            return _held("sound", (np.asarray(samples), rate))
        case str() | int() | os.PathLike():
            return str(value)
    if not (isinstance(value, list | tuple | set | dict) or hasattr(value, "__array_interface__") or is_tensor(value)):
        return str(value).removesuffix(" 00:00:00")  # A spreadsheet's dates have times.
    if getattr(value, "ndim", None) == 0:
        return as_cell(value.item())
    is_listed = getattr(value, "ndim", 1) == 1 and isinstance(value, Iterable)
    text = json.dumps(value, ensure_ascii=False, default=_plain) if is_listed else repr(type(value))
    return text if text.startswith(('["', "{")) else _held(text, value)  # Words and flags are read as from JSON.


def _held(text: str, value: Any) -> Held:
    cell = Held(text)
    cell.value = value
    return cell


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else sorted(value) if isinstance(value, set) else str(value)


def rows_in_memory(data: Any, name: str, request: ReadRequest, *, names_classes: bool) -> Rows | None:
    """Those of a table, unless it serves as a torch Dataset of pairs, as it did for every model of format 1."""
    if not is_table(data):
        return None
    if hasattr(data, "itertuples"):
        return _cells(_frame_rows(data), name)
    if getattr(data, "format", {}).get("type") or not data.features:
        return None if request.needs_targets else _cells(map(dict.items, data), name)
    features = data.features.to_dict()
    targets, inputs = features.keys() & TARGET_KEYS, features.keys() - {*TARGET_KEYS, "group"}
    is_pair = len(targets) == 1 and (inputs == request.parts.keys() if request.parts else len(inputs) == 1)
    has_names = any(map(_class_names, features.values()))
    is_typed = (has_names and names_classes) or any("sampling_rate" in each for each in features.values())
    if is_pair and request.needs_targets and not is_typed:
        if has_names and request.is_training:
            notice("the classes are the ClassLabel's numbers. For its names, set data.class_names=true.", where=name)
        return None
    return _arrow_rows(data.with_format("arrow").iter(_BATCH_ROWS), features, name)


def _frame_rows(frame: Any) -> Iterable[Iterable[tuple[str, Any]]]:
    frame = frame.reset_index(allow_duplicates=True) if {*frame.index.names} - {None, *frame.columns} else frame
    columns, rows = list(map(str, frame.columns)), frame.astype(object).where(frame.notna(), None)
    return (zip(columns, row, strict=True) for row in rows.itertuples(index=False, name=None))


def _cells(rows: Iterable[Iterable[tuple[str, Any]]], name: str, features: Mapping[str, Any] = {}) -> Rows:
    for index, row in enumerate(map(list, rows)):
        where = f"{name}, row {index}"
        yield where, [its for its, _ in row], [as_cell(each, features.get(its), its, where) for its, each in row]


def parquet_rows(path: Path, name: str) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
            yield from _arrow_rows(file.iter_batches(_BATCH_ROWS, use_threads=False), features, name)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise HaltwiseError(f"{name}: cannot be read as Parquet ({error}). Copy or download it again.") from error


def _arrow_rows(batches: Iterable[Any], features: Mapping[str, Any], name: str) -> Rows:
    """`features` describes columns as Hugging Face does. Its class numbers give way to their names."""
    classes = {column: check_class_names(_class_names(feature)) for column, feature in features.items()}
    rows = (row.items() for batch in batches for row in batch.to_pylist())
    return _cells((((its, _named(each, classes.get(its))) for its, each in row) for row in rows), name, features)


def _class_names(feature: Any) -> list[str]:
    match feature:
        case {"feature": inner} | [inner]:
            return _class_names(inner)
        case {"names": list(names)}:
            return names
    return []


def _named(value: Any, names: list[str] | None) -> Any:
    if not names:
        return value
    if isinstance(value, list):
        return [_named(each, names) or each for each in value]
    return None if value == -1 else names[value] if value in range(len(names)) else value
