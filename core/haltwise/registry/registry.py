"""Finds the plugins, each apart from the others, and the components that a run asks for by name."""

import importlib.metadata
import os
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any, final

from packaging.requirements import InvalidRequirement, Requirement

from haltwise.registry import hooks
from haltwise.registry.hooks import Kind, spoken
from haltwise.registry.plugins import Entry, Plugin, PluginSource, given_entries, registrations
from haltwise_runtime.errors import HaltwiseError, describe, notice, suggest

Plugins = Iterable[PluginSource] | PluginSource
SWITCH_OFF = "no:"
# Built-ins that came after users could give their own plugins these names.
_YIELDING = {("stop_rule", "margin"), ("stop_rule", "redundancy"), ("family", "distilbert"), ("family", "mpnet")}
_YIELDING |= {("task", "whisper"), ("family", "whisper"), ("encoder", "audio_whisper")}
_YIELDING |= {("stop_rule", "idle"), ("stop_rule", "blank"), ("objective", "cascade")}
_YIELDING |= {("task", "segmentation"), ("reader", "masks")}
_YIELDING |= {("task", "regression"), ("modality", "video"), ("encoder", "video_conv")}
_YIELDING |= {("task", "ranking"), ("task", "question_answering"), ("reader", "squad")}
_YIELDING |= {("stop_rule", "outranked"), ("stop_rule", "elsewhere")}

_registered: dict[tuple[Kind, str], Entry] = {}


def register(*plugins: PluginSource, **classes: type) -> None:
    """Add plugins to the rest of this process: .py files, modules with hooks, or classes.

    A class `SeriesLinear` is called "series_linear", unless it is given as `register("name", cls)` or `name=cls`.
    Registering a name again replaces it, so a notebook's cell can be rerun.
    """
    match plugins:
        case (str() as name, type() as cls) if not name.endswith(".py"):
            plugins, classes = (), {name: cls, **classes}
    entries = [entry for source in plugins for entry in given_entries(source)]
    entries += [entry for name, cls in classes.items() for entry in given_entries(cls, name)]
    renewed = {entry.plugin for entry in entries}
    for key in [key for key, entry in _registered.items() if entry.plugin in renewed]:
        del _registered[key]
    _registered.update({(entry.kind, entry.name): entry for entry in entries})


@final
class Registry:
    """Everything that the installed and the given plugins register. Built afresh for each use."""

    def __init__(self, plugins: Plugins = ()) -> None:
        self.sources = sources = as_sources(plugins)
        flags = [each for each in sources if isinstance(each, str) and each.startswith(SWITCH_OFF)]
        given = list(dict.fromkeys(each for source in sources if source not in flags for each in given_entries(source)))
        taken = {(entry.kind, entry.name) for entry in given}
        self.entries = [entry for key, entry in _registered.items() if key not in taken] + given
        self.broken: dict[Plugin, str] = {}
        self.switched_off: list[Plugin] = []
        self._add_installed([flag.removeprefix(SWITCH_OFF) for flag in flags])

    def _add_installed(self, unwanted: list[str]) -> None:
        package = cache(attrgetter("name", "version"))  # Each look parses all of a package's metadata.
        points = {
            Plugin(point.name, *package(point.dist)): point
            for point in importlib.metadata.entry_points(group=hooks.PROJECT)
            if point.dist is not None
        }
        for name in unwanted:
            if not any(plugin.is_called(name) for plugin in points):
                known = suggest(name, (plugin.name for plugin in points), listed_as="Installed")
                raise HaltwiseError(f"there is no plugin {name!r} to switch off. {known}")
        unwanted, allowed = unwanted + (_listed("HALTWISE_DISABLE_PLUGINS") or []), _listed("HALTWISE_PLUGINS")
        # An author who passes a file means that file, not the copy that was installed earlier.
        by_hand = {entry.plugin.name for entry in self.entries}
        for plugin, point in points.items():
            is_allowed = allowed is None or plugin.is_built_in or any(map(plugin.is_called, allowed))
            if not is_allowed or any(map(plugin.is_called, unwanted)):
                self.switched_off.append(plugin)
            elif point.module not in by_hand:
                try:
                    self.entries += registrations(plugin, point.load)
                except (Exception, SystemExit) as error:
                    self.broken[plugin] = describe(error)
                    notice(f"{plugin} is broken, and was left out: {self.broken[plugin]}")

    def find(self, kind: Kind, name: str) -> Entry:
        found = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
        if len(found) > 1 and (kind, name) in _YIELDING:
            found = [entry for entry in found if not entry.plugin.is_built_in]
            notice(f"the {spoken(kind)} {name!r} of {found[0].plugin} takes the place of the built-in one.")
        if len(found) > 1:
            owners = " and ".join(sorted(str(entry.plugin) for entry in found))
            raise HaltwiseError(
                f"{spoken(kind)} {name!r} is registered by both {owners}. "
                "Rename one, or switch one off with --disable-plugin NAME."
            )
        if not found:
            known = suggest(name, {entry.name for entry in self.entries if entry.kind == kind}, listed_as="Installed")
            absent = [f" Note that {self.why_absent(plugin.name)}" for plugin in (*self.broken, *self.switched_off)]
            raise HaltwiseError(f"unknown {spoken(kind)} {name!r}. {known}{''.join(absent)}")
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

    def why_absent(self, name: str) -> str | None:
        """For a plugin or a package that is installed, but was left out."""
        reasons = [f"{plugin} is broken: {why}" for plugin, why in self.broken.items() if plugin.is_called(name)]
        reasons += [f"{plugin} is switched off." for plugin in self.switched_off if plugin.is_called(name)]
        return reasons[0] if reasons else None

    def require(self, requirement: str) -> None:
        """Refuse to go on without a plugin such as "haltwise-ecg>=0.2". A lone file passes for any version."""
        try:
            wanted = Requirement(requirement)
        except InvalidRequirement as error:
            raise HaltwiseError(f"requires holds {requirement!r}; write a name, or one such as 'name>=1.2'.") from error
        plugin = next((entry.plugin for entry in self.entries if entry.plugin.is_called(wanted.name)), None)
        if plugin is None:
            cause = self.why_absent(wanted.name) or "it is missing. Install it, or pass its file with --plugin."
            raise HaltwiseError(f"the config requires {requirement}, but {cause}")
        if plugin.version and not wanted.specifier.contains(plugin.version, prereleases=True):
            raise HaltwiseError(f"the config requires {requirement}, but {plugin.version} is installed.")


def as_sources(plugins: Plugins) -> list[PluginSource]:
    return [plugins] if isinstance(plugins, str | os.PathLike | ModuleType | type) else list(plugins)


def _listed(variable: str) -> list[str] | None:
    return os.environ[variable].replace(",", " ").split() if variable in os.environ else None
