"""A config is built in layers: presets and files that extend one another, then the user's overrides."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Any, final

import yaml

from haltwise.config.schema import Config, Halting, Trainer
from haltwise_runtime.errors import HaltwiseError, suggest
from haltwise_runtime.examples import located
from haltwise_runtime.options import parse_options
from haltwise_runtime.textfiles import read_text

ConfigSource = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Iterable[str]
_Settings = dict[str, Any]
_COMPONENTS = ("task", "modality", "encoder", "block", "stop_rule", "problem")
_SHARED = ("seed", "init", "fold", "core", "block", "optimizer", "trainer", "checkpoint", "tracking")
_BASE = "extends"  # In a stream's section, once read: the layers that lie below it.
ALONE = ""
"""The name of the one stream of a model that is not joint."""


@final
@dataclass(frozen=True)
class Layers:
    """Lowest first. A layer's `by_modality` applies once the modality is known, and its `auto` under `--init auto`."""

    layers: tuple[_Settings, ...]

    def resolve(self, modality: str | None = None) -> Config:
        merged: _Settings = {}
        for layer in self.layers:
            for upper in (_without(layer, ("by_modality", "auto")), layer.get("by_modality", {}).get(modality, {})):
                merged = _merge(_for_objective_of(upper, merged), upper)
        if "probe" in merged:
            raise HaltwiseError("this config is a probe, which makes its own data. Run it with `haltwise probe`.")
        if modality is not None:
            merged = _merge(merged, {"modality": {"name": modality}})
        return parse_options(Config, merged)

    def given(self, *keys: str) -> Any:
        """What the topmost layer that has this setting gives for it, unchecked; or `None`."""
        found: Any = reduce(_merge, self.layers, dict[str, Any]())
        for key in keys:
            found = found.get(key) if isinstance(found, Mapping) else None
        return found

    @property
    def may_swap_task(self) -> bool:
        """Whether some modality brings a task of its own."""
        return any(self.given("by_modality", name, "task", "name") for name in self.given("by_modality") or ())

    @property
    def overrides(self) -> _Settings:
        """The topmost layer, which is the user's own."""
        return self.layers[-1]

    def with_auto(self, modality: str, init: str) -> "Layers":
        """With each layer's `auto` section for this modality just above it. The user's own stays the topmost."""
        *lower, (top, its_auto) = ((layer, layer.get("auto", {}).get(modality, {})) for layer in self.layers)
        return Layers((*(each for pair in lower for each in pair), {**_merge(top, its_auto), "init": init}))

    def over(self, *lower: _Settings) -> "Layers":
        return Layers((*lower, *self.layers))

    def under(self, *upper: _Settings) -> "Layers":
        return Layers((*self.layers, *upper))

    def without(self, *keys: str) -> "Layers":
        return Layers(tuple(_without(layer, keys) for layer in self.layers))

    def trainer(self) -> Trainer:
        """As far as it is known before the data has been seen."""
        return parse_options(Config, {"trainer": self.given("trainer") or {}}).trainer

    def streams(self) -> dict[str, "Layers"]:
        """Each stream's own layers: what it extends, and then each layer's general settings and its section."""
        sections: _Settings = {}
        for layer in self.layers:
            sections = _merge(sections, layer.get("streams", {}))
        streams = {}
        for name, section in ((name, each) for name, each in sections.items() if each is not None):
            layers = [
                _without(layer, (*_SHARED, "by_modality")) | _own_by_modality(layer) for layer in section.get(_BASE, ())
            ]
            for layer in self.layers:
                layers += [_without(layer, ("streams", "by_modality")) | _own_by_modality(layer)]
                layers += [_without(layer.get("streams", {}).get(name) or {}, (_BASE,))]
            streams[name] = Layers(tuple(layers))
        return streams or {ALONE: Layers(tuple(_without(layer, ("streams",)) for layer in self.layers))}


def _without(settings: Mapping[str, Any], keys: Iterable[str]) -> _Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def _for_objective_of(upper: Mapping[str, Any], lower: _Settings) -> _Settings:
    """One objective's options and weight mean nothing to another."""
    ours, theirs = lower.get("halting"), upper.get("halting")
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return lower
    before = ours.get("objective", Halting().objective)
    is_kept = theirs.get("objective", before) == before
    return lower if is_kept else {**lower, "halting": _without(ours, ("options", "weight"))}


def _own_by_modality(layer: Mapping[str, Any]) -> _Settings:
    """Streams share a core and a trainer, which therefore cannot depend on a modality."""
    return {"by_modality": {name: _without(each, _SHARED) for name, each in layer.get("by_modality", {}).items()}}


