"""Finds plugins, each apart from the others, and imports what they name when it is asked for."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, final

import pluggy

from haltwise.errors import HaltwiseError, notice, suggest
from haltwise.extension import hooks

Kind = Literal["modality", "encoder", "task", "objective", "reader"]
PluginFiles = Iterable[str | os.PathLike[str]]

_HOOKS: dict[Kind, str] = {
    "modality": "register_modalities",
    "encoder": "register_encoders",
    "task": "register_tasks",
    "objective": "register_objectives",
    "reader": "register_readers",
}


@final
@dataclass(frozen=True)
class Plugin:
    """An entry point of an installed package, or a lone file, which has no version."""

    name: str
    package: str
    version: str | None

    def __str__(self) -> str:
        return f"the file {self.package}" if self.version is None else f"plugin {self.name!r} of {self.package}"


@final
@dataclass(frozen=True)
class Entry:
    kind: Kind
    name: str
    target: type | str
    plugin: Plugin

    def load(self) -> Any:
        found: Any = self.target
        if isinstance(found, str):
            module, _, attribute = found.partition(":")
            try:
                found = getattr(importlib.import_module(module), attribute)
            except Exception as error:
                raise HaltwiseError(f"{self.kind} {self.name!r} of {self.plugin} does not load: {error!r}") from error
        interface = getattr(importlib.import_module("haltwise"), self.kind.title())
        if not (isinstance(found, type) and issubclass(found, interface)):
            raise HaltwiseError(
                f"{self.kind} {self.name!r} of {self.plugin} must be a subclass of haltwise.{self.kind.title()}."
            )
        return found


@final
class Registry:
    """Everything that the installed plugins and the given files register. Built afresh for each use."""

    def __init__(self, files: PluginFiles = ()) -> None:
        self.entries: list[Entry] = []
        self.broken: dict[Plugin, str] = {}
        for point in importlib.metadata.entry_points(group=hooks.PROJECT):
            assert point.dist is not None
            plugin = Plugin(point.name, point.dist.name, point.dist.version)
            try:
                self.entries += _registrations(plugin, point.load)
            except (Exception, SystemExit) as error:
                self.broken[plugin] = f"{type(error).__name__}: {error}"
                notice(f"{plugin} is broken, and was left out: {self.broken[plugin]}")
        for path in dict.fromkeys(Path(file).resolve() for file in files):
            try:
                self.entries += _registrations(Plugin(path.stem, path.name, None), partial(_import_file, path))
            except Exception as error:
                raise HaltwiseError(f"{path}: this plugin does not load: {type(error).__name__}: {error}") from error

    def find(self, kind: Kind, name: str) -> Entry:
        found = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
        if len(found) > 1:
            owners = " and ".join(sorted(str(entry.plugin) for entry in found))
            raise HaltwiseError(f"{kind} {name!r} is registered by both {owners}. Remove or rename one.")
        if not found:
            known = {entry.name for entry in self.entries if entry.kind == kind}
            broken = "".join(f" Note that {plugin} is broken: {why}" for plugin, why in self.broken.items())
            raise HaltwiseError(f"unknown {kind} {name!r}. {suggest(name, known, listed_as='Installed')}{broken}")
        return found[0]

    def load_all(self, kind: Kind) -> dict[str, Any]:
        """Every class of a kind that loads, by name. The others are passed over with a notice."""
        loaded = {}
        for name in sorted({entry.name for entry in self.entries if entry.kind == kind}):
            try:
                loaded[name] = self.find(kind, name).load()
            except HaltwiseError as error:
                notice(str(error))
        return loaded


def summary(component: type) -> str:
    """The first line of a class's own docstring."""
    return (component.__doc__ or "").strip().partition("\n")[0]


def _registrations(plugin: Plugin, load: Callable[[], object]) -> list[Entry]:
    """Call one plugin's hooks in a manager of its own, so that its failure touches no other."""
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(load(), plugin.name)
    manager.check_pending()  # Without this, a misspelt hook would silently never run.
    entries: list[Entry] = []

    def register(kind: Kind, name: str, target: type | str) -> None:
        entries.append(Entry(kind, name, target, plugin))

    for kind, hook in _HOOKS.items():
        getattr(manager.hook, hook)(register=partial(register, kind))
    return entries


def _import_file(path: Path) -> ModuleType:
    name = f"_haltwise_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("a plugin file must end in .py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
