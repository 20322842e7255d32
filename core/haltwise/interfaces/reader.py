"""A reader turns a file or a folder of some layout into examples."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, final

from haltwise_runtime import options as base
from haltwise_runtime.examples import Example


@final
@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    """What the task and the modality (or, until that is known, every modality) expect of the data."""

    target_kind: str = "label"
    """The task's `target_kind`."""
    suffixes: frozenset[str]
    """The endings of files that can be inputs."""
    is_inline: bool | None
    """Whether a table's cell is the input itself rather than a path; `None` until the modality is known."""
    input_columns: tuple[str, ...]
    target_columns: tuple[str, ...]
    excerpt_columns: tuple[str, ...]
    input_column: str | None = None
    """This and the next two are the user's own choice, where they made one."""
    target_column: str | None = None
    group_column: str | None = None
    pair_columns: tuple[tuple[str, str], ...] = ()
    """Two columns of such names are one input: a tuple of their cells."""
    needs_pairs: bool = False
    takes_flags: bool = False
    """This and the next are the task's."""
    labels_places: bool = False
    flag_columns: tuple[str, ...] = ()
    """In place of `target_column`, the user's columns that each say whether one label applies."""
    parts: Mapping[str, "ReadRequest"] = field(default_factory=dict)
    """For fused inputs, what each part expects. A source is then a dict with these keys."""
    needs_targets: bool = True
    allows_empty_targets: bool = False
    keeps_empty_rows: bool = False
    """Whether each row will get an answer, so that an empty one must come through, with its `Example.error`."""
    skips_test: bool = False
    """Whether a test split will go unused, and so need not be read."""
    is_training: bool = True
    """If not, the user's choices were made for other data, and apply only where they fit."""


class Reader(ABC):
    Options: ClassVar[type[base.Options]] = base.Options
    """Set under `data.options`, when `data.reader` names this reader."""
    target_kind: ClassVar[str | tuple[str, ...] | None] = None
    """It serves only tasks with this `target_kind`, or one of these; `None` serves all."""
    priority: ClassVar[int] = 0
    """Where several readers recognise a path, the highest reads it."""
    finds_splits: ClassVar[bool] = False
    """Whether its layout names the splits in a way of its own. If not, it is handed each split in turn."""

    def __init__(self, options: Any = None) -> None:
        self.options = self.Options() if options is None else options

    @classmethod
    def _kinds(cls) -> tuple[str, ...]:
        return (cls.target_kind,) if isinstance(cls.target_kind, str) else cls.target_kind or ()

    @abstractmethod
    def recognises(self, path: Path, request: ReadRequest) -> bool: ...

    @abstractmethod
    def read(self, path: Path, request: ReadRequest) -> Iterable[Example]:
        """Name the examples, without decoding their media. Wrap each row's work in `haltwise.checking`."""
