"""A problem makes up examples of any length, each with a known difficulty, for `haltwise probe`."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, final

from haltwise_runtime import options as base


@final
@dataclass(frozen=True)
class Case:
    """An input and its target, as a Dataset would give them."""

    input: Any
    target: Any
    difficulty: int


class Problem(ABC):
    Options: ClassVar[type[base.Options]] = base.Options
    shortest: ClassVar[int] = 1
    """The least length that a case can have."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def case(self, length: int, generator: random.Random) -> Case:
        """Draw from `generator` alone. Raise `HaltwiseError` for a length that cannot be made."""

    def settings(self, longest: int) -> Mapping[str, Any]:
        """The config that learns it, below the probe's own. `longest` is the greatest length that will be tested."""
        return {"task": "classification"}

    def is_solved(self, answer: Mapping[str, Any], case: Case) -> bool | None:
        """`None` leaves that to the task."""
        return None
