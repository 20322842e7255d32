"""Lists and numbers as they end up in a table's cells."""

import ast
import contextlib
import json
import math
import re
from typing import Any

from haltwise_runtime.errors import HaltwiseError

_NUMBER = re.compile(r"[+-]?(\d++([.,]\d*+)?|[.,]\d++)([eE][+-]?\d++)?", re.ASCII)
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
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


def read_number(cell: str, what: str) -> float:
    """A comma is a decimal mark, unless it could as well mark thousands. `what` names the cell in an error."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise HaltwiseError(
            f"{what} is {text!r}, whose comma may mark thousands or decimals. Save numbers with a decimal point alone."
        )
    if not (_NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", ".")))):
        raise HaltwiseError(f"{what} is {text[:40]!r}, which is not a plain number. Leave out units and other marks.")
    return number
