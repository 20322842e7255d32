"""Parses a COCO file into its three lists of records."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, final

import haltwise
from haltwise_detection.layout import peek, report

_PEEK_BYTES = 65_536
_LISTS = ("images", "annotations", "categories")


@final
@dataclass(frozen=True, slots=True)
class Record:
    where: str
    fields: dict[str, Any]


def looks_like_coco(file: Path) -> bool:
    """Judged by its two ends, since the file may be huge and its lists come in any order."""
    head = peek(file, _PEEK_BYTES)
    if head.startswith("["):
        return False
    try:
        if head[json.JSONDecoder().raw_decode(head)[1] :].lstrip().startswith("{"):
            return False  # JSON Lines.
    except (ValueError, RecursionError):
        pass  # Longer than the sample, or broken in a way that reading will report.
    ends = head + peek(file, _PEEK_BYTES, at_end=True)
    lists = set(re.findall(r'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]', ends))
    return (
        len(lists) > 1
        or ("images" in lists and '"file_name"' in ends)
        or ("annotations" in lists and '"image_id"' in ends)
    )


def parse(file: Path, *, keeps_outlines: bool) -> dict[str, list[Record]] | None:
    """Those of the three lists that the file has; `None` once it has been reported as broken."""
    text = haltwise.read_text(file)
    try:
        content = json.loads(text, object_pairs_hook=partial(_slimmed, keeps_outlines))
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
        lists = {name: content[name] for name in _LISTS if content.get(name) is not None}
        if odd := [name for name, rows in lists.items() if not isinstance(rows, list)]:
            raise ValueError(f"{odd[0]!r} is not a list")
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        report(f"{file}:{error.lineno}", f"is not valid COCO JSON ({cause}). Mend it, or export it again.")
        return None
    except (ValueError, RecursionError) as error:
        report(str(file), f"is not valid COCO JSON ({error}). Export it again.")
        return None
    return {name: _records(f"{file}, {name}", rows) for name, rows in lists.items()}


def _slimmed(keeps_outlines: bool, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Polygons are most of a large file, so each that is not needed is let go as soon as it is parsed."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and (twice := [name for name in _LISTS if sum(key == name for key, _ in pairs) > 1]):
        raise ValueError(f"it has two {twice[0]!r} lists")
    if "segmentation" in fields and not keeps_outlines:
        fields["segmentation"] = bool(fields["segmentation"])
    return fields


def _records(prefix: str, rows: list[Any]) -> list[Record]:
    records = []
    for index, row in enumerate(rows):
        if isinstance(row, dict):
            name = (
                f" ({row['file_name']!r:.200})"
                if "file_name" in row
                else f" (id {row['id']!r:.40})"
                if "id" in row
                else ""
            )
            records.append(Record(f"{prefix}[{index}]{name}", row))
        else:
            report(f"{prefix}[{index}]", "this record is not an object. Mend or remove it.")
    return records
