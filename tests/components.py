"""The built-in components, by the names that a config gives them, wherever their classes live."""

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name


@cache
def built_in(kinds, name):
    """`built_in("readers", "idx")` is the class that the hook `register_readers` gives that name."""
    found = {}
    for plugin in entry_points(group="haltwise"):
        if hook := getattr(plugin.load(), f"register_{kinds}", None):
            hook(found.__setitem__)
    return resolve_name(found[name])
