"""The part of a modality that a deployed model needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from haltwise_runtime import options as base
from haltwise_runtime.samples import Sample


class Preprocessor(ABC):
    """Reads one kind of input into arrays. Each member means what it does in `haltwise.Modality`."""

    Options: ClassVar[type[base.Options]] = base.Options
    """Those of its modality's options that bear on reading."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    is_inline: ClassVar[bool] = False
    has_words: bool = False
    takes_pairs: bool = False
    needs_pairs: bool = False
    adjustable: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: Any) -> None:
        self.options = options

    def __init_subclass__(cls) -> None:
        cls.suffixes = as_suffixes(cls.suffixes)

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up what the modality's `fit` returned. Called before any `read`."""

    def decode(self, source: Any) -> Any:
        """Bring a file into memory, as a source that `read` accepts too."""
        return source

    def _in_halves(self, window: Sample) -> list[Sample]:
        """Two shorter windows in its place, if it can be cut."""
        return []

    def _extent(self, source: Any) -> float | None:
        """Where a long input ends, in the unit of its segments, if that can be told without reading it."""
        return None

    @abstractmethod
    def read(self, source: Any) -> Sample:
        """One input's values and segments. Raise `HaltwiseError` for a source that cannot be used."""

    def read_whole(self, source: Any) -> Sample:
        """As `read`, but an input that it would cut is refused."""
        return self.read(source)

    def read_windows(self, source: Any) -> Iterator[Sample]:
        """A long input as overlapping windows, whose segments say where each lies."""
        yield self.read(source)


def as_suffixes(given: Any) -> tuple[str, ...]:
    return tuple(f".{each.lstrip('*.').lower()}" for each in ([given] if isinstance(given, str) else given))
