"""Names the ways in which halting can come to nothing."""

from collections.abc import Sequence

_NEARLY_ALL = 0.99


def depth_collapse(shares: Sequence[float], min_steps: int, max_steps: int) -> str | None:
    """The collapse that these shares of tokens at depths 1, 2, ... show, and its remedy."""
    depth = max(range(len(shares)), key=shares.__getitem__) + 1
    if shares[depth - 1] < _NEARLY_ALL or min_steps == max_steps:
        return None
    nearly = "nearly " if shares[depth - 1] < 1 else ""
    if depth == max_steps:
        return f"{nearly}nothing halts before the cap. Train for longer, or raise halting.max_drop or halting.weight."
    if depth == min_steps:
        return (
            f"{nearly}everything halts at step {depth}. If quality is good, this data needs no more depth; "
            "if not, lower halting.weight or raise core.min_steps."
        )
    return (
        f"{nearly}every segment has the same depth, {depth}, so the gate only counts steps. "
        f"Run --steps {depth}, which is faster, or train for longer."
    )
