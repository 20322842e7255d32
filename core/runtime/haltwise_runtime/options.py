"""Typed settings, and short messages about wrong ones."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import pydantic

from haltwise_runtime.errors import HaltwiseError, suggest


class Options(pydantic.BaseModel):
    """A component's settings, declared as typed fields with defaults. Unknown keys are refused."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Component(Options):
    """A plugin's name, beside that plugin's own options."""

    model_config = pydantic.ConfigDict(extra="allow")
    name: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


_Options = TypeVar("_Options", bound=Options)


def options_of(component: type) -> type[Options]:
    """A block need not declare any: its base class is plain PyTorch."""
    return getattr(component, "Options", Options)


def parse_options(declared: type[_Options], given: Mapping[str, Any], section: str = "") -> _Options:
    """Check `given` against its declaration. `section` is the prefix of its keys in a config."""
    try:
        return declared.model_validate(given)
    except pydantic.ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            path, known = _locate(declared, problem["loc"])
            key = ".".join(filter(None, [section, *path]))
            if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                problems[f"unknown config key {key!r}."] = [suggest(path[-1], known).removesuffix(".")]
            elif problem["type"] == "missing":
                problems[f"{key} is missing."] = ["Set it in the config"]
            else:  # A union fails once for each of its members.
                cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
                problems.setdefault(f"{key or 'the config'} is {problem['input']!r}:", []).append(cause)
        lines = (f"{subject} {', or '.join(causes)}." for subject, causes in problems.items())
        raise HaltwiseError("\n".join(lines)) from error


def adjusted(
    components: Mapping[str, Component], adjustable: Mapping[str, Sequence[str]], overrides: Mapping[str, Any]
) -> dict[str, Component]:
    """A trained model's components with the user's changes. All three are by section, such as "task"."""
    allowed = {f"{section}.{option}" for section, options in adjustable.items() for option in options}
    for section, changes in overrides.items():
        keys = [f"{section}.{option}" for option in changes] if isinstance(changes, Mapping) else [section]
        for key in set(keys) - allowed:
            raise HaltwiseError(f"{key} cannot be set after training. {suggest(key, allowed, listed_as='These can')}")
    return {name: Component(**{**each.model_dump(), **overrides.get(name, {})}) for name, each in components.items()}


def _locate(declared: Any, location: tuple[int | str, ...]) -> tuple[list[str], list[str]]:
    """The part of an error's location that names config keys, and the keys that are valid beside the last one."""
    path: list[str] = []
    fields: dict[str, Any] = {}
    for part in location:
        if inner := getattr(declared, "model_fields", None):
            fields = {name: field.annotation for name, field in inner.items()}
        elif inner := getattr(declared, "__dataclass_fields__", None):
            fields = {name: field.type for name, field in inner.items()}
        else:
            break
        path.append(str(part))
        declared = fields.get(str(part))
    return path, list(fields)
