"""The pluggy hooks. Each is handed `register(name, target)`.

A target is a class, or the string "module:Class", which is imported only when a run asks for it.
"""

from collections.abc import Callable

import pluggy

PROJECT = "haltwise"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

Register = Callable[[str, type | str], None]


@hookspec
def register_modalities(register: Register) -> None:
    """Name subclasses of `haltwise.Modality`."""


@hookspec
def register_encoders(register: Register) -> None:
    """Name subclasses of `haltwise.Encoder`."""


@hookspec
def register_tasks(register: Register) -> None:
    """Name subclasses of `haltwise.Task`."""


@hookspec
def register_objectives(register: Register) -> None:
    """Name subclasses of `haltwise.Objective`."""


@hookspec
def register_stop_rules(register: Register) -> None:
    """Name subclasses of `haltwise.StopRule`."""


@hookspec
def register_blocks(register: Register) -> None:
    """Name subclasses of `haltwise.Block`."""


@hookspec
def register_readers(register: Register) -> None:
    """Name subclasses of `haltwise.Reader`."""


@hookspec
def register_families(register: Register) -> None:
    """Name subclasses of `haltwise.Family`."""


@hookspec
def register_problems(register: Register) -> None:
    """Name subclasses of `haltwise.Problem`."""
