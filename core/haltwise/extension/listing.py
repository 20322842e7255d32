"""What `haltwise plugins list` shows."""

import json
from typing import Any, get_args

from haltwise.errors import HaltwiseError
from haltwise.extension.registry import Kind, Plugin, PluginFiles, Registry, summary


def list_plugins(files: PluginFiles, *, with_options: bool) -> dict[str, list[dict[str, Any]]]:
    """Only `with_options` imports the classes, and so finds those that do not load."""
    registry = Registry(files)
    components, broken = [], [{**_owner(plugin), "reason": why} for plugin, why in registry.broken.items()]
    for entry in sorted(registry.entries, key=lambda entry: (get_args(Kind).index(entry.kind), entry.name)):
        try:
            registry.find(entry.kind, entry.name)
            details = _details(entry.load()) if with_options else {}
            components.append({"kind": entry.kind, "name": entry.name, **_owner(entry.plugin), **details})
        except HaltwiseError as error:
            broken.append({**_owner(entry.plugin), "reason": str(error)})
    return {"components": components, "broken": broken}


def _owner(plugin: Plugin) -> dict[str, Any]:
    return {"plugin": plugin.name, "package": plugin.package, "version": plugin.version}


def _details(component: Any) -> dict[str, Any]:
    fields = component.Options.model_fields if hasattr(component, "Options") else {}
    options = [
        {
            "name": name,
            "default": "required" if field.is_required() else json.dumps(field.default, default=str),
            "description": field.description or "",
        }
        for name, field in fields.items()
    ]
    return {"summary": summary(component), "options": options}
