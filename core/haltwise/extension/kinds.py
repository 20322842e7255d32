"""The kinds of component that a plugin can add."""

import importlib
from typing import Any, Literal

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
