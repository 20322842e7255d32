"""The pluggy hooks. Each is handed `register(name, target)`.

A target is a class, or the string "module:Class", which is imported only when a run asks for it.
"""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

import pluggy

PROJECT = "haltwise"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

Register = Callable[[str, type | str], None]
Kind = Literal["modality", "encoder", "task", "objective", "stop_rule", "block", "reader", "family", "problem"]

HOOKS: dict[Kind, str] = {
    "modality": "register_modalities",
    "encoder": "register_encoders",
    "task": "register_tasks",
    "objective": "register_objectives",
    "stop_rule": "register_stop_rules",
    "block": "register_blocks",
    "reader": "register_readers",
    "family": "register_families",
    "problem": "register_problems",
}


@hookspec
def _specification(register: Register) -> None:
    """Name subclasses of the hook's interface, such as `haltwise.Modality`."""


SPECIFICATIONS: Any = SimpleNamespace(**dict.fromkeys(HOOKS.values(), _specification))


def interface_name(kind: Kind) -> str:
    return kind.title().replace("_", "")


def interface(kind: Kind) -> Any:
    """The class that components of this kind derive from. Asking imports torch."""
    return getattr(importlib.import_module("haltwise"), interface_name(kind))


def spoken(kind: str) -> str:
    return kind.replace("_", " ")


def summary(component: type) -> str:
    """The first line of a class's own docstring."""
    return (component.__doc__ or "").strip().partition("\n")[0]
