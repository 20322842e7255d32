"""The released names, signatures, flags and settings. They may be added to, and never removed or changed.

`python tests/released/test_surface.py` writes surface.json. Run it at a release, while these tests pass.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
from importlib import resources
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import yaml

import haltwise

# The only private imports: nothing public lists these.
from haltwise.cli import main
from haltwise.config.schema import Config, Part
from haltwise.lab.plan import Probe
from haltwise.registry import hooks
from haltwise_runtime.serving.app import make_app

STORED = Path(__file__).with_name("surface.json")
POSITIONAL = ("positional_only", "positional_or_keyword")
MAY_GROW = ("bases", "choices", "methods")
SPECIAL = ("__call__", "__len__", "__iter__", "__getitem__", "__enter__", "__exit__")
NOT_BUILT_BY_USERS = ("Model",)  # It comes from `load` and `train`.


def shown(value):
    """A plain value itself. Of any other, only that there is one: its class may be private."""
    with contextlib.suppress(TypeError):
        return json.dumps(sorted(value) if isinstance(value, set | frozenset) else value)
    return "..."


def parameter(kind, default=inspect.Parameter.empty):
    return {"kind": kind} if default is inspect.Parameter.empty else {"kind": kind, "default": shown(default)}


def parameters(function, skip=0):
    found = {}
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if stars := {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind):
            found[stars] = parameter(each.kind.name.lower(), None)
        elif not each.name.startswith("_"):
            found[each.name] = parameter(each.kind.name.lower(), each.default)
    return found


def settings(schema, prefix=""):
    found = {}
    for name, field in schema.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, pydantic.BaseModel):
            found |= settings(field.annotation, f"{prefix}{name}.")
        else:
            default = () if field.is_required() else (field.get_default(call_default_factory=True),)
            found[prefix + name] = parameter("key", *default)
    return found


def members(cls):
    """Those that haltwise declares. A field, a property and a class attribute can stand in for one another."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("haltwise")]
    fields = {each.name for each in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted({name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}):
        if name.startswith("_") and name not in SPECIAL:
            continue
        member = None if name in fields else inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            yield name, {"is": "class method", "parameters": parameters(getattr(cls, name))}
        elif inspect.isfunction(member):
            yield name, {"is": "method", "parameters": parameters(member, skip=1)}
        elif name in fields or not hasattr(cls, name) or shown(member) == "...":
            yield name, {"is": "attribute"}
        else:
            yield name, {"is": "attribute", "value": shown(member)}


def python():
    found = {}
    for name in haltwise.__all__:
        value = getattr(haltwise, name)
        if not inspect.isclass(value):
            found[name] = {"is": "function", "parameters": parameters(value)} if inspect.isfunction(value) else {}
            continue
        public = (each.__name__ for each in value.__mro__[1:-1] if each.__name__ != "ABC")
        bases = [each for each in public if each in haltwise.__all__ or each in ("Module", "Exception", "Warning")]
        found[name] = {"is": "class", "bases": bases, "abstract": sorted(getattr(value, "__abstractmethods__", ()))}
        if issubclass(value, pydantic.BaseModel):
            found[name]["parameters"] = settings(value)
            own = (each for each in members(value) if each[0] not in value.model_fields)
            found |= {f"{name}.{key}": each for key, each in own if key not in dir(pydantic.BaseModel)}
            continue
        is_ours = getattr(value.__init__, "__module__", "").startswith("haltwise") or dataclasses.is_dataclass(value)
        if name not in NOT_BUILT_BY_USERS:
            found[name]["parameters"] = parameters(value.__init__, skip=1) if is_ours else {}
        found |= {f"{name}.{key}": each for key, each in members(value)}
    return found


def commands():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        main([])
    (parsers,) = (each.choices for each in parse.call_args.args[0]._actions if isinstance(each.choices, dict))
    found = {}
    for command, parser in parsers.items():
        found[command] = {"parameters": (arguments := {})}
        for action in parser._actions:
            is_required = action.required and action.nargs != "*"
            for name in action.option_strings or [action.dest]:
                kind = "flag" if action.option_strings else "positional_only"
                arguments[name] = parameter(kind) if is_required else parameter(kind, action.default)
                arguments[name] |= {"nargs": action.nargs} if action.nargs is not None else {}
                arguments[name] |= {"repeats": True} if isinstance(action, argparse._AppendAction) else {}
                arguments[name] |= {"choices": list(action.choices)} if action.choices else {}
    return found


def components():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["plugins", "list", "--options", "--json"])
    return {
        f"{each['kind']} {each['name']}": {
            "plugin": each["plugin"],
            "parameters": {
                option["name"]: {"kind": "key"}
                | ({} if (value := option["default"]) == "required" else {"default": value})
                for option in each["options"]
            },
        }
        for each in json.loads(printed.getvalue())["components"]
        if each["package"] == "haltwise"
    }


