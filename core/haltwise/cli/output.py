"""Results on standard output. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Sequence


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Plain columns that are never wrapped or cut: the first `text_columns` to the left, the others to the right."""
    lines = [[str(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print("  ".join(cells).rstrip())


def one_line(text: str) -> str:
    """Escape tabs, line breaks and terminal codes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
