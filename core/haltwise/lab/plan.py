"""From a probe's config to its cells: one for each point of the grid and each seed."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, final

from pydantic import BeforeValidator, Field

from haltwise.config.layers import Layers, parse_overrides
from haltwise.config.schema import Config
from haltwise.inference.assembly import build
from haltwise.interfaces.problem import Problem
from haltwise.registry.registry import Registry
from haltwise.training.preparation import choose_objective
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import located
from haltwise_runtime.options import Component, Options, parse_options

_MOST_CELLS = 1000
_SECTIONS = ("probe", "problem")
_Length = Annotated[int, Field(ge=1, le=2048)]
_Seed = Annotated[int, Field(ge=0, lt=2**32)]
_Listed = BeforeValidator(lambda value: str(value).split(",") if isinstance(value, int | str) else value)
_Choices = dict[str, Mapping[str, Any]]  # The settings for each point of an axis, by its label.


class Probe(Options):
    seeds: Annotated[tuple[_Seed, ...], _Listed] = Field(default=(0, 1, 2), min_length=1)
    train_length: _Length = 16
    shortest: _Length = 1
    test_lengths: Annotated[tuple[_Length, ...], _Listed] = ()
    train_examples: int = Field(default=20_000, ge=8, le=2_000_000)
    validation_examples: int = Field(default=200, ge=1, le=10_000)
    test_examples: int = Field(default=500, ge=1, le=10_000)
    grid: dict[str, Any] | None = None

    @property
    def lengths(self) -> list[int]:
        """Those that are tested."""
        return sorted(set(self.test_lengths or (self.train_length, self.train_length * 3 // 2, self.train_length * 2)))

    @property
    def longest(self) -> int:
        return max(self.train_length, *self.lengths)


@final
@dataclass(frozen=True)
class Cell:
    labels: tuple[str, ...]
    point: Mapping[str, Any]  # Its value, or the name of its group, on each axis.
    seed: int
    probe: Probe
    problem_name: str
    problem: Problem
    layers: Layers

    @property
    def name(self) -> str:
        """The same for every seed."""
        return " ".join(self.labels) or self.problem_name

    @property
    def folder_name(self) -> str:
        """Where the name cannot stand in a path on every system, a checksum keeps it apart from others."""
        plain = re.sub(r"[^a-z0-9.=-]+", "_", self.name)[:80]
        is_faithful = plain.replace("_", " ") == self.name
        check = "" if is_faithful else f"_{hashlib.sha256(self.name.encode()).hexdigest()[:6]}"
        return f"{plain.lstrip('.')}{check}_seed{self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        """What its result depends on. Defaults are left out, so that a later release's new ones change nothing."""
        unrelated = {"tracking": True, "checkpoint": True}
        return {
            **self.layers.resolve().model_dump(mode="json", exclude_defaults=True, exclude=unrelated),
            "problem": {
                "name": self.problem_name,
                **self.problem.options.model_dump(mode="json", exclude_defaults=True),
            },
            "probe": self.probe.model_dump(mode="json", exclude_defaults=True, exclude={"seeds", "grid"}),
        }


def plan(layers: Layers, registry: Registry) -> list[Cell]:
    """Seed by seed, so that a probe that is cut short has whole grids. Every cell's config is checked."""
    probe = _probe(layers)
    latest = dict(axis for name, values in (probe.grid or {}).items() for axis in _axes(name, values))
    axes = {name: choices for name, choices in latest.items() if choices}
    if (count := len(probe.seeds) * math.prod(map(len, axes.values()))) > _MOST_CELLS:
        raise HaltwiseError(f"this probe has {count:,} cells, and the limit is {_MOST_CELLS:,}. Split its grid.")
    cells = []
    for seed, labels in product(dict.fromkeys(probe.seeds), product(*axes.values())):
        chosen = list(zip(axes, labels, strict=True))
        point = {axis: axes[axis][label].get(axis, label) for axis, label in chosen}
        own = [parse_overrides(axes[axis][label]) for axis, label in chosen]
        with located(" ".join(labels) or "the probe"):
            cells.append(_cell(labels, point, seed, layers.under(*own, {"seed": seed}), registry))
    return cells


def _probe(layers: Layers) -> Probe:
    given = layers.given("probe")
    return parse_options(Probe, {} if given is None else given, "probe")


def _axes(name: str, values: Any) -> Iterator[tuple[str, _Choices]]:
    """An axis is a setting with a list of values, or any name with named groups of settings. Null removes either."""
    section = name.partition(".")[0]
    if section == "seed":
        raise HaltwiseError("probe.grid cannot hold the seed. List the seeds in probe.seeds.")
    if isinstance(values, Mapping) and section in (*Config.model_fields, *_SECTIONS):  # As an override nests them.
        yield from (axis for key, each in values.items() for axis in _axes(f"{name}.{key}", each))
    elif isinstance(values, list) and values:
        short = "" if name == "problem" else f"{name.rpartition('.')[2]}="
        yield name, {f"{short}{'null' if each is None else each}": {name: each} for each in values}
    elif isinstance(values, Mapping) and (kept := {str(key): each for key, each in values.items() if each is not None}):
        if wrong := next((key for key, each in kept.items() if not isinstance(each, Mapping)), None):
            raise HaltwiseError(f"probe.grid.{name}.{wrong} must hold settings, such as {{core.dim: 64}}.")
        yield name, kept
    elif values is None:
        yield name, {}
    else:
        raise HaltwiseError(f"probe.grid.{name} is {values!r}; it must list values, or name groups of settings.")


def _cell(labels: tuple[str, ...], point: Mapping[str, Any], seed: int, layers: Layers, registry: Registry) -> Cell:
    probe, named = _probe(layers), parse_options(Component, layers.given("problem") or {}, "problem")
    if named.name is None:
        names = ", ".join(sorted(each.name for each in registry.entries if each.kind == "problem"))
        raise HaltwiseError(f"the config names no problem. Set problem=NAME to one of {names}.")
    if layers.given("streams"):
        raise HaltwiseError("a probe trains on one problem at a time, so it takes no streams.")
    problem: Problem = build(registry, "problem", named)
    if probe.shortest > probe.train_length:
        raise HaltwiseError(f"probe.shortest is {probe.shortest}, above probe.train_length.")
    if problem.shortest > min(probe.train_length, *probe.lengths):
        raise HaltwiseError(f"the shortest {named.name} case has length {problem.shortest}. Raise the probe's lengths.")
    below = parse_overrides(problem.settings(probe.longest))
    layers = layers.without(*_SECTIONS).over({"data": {"test_share": 0}}, below)
    build(registry, "task", choose_objective(layers.resolve(), registry)[0].task)
    return Cell(labels, point, seed, probe, named.name, problem, layers)
