"""Lists as they end up in a table's cells."""

import ast
import contextlib
import json
import re
from typing import Any

_BRACKETS = ("[]", "()", "{}")
_PLAIN = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*+|True|False"""
_ITEM = re.compile(rf"\s*+(?:np\.\w+\(({_PLAIN})\)|({_PLAIN}))(?:\s*+,\s*+|\s++|$)")


def read_list(cell: str) -> list[Any] | None:
    """The items of a list, tuple or set as JSON, Python, NumPy or R prints it; `None` for any other text."""
    if cell in ("set()", "character(0)"):
        return []
    if cell.startswith('c("') and cell.endswith('")'):
        cell = f"[{cell[2:-1]}]"
    if cell[:1] + cell[-1:] not in _BRACKETS:
        return None
    if cell[0] == "[":
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(cell, parse_float=str))
    inside, place, items = cell[1:-1].strip(), 0, []
    while place < len(inside):
        if not (match := _ITEM.match(inside, place)):
            return None
        try:
            items.append(ast.literal_eval(match[1] or match[2]))
        except (ValueError, SyntaxError):
            return None
        place = match.end()
    return None if cell[0] == "(" and len(items) == 1 and not inside.endswith(",") else items
