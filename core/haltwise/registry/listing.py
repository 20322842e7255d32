"""What `haltwise plugins list` shows."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from haltwise.registry.hooks import HOOKS, Kind, spoken, summary
from haltwise.registry.plugins import Plugin, given_entries
from haltwise.registry.registry import Plugins, Registry, as_sources
from haltwise_runtime.errors import HaltwiseError

_BOUNDS = {"ge": "from", "gt": "above", "le": "up to", "lt": "below", "multiple_of": "a multiple of"}
Listing = dict[str, list[dict[str, Any]]]


def list_plugins(plugins: Plugins, *, with_options: bool, kind: Kind | None = None) -> Listing:
    """Only `with_options` imports the classes, and so finds those that do not load."""
    sources, components, broken = as_sources(plugins), [], []
    for source in [each for each in sources if isinstance(each, str) and Path(each).expanduser().is_file()]:
        try:
            given_entries(source)
        except HaltwiseError as error:
            sources.remove(source)
            broken.append({**_owner(Plugin(Path(source).stem, Path(source).name)), "reason": str(error)})
    registry = Registry(sources)
    broken += [{**_owner(plugin), "reason": why} for plugin, why in registry.broken.items()]
    chosen = (entry for entry in registry.entries if kind in (None, entry.kind))
    for entry in sorted(chosen, key=lambda entry: (list(HOOKS).index(entry.kind), entry.name)):
        try:
            registry.find(entry.kind, entry.name)
            details = _details(entry.load()) if with_options else {}
            components.append({"kind": entry.kind, "name": entry.name, **_owner(entry.plugin), **details})
        except HaltwiseError as error:
            broken.append({**_owner(entry.plugin), "reason": str(error)})
    return {"components": components, "broken": broken, "switched_off": list(map(_owner, registry.switched_off))}


def as_markdown(listing: Listing) -> str:
    """A reference page, from a listing with options."""
    lines = ["# Options", "", "Written by `haltwise plugins list --markdown`, from each component's own declaration."]
    for each in listing["components"]:
        serves = f" For the modality `{each['modality']}`." if each["modality"] else ""
        lines += ["", f"## {spoken(each['kind']).capitalize()} `{each['name']}`", "", f"{each['summary']}{serves}"]
        if each["options"]:
            lines += ["", "| Option | Type | Default | Meaning |", "|---|---|---|---|"]
        for option in each["options"]:
            cells = (f"`{option['name']}`", option["type"], f"`{option['default']}`", option["description"])
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def _owner(plugin: Plugin) -> dict[str, Any]:
    return {"plugin": plugin.name, "package": plugin.package, "version": plugin.version}


def _details(component: Any) -> dict[str, Any]:
    from haltwise_runtime.options import options_of

    options = [
        {
            "name": name,
            "type": " ".join([_type_name(field.annotation), *_bounds(field.metadata)]),
            "default": "required"
            if field.is_required()
            else json.dumps(field.get_default(call_default_factory=True), default=str),
            "description": " ".join((field.description or "").split()),
        }
        for name, field in options_of(component).model_fields.items()
    ]
    return {"summary": summary(component), "modality": getattr(component, "modality", None), "options": options}


def _type_name(annotation: Any) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(members[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_type_name, members))
    if origin is Literal:
        return " or ".join(map(json.dumps, members))
    if origin in (tuple, list):
        return f"list of {_type_name(members[0])}"
    if origin in (dict, Mapping):
        return f"mapping to {_type_name(members[1])}"
    return "null" if annotation is NoneType else getattr(annotation, "__name__", str(annotation))


def _bounds(constraints: list[Any]) -> list[str]:
    return [
        f"{word} {getattr(each, key)}" for key, word in _BOUNDS.items() for each in constraints if hasattr(each, key)
    ]