def read_layers(config: ConfigSource, overrides: Overrides = ()) -> Layers:
    return Layers((*_chain(os.fspath(config), Path(), ()), _with_bases(parse_overrides(overrides), Path(), ())))


def parse_overrides(overrides: Overrides) -> _Settings:
    if not isinstance(overrides, Mapping):
        overrides = dict(map(_parse_override, [overrides] if isinstance(overrides, str) else overrides))
    return _nest(overrides)


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("haltwise_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _chain(name: str, folder: Path, visited: tuple[Path, ...]) -> tuple[_Settings, ...]:
    path = presets().get(name, folder / name)
    if not path.is_file():
        raise HaltwiseError(f"{name!r} is neither a file nor a preset. {suggest(name, presets(), listed_as='Presets')}")
    if path.resolve() in visited:
        raise HaltwiseError(f"{path} extends itself.")
    try:
        settings = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        raise HaltwiseError(f"{where}: this is not valid YAML: {getattr(error, 'problem', error)}.") from error
    if not isinstance(settings, dict):
        raise HaltwiseError(f"{path}: a config holds `key: value` lines, such as `extends: classify`.")
    parent = settings.pop("extends", None)
    below = () if parent is None else _chain(str(parent), path.parent, (*visited, path.resolve()))
    with located(str(path)):
        layer = _with_bases(_nest(settings), path.parent, (*visited, path.resolve()))
    return (*below, layer)


def _with_bases(layer: _Settings, folder: Path, visited: tuple[Path, ...]) -> _Settings:
    for name, section in layer.get("streams", {}).items():
        if not re.fullmatch(r"\w[\w-]{0,59}", name):
            raise HaltwiseError(f"{name!r} cannot name a stream. Use letters, digits, - and _.")
        if shared := next((key for key in (*_SHARED, "streams") if key in (section or ())), None):
            raise HaltwiseError(f"streams.{name}.{shared} is set, but all streams share {shared}. Set it at the top.")
        if section and _BASE in section:
            section[_BASE] = _chain(str(section[_BASE]), folder, visited)
            if any("streams" in below for below in section[_BASE]):
                raise HaltwiseError(f"the stream {name} extends a joint config. Name a preset such as classify.")
    return layer


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise HaltwiseError(f"{text!r} is not an override. Write key=value, such as core.max_steps=6.")
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError:
        return key, value


def _nest(settings: Mapping[Any, Any]) -> _Settings:
    """Expand dotted keys, and `encoder: conv` to `encoder: {name: conv}`."""
    nested: _Settings = {}
    for dotted, value in settings.items():
        key, *inner = str(dotted).split(".")
        for part in reversed(inner):
            value = {part: value}
        if key in _COMPONENTS and isinstance(value, str):
            value = {"name": value}
        if key in ("requires", "freeze") and isinstance(value, str):
            value = [value] if key == "requires" else value.split(",")
        if key in ("streams", "parts"):
            value = _sections(key, value)
        if key in ("by_modality", "auto"):
            if not (isinstance(value, Mapping) and all(isinstance(each, Mapping) for each in value.values())):
                raise HaltwiseError(f"{key} must hold a section of settings for each modality.")
            value = {name: _nest(section) for name, section in value.items()}
        nested = _merge(nested, {key: value})
    return nested


def _sections(key: str, value: Any) -> _Settings:
    """A name alone stands for `extends: NAME` in a stream, and for `modality: NAME` in a part."""
    if key == "parts" and isinstance(value, list | tuple | str):
        value = {name: {} for name in (value.split(",") if isinstance(value, str) else value)}
    if not (isinstance(value, Mapping) and all(isinstance(each, Mapping | str | None) for each in value.values())):
        raise HaltwiseError(f"{key} must hold a section of settings for each name.")
    short = _BASE if key == "streams" else "modality"
    sections = {
        str(name): _nest({short: each} if isinstance(each, str) else each or {}) for name, each in value.items()
    }
    removed = {str(name): None for name, each in value.items() if each is None and key == "streams"}
    return sections | removed


def _merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> _Settings:
    merged = dict(lower)
    for key, value in upper.items():
        below = merged.get(key)
        if isinstance(below, Mapping) and isinstance(value, Mapping):
            # The options of one plugin mean nothing to another.
            swaps_plugin = below.get("name") and value.get("name") and below["name"] != value["name"]
            value = value if swaps_plugin else _merge(below, value)
        merged[key] = value
    return merged
