"""From what an author names, a folder, a file or an installed name, to the components that it registers."""

import importlib
import os
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import final

from haltwise.registry import hooks
from haltwise.registry.plugins import Entry, PluginSource, given_entries
from haltwise.registry.registry import Plugins, Registry, as_sources
from haltwise_runtime.errors import HaltwiseError, describe, suggest
from haltwise_runtime.textfiles import read_text


@final
@dataclass(frozen=True)
class Target:
    registry: Registry
    entries: list[Entry]
    folder: Path | None = None  # Where a `config.yaml` and `data` may lie.


@contextmanager
def opened(target: PluginSource, others: Plugins) -> Iterator[Target]:
    """A package's folder is importable for as long as this lasts, installed or not."""
    path = Path(target).expanduser() if isinstance(target, str | os.PathLike) else None
    if path is not None and (path / "pyproject.toml").is_file():
        roots = [str(root.resolve()) for root in (path / "src", path) if root.is_dir()]
        sys.path[:0] = roots
        try:
            yield _given(_entry_modules(path, roots), others, path)
        finally:
            for root in roots:
                sys.path.remove(root)
    elif path is None or path.suffix == ".py":
        is_in_package = path is not None and (path.parent / "pyproject.toml").is_file()
        yield _given([target], others, path.parent if path and is_in_package else None)
    else:
        yield _installed(os.fspath(path), Registry(others))


def _given(sources: list[PluginSource], others: Plugins, folder: Path | None) -> Target:
    entries = [entry for source in sources for entry in given_entries(source)]
    return Target(Registry([*sources, *as_sources(others)]), entries, folder)


def _installed(name: str, registry: Registry) -> Target:
    """A plugin, a package or one component."""
    if why := registry.why_absent(name):
        raise HaltwiseError(f"the {why}")
    entries = [entry for entry in registry.entries if entry.plugin.is_called(name)]
    entries = entries or [entry for entry in registry.entries if entry.name == name]
    if not entries:
        known = suggest(name, {entry.plugin.name for entry in registry.entries}, listed_as="Installed")
        raise HaltwiseError(f"{name} is not a folder with a pyproject.toml, a .py file or an installed plugin. {known}")
    return Target(registry, entries)


def _entry_modules(folder: Path, roots: list[str]) -> list[PluginSource]:
    project = folder / "pyproject.toml"
    try:
        points = tomllib.loads(read_text(project)).get("project", {}).get("entry-points", {}).get(hooks.PROJECT)
    except tomllib.TOMLDecodeError as error:
        raise HaltwiseError(f"{project}: this is not valid TOML: {error}.") from error
    if not points:
        raise HaltwiseError(f'{project} names no plugin. Add [project.entry-points.haltwise] with name = "module".')
    return [_module(str(module), project, roots) for module in points.values()]


def _module(name: str, project: Path, roots: list[str]) -> PluginSource:
    top = name.partition(".")[0]
    for root in roots:
        if (file := Path(root, f"{name}.py")).is_file():
            return file
    if not any(Path(root, top).is_dir() for root in roots):
        raise HaltwiseError(f"{project}: the entry point names {name!r}, but there is no such module beside it.")
    if not str(getattr(sys.modules.get(top), "__file__", "")).startswith(tuple(roots)):  # An installed copy.
        for loaded in [each for each in sys.modules if each.partition(".")[0] == top]:
            del sys.modules[loaded]
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise HaltwiseError(f"{project.parent}: this plugin does not load: {describe(error)}") from error
