"""Goes through every example before giving up, so that one run shows all that needs mending."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from haltwise.data.examples import Example, located
from haltwise.errors import HaltwiseError
from haltwise.progress import tracked

_Result = TypeVar("_Result")
_SHOWN = 8


def for_each(examples: Sequence[Example], work: Callable[[Example], _Result], description: str) -> list[_Result]:
    """`work` on every example, or one error that lists those on which it failed."""
    results, problems = [], []
    for example in tracked(examples, description):
        try:
            with located(example.where):
                results.append(work(example))
        except HaltwiseError as error:
            problems.append(error)
    if len(problems) == 1:
        raise problems[0]
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems[:_SHOWN])
        more = f"\n  and {len(problems) - _SHOWN:,} more" if len(problems) > _SHOWN else ""
        heading = f"{len(problems):,} of {len(examples):,} examples cannot be used:"
        raise HaltwiseError(heading + lines + more) from problems[0]
    return results
