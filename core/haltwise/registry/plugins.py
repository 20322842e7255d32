"""One plugin, and the components that it registers."""

import hashlib
import importlib
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, final

import pluggy

from haltwise.registry import hooks
from haltwise.registry.hooks import HOOKS, Kind, interface, interface_name, spoken
from haltwise.registry.loose import import_file
from haltwise_runtime.errors import HaltwiseError, describe

PluginSource = str | os.PathLike[str] | ModuleType | type


@final
@dataclass(frozen=True)
class Plugin:
    """An entry point of an installed package, a lone file, or something that a program registered."""

    name: str
    package: str
    version: str | None = None
    origin: Literal["package", "file", "program"] = "package"

    def __str__(self) -> str:
        if self.origin == "package":
            return f"plugin {self.name!r} of {self.package}"
        return f"the file {self.package}" if self.origin == "file" else f"{self.package} in this program"

    @property
    def is_built_in(self) -> bool:
        return (self.package, self.origin) == (hooks.PROJECT, "package")

    def is_called(self, name: str) -> bool:
        return plain_name(name) in (plain_name(self.name), plain_name(self.package))


@final
@dataclass(frozen=True)
class Entry:
    kind: Kind
    name: str
    target: type | str
    plugin: Plugin

    def __str__(self) -> str:
        return f"{spoken(self.kind)} {self.name!r} of {self.plugin}"

    @property
    def digest(self) -> str | None:
        """Of its code as it was loaded: its file, or in a program its class alone. `None` if that cannot be read."""
        return _digest(self.load(), self.plugin.origin == "program")

    def load(self) -> Any:
        found: Any = self.target
        if isinstance(found, str):
            module, _, attribute = found.partition(":")
            try:
                found = getattr(importlib.import_module(module), attribute)
            except (Exception, SystemExit) as error:
                raise HaltwiseError(f"{self} does not load: {describe(error)}") from error
        if not (isinstance(found, type) and issubclass(found, interface(self.kind))):
            raise HaltwiseError(f"{self} must be a subclass of haltwise.{interface_name(self.kind)}.")
        if missing := sorted(getattr(found, "__abstractmethods__", ())):
            raise HaltwiseError(f"{self} is not finished: write its {' and '.join(missing)}.")
        base, declared = importlib.import_module("haltwise").Options, getattr(found, "Options", None)
        if declared is not None and not (isinstance(declared, type) and issubclass(declared, base)):
            raise HaltwiseError(f"the Options of {self} must be a subclass of haltwise.Options.")
        return found


@cache
def _digest(cls: type, is_alone: bool) -> str | None:
    try:
        code = inspect.getsource(cls) if is_alone else Path(inspect.getfile(cls)).read_text("utf-8", "replace")
    except (OSError, TypeError):
        return None
    return hashlib.blake2b(code.encode(errors="replace"), digest_size=8).hexdigest()


def plain_name(name: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()


def registrations(plugin: Plugin, load: Callable[[], object]) -> list[Entry]:
    """Call one plugin's hooks in a manager of its own, so that its failure touches no other."""
    manager, module = pluggy.PluginManager(hooks.PROJECT), load()
    manager.add_hookspecs(hooks.SPECIFICATIONS)
    manager.register(module, plugin.name)
    manager.check_pending()  # Without this, a misspelt hook would silently never run.
    entries: list[Entry] = []

    def register(kind: Kind, name: str, target: type | str) -> None:
        if not (isinstance(name, str) and name and isinstance(target, type | str)):
            raise TypeError(f"{HOOKS[kind]} must call register(name, target) with a string and a class")
        entries.append(Entry(kind, name, target, plugin))

    for kind, hook in HOOKS.items():
        caller = getattr(manager.hook, hook)
        if hasattr(module, hook) and not caller.get_hookimpls():
            raise TypeError(f"{hook} never runs: put @haltwise.hookimpl above it")
        caller(register=partial(register, kind))
    return entries


def given_entries(source: PluginSource, name: str | None = None) -> list[Entry]:
    """What a file, a module or a class adds. The user asked for it, so its failure is an error."""
    if isinstance(source, type):
        return [_class_entry(source, name)]
    if isinstance(source, ModuleType):
        where, load = source.__name__, lambda: source
        plugin = Plugin(source.__name__, source.__name__, origin="program")
    elif isinstance(source, str | os.PathLike):
        where, path = os.fspath(source), Path(source).expanduser().resolve()
        if not (path.is_file() and path.suffix == ".py"):
            cause = "this is not a .py file" if path.exists() else "there is no such file"
            raise HaltwiseError(f"{where}: {cause}. Give the plugin's .py file; an installed plugin needs no flag.")
        plugin, load = Plugin(path.stem, path.name, origin="file"), partial(import_file, path)
    else:
        raise HaltwiseError(f"a plugin is a .py file, a module or a class, but got a {type(source).__name__}.")
    try:
        entries = registrations(plugin, load)
    except (Exception, SystemExit) as error:
        raise HaltwiseError(f"{where}: this plugin does not load: {describe(error)}") from error
    if not entries:
        raise HaltwiseError(f"{where} registers nothing. Give it one of the hooks {', '.join(HOOKS.values())}.")
    return entries


def _class_entry(cls: type, name: str | None) -> Entry:
    kind = next((kind for kind in HOOKS if issubclass(cls, interface(kind))), None)
    if kind is None:
        bases = ", ".join(map(interface_name, HOOKS))
        raise HaltwiseError(f"{cls.__name__} cannot be registered: it must be a subclass of one of haltwise's {bases}.")
    name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
    return Entry(kind, name, cls, Plugin(name, cls.__name__, origin="program"))