def config():
    schemas = {"train": Config, "parts.NAME": Part, "probe": Probe}
    return {name: {"parameters": settings(schema)} for name, schema in schemas.items()}


def presets():
    """With their settings, since a run resumes only under those that it began with."""
    files = sorted((each for each in resources.files("haltwise_configs").iterdir() if each.suffix == ".yaml"), key=str)
    return {each.stem: in_parts(yaml.safe_load(each.read_text(encoding="utf-8"))) for each in files}


def in_parts(preset):
    """Each stays exactly as it is, but a modality may gain a part of its own."""
    parts = {f"{key}.{name}": each for key in ("by_modality", "auto") for name, each in preset.pop(key, {}).items()}
    return {"settings": preset, **parts}


def plugin_hooks():
    return {name: {"parameters": parameters(each)} for name, each in vars(hooks.SPECIFICATIONS).items()}


def routes():
    return {each.path: {"methods": sorted(each.methods)} for each in make_app(mock.Mock()).routes}


def modules():
    """Models that were logged to MLflow name this one."""
    loader = importlib.import_module("haltwise.deploy.pyfunc")._load_pyfunc
    return {"haltwise.deploy.pyfunc._load_pyfunc": {"parameters": parameters(loader)}}


SECTIONS = {
    each.__name__: each for each in (python, commands, components, config, presets, plugin_hooks, routes, modules)
}


def breaks(old, new, where):
    """Each way in which something that worked with `old` would not work with `new`."""
    if new is None:
        yield f"{where} is gone"
        return
    for fact, was in old.items():
        now = new.get(fact)
        if fact == "parameters":
            yield from parameter_breaks(was, now or {}, where)
        elif fact == "abstract":
            yield from (f"{where}.{each} has become abstract" for each in now or () if each not in was)
        elif fact in MAY_GROW:
            yield from (f"{where} has lost {each} from its {fact}" for each in was if each not in (now or ()))
        elif now != was:
            yield f"{where}: {fact} was {was}, and is now {now}"


def parameter_breaks(old, new, where):
    for name, each in old.items():
        yield from breaks(each, new.get(name), f"{where}({name})")
    yield from (f"{where} now requires {name}" for name in new if name not in old and "default" not in new[name])
    was, now = ([name for name, each in side.items() if each["kind"] in POSITIONAL] for side in (old, new))
    if now[: len(was)] != was:
        yield f"{where} took {was} by position, and now takes {now}"


@pytest.mark.parametrize("section", SECTIONS)
def test_what_was_released_is_still_there(section):
    released, current = json.loads(STORED.read_text())[section], SECTIONS[section]()
    found = [each for name, old in released.items() for each in breaks(old, current.get(name), name)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, *, d=3, c=2: None, False),
        (lambda a, b=1, e=4, *, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda z, b=1, *, c=2: None, True),
        (lambda a, b=0, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, e=4, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_only_an_optional_addition_is_no_break(changed, is_break):
    assert any(parameter_breaks(parameters(lambda a, b=1, *, c=2: None), parameters(changed), "f")) is is_break


if __name__ == "__main__":
    lines = (
        f' "{name}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(each)}' for key, each in read().items()) + "\n }"
        for name, read in SECTIONS.items()
    )
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
