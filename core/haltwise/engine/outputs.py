"""The tensors in a head's output, which may be of any class."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

OUTPUT = "output_"


def with_tensors(output: Any, change: Callable[[Tensor], Any]) -> Any:
    """A head's output, with each of its tensors changed in turn."""
    if isinstance(output, Tensor):
        return change(output)
    if is_dataclass(output) and not isinstance(output, type):
        return replace(
            output, **{each.name: with_tensors(getattr(output, each.name), change) for each in fields(output)}
        )
    if isinstance(output, dict):
        return {key: with_tensors(each, change) for key, each in output.items()}
    if isinstance(output, list | tuple):
        return getattr(output, "_make", type(output))([with_tensors(each, change) for each in output])
    return output


def tensors_in(output: Any) -> list[Tensor]:
    found: list[Tensor] = []
    with_tensors(output, lambda each: found.append(each) or each)  # type: ignore[func-returns-value]
    return found


def numbered(output: Any) -> dict[str, Tensor]:
    """By their names in a graph."""
    return {f"{OUTPUT}{index}": each for index, each in enumerate(tensors_in(output))}
