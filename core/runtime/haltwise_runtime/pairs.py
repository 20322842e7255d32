"""Two texts as one input, as users give them."""

from collections.abc import Mapping
from typing import Any

Pair = tuple[str, str | list[str]]
"""Two texts, or a query and its passages."""
BETWEEN = "\n"
"""Where a pair is shown or traced as one text, this stands between its texts."""
PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    *(("question", each) for each in ("context", "passages", "passage", "sentence")),
    *(("query", each) for each in ("passages", "documents", "docs", "passage", "document")),
    *((name + a, name + b) for name in ("text", "sentence", "question") for a, b in ("12", ("_1", "_2"), ("_a", "_b"))),
)


def as_pair(source: Any) -> Pair | None:
    """From two items, or from a dict with two of the usual names."""
    if isinstance(source, Mapping):
        source = next(((source[a], source[b]) for a, b in PAIR_COLUMNS if a in source and b in source), None)
    match source:
        case (str(query), column) if getattr(column, "ndim", 0) == 1:  # An array, or a Series.
            return as_pair((query, column.tolist()))
        case (str(first), str(second)):
            return first, second
        case (str(query), [*passages]):
            texts: list[Any] = [each.get("text") if isinstance(each, Mapping) else each for each in passages]
            return (query, texts) if all(isinstance(each, str) for each in texts) else None
    return None


def has_passages(source: Any) -> bool:
    return (pair := as_pair(source)) is not None and isinstance(pair[1], list)


def as_one_text(pair: Pair) -> str:
    first, second = pair
    return BETWEEN.join([first, *(second if isinstance(second, list) else [second])])
