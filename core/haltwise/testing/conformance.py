"""Runs every component of a plugin through the checks of its kind."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from haltwise.config.layers import ConfigSource, Layers, Overrides, parse_overrides, read_layers
from haltwise.data.discovery import DataSource
from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.inference.loaded import choose_device
from haltwise.progress import tracked
from haltwise.registry.hooks import HOOKS, Kind, spoken
from haltwise.registry.plugins import Entry, PluginSource
from haltwise.registry.registry import Plugins
from haltwise.testing import invariance, learning, reading, stubs
from haltwise.testing.fixtures import Fixtures
from haltwise.testing.harness import Fault, Harness, Skip, make_harness
from haltwise.testing.shapes import shapes
from haltwise.testing.targets import Target, opened
from haltwise_runtime.errors import HaltwiseError, describe, diverted_notices

Result = dict[str, str]
_Checks = dict[str, Callable[[Harness], None]]

_OF_MODALITIES: _Checks = {
    "segments": reading.segments,
    "repeatable": reading.repeatable,
    "another process": reading.another_process,
    "augmentation": reading.augmentation,
    "drawing": reading.drawing,
}
_OF_MODELS: _Checks = {
    "shapes": shapes,
    "neighbours": invariance.neighbours,
    "padding": invariance.padding,
    "one token": invariance.one_token,
    "masked against packed": invariance.masked_and_packed,
    "stores": invariance.stores,
    "gradients": learning.gradients,
    "overfit": learning.overfit,
    "save and load": invariance.save_and_load,  # Last, so that there is something learned to lose.
}
_NEEDS = {
    "another process": "repeatable",
    "padding": "neighbours",
    "stores": "masked against packed",
    "save and load": "neighbours",
    "overfit": "gradients",
}
_NOT_FOR: dict[Kind, tuple[str, ...]] = {
    "stop_rule": ("gradients", "overfit"),
    "objective": ("neighbours", "padding", "masked against packed", "stores", "save and load"),
}
_ON_ERROR = {
    "one token": "Make it work on an input of one place: pad for kernels, and squeeze only a named axis.",
    "padding": "Make it work on inputs of different sizes in one batch.",
    "neighbours": "Make it work at any batch size: squeeze only a named axis, and keep nothing between calls.",
    "drawing": "Mend the modality's draw, or write one.",
}


def check_plugin(
    target: PluginSource,
    *,
    data: DataSource | None = None,
    inputs: Sequence[Any] = (),
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    device: str | None = "cpu",
    plugins: Plugins = (),
) -> list[Result]:
    """Check a package's folder, a .py file, an installed name, a module or a class. A failure raises `HaltwiseError`.

    `data`, or a list of `inputs`, takes the place of toy inputs. `config` and `overrides` set the components' options.
    Each result has `kind`, `name`, `check`, `status` ("passed" or "skipped") and `message`.
    """
    __tracebackhide__ = True  # For pytest.
    results = run_checks(target, data, inputs, config, overrides, device, plugins)
    if failed := [each for each in results if each["status"] == "failed"]:
        lines = (f"\n  {spoken(each['kind'])} {each['name']}, {each['check']}: {each['message']}" for each in failed)
        raise HaltwiseError(f"the plugin fails {len(failed)} check{'s' * (len(failed) > 1)}:{''.join(lines)}")
    return results


def run_checks(
    target: PluginSource,
    data: DataSource | None,
    inputs: Sequence[Any],
    config: ConfigSource | None,
    overrides: Overrides,
    device: str | None,
    plugins: Plugins,
) -> list[Result]:
    place, results = choose_device(device), list[Result]()
    with opened(target, plugins) as found, TemporaryDirectory() as scratch, borrowed_generators(), diverted_notices():
        found.registry.entries += stubs.ENTRIES
        packaged = found.folder / "data" if found.folder and (found.folder / "data").is_dir() else None
        fixtures = Fixtures(found.registry, _layers(found, config, overrides), data, inputs, packaged, Path(scratch))
        for entry in tracked(sorted(found.entries, key=lambda each: list(HOOKS).index(each.kind)), "Checking"):
            reseed(0)
            for check, (status, message) in _check(entry, found, fixtures, place):
                if check == "builds" and status == "failed" and message in (each["message"] for each in results):
                    status, message = "skipped", "mend the failure above first."
                results.append(
                    {"kind": entry.kind, "name": entry.name, "check": check, "status": status, "message": message}
                )
    return results


def _layers(target: Target, config: ConfigSource | None, overrides: Overrides) -> Layers:
    if config is None and target.folder and (target.folder / "config.yaml").is_file():
        config = target.folder / "config.yaml"
    given = Layers((parse_overrides(overrides),)) if config is None else read_layers(config, overrides)
    layers = given.over({"core": {"dim": 48}})  # A width that nobody would write into a layer.
    layers.resolve()
    return layers


def _check(
    entry: Entry, target: Target, fixtures: Fixtures, device: torch.device
) -> Iterator[tuple[str, tuple[str, str]]]:
    yield "loads", (outcome := _attempt("loads", lambda: target.registry.find(entry.kind, entry.name).load()))
    if outcome[0] == "failed":
        return
    if entry.kind == "family":  # Every conversion is checked against its original.
        return
    if entry.kind == "problem":
        yield "cases", _attempt("cases", partial(reading.cases, entry))
        return
    if entry.kind == "reader":
        for name, work in (("restraint", reading.restraint), ("examples", reading.examples)):
            yield name, _attempt(name, partial(work, entry, fixtures))
        return
    harnesses: list[Harness] = []
    yield "builds", _attempt("builds", lambda: harnesses.append(make_harness(entry, fixtures)))
    for harness in harnesses:
        harness.loaded.network.to(device)
        failed: set[str] = set()
        for name, check in _checks_for(harness, target).items():
            if earlier := failed & {"segments", "shapes", _NEEDS.get(name)}:
                yield name, ("skipped", f"mend {earlier.pop()} first.")
                continue
            yield name, (outcome := _attempt(name, partial(check, harness)))
            failed |= {name} if outcome[0] == "failed" else set()


def _checks_for(harness: Harness, target: Target) -> _Checks:
    kind = harness.entry.kind
    of_models = {name: check for name, check in _OF_MODELS.items() if name not in _NOT_FOR.get(kind, ())}
    if harness.loaded.task.needs_pairs:
        del of_models["one token"]
    if kind != "modality":
        return of_models
    has_own_turn = any(
        (each.kind, each.name) == ("encoder", harness.loaded.config.encoder.name) for each in target.entries
    )
    return _OF_MODALITIES if has_own_turn else _OF_MODALITIES | of_models


def _attempt(name: str, work: Callable[[], object]) -> tuple[str, str]:
    try:
        work()
    except Skip as reason:
        return "skipped", str(reason)
    except (Fault, HaltwiseError) as error:
        return "failed", " ".join([str(error), *(f"This was {note}" for note in getattr(error, "__notes__", ()))])
    except Exception as error:
        advice = _ON_ERROR.get(name, "Mend that line, or the options that it was given.")
        return "failed", f"{describe(error)}. {advice}"
    return "passed", ""
