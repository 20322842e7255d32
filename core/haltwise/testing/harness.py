"""A tiny model round the component that is being checked, and how a check fails or is skipped."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import torch

from haltwise.config.schema import Config, Halting
from haltwise.data.datasets import source_of
from haltwise.data.fingerprints import fingerprint
from haltwise.inference.assembly import assemble, build, build_modality
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.objective import Objective
from haltwise.interfaces.samples import Batch, Sample
from haltwise.registry.hooks import Kind
from haltwise.registry.plugins import Entry
from haltwise.testing import stubs
from haltwise.testing.fixtures import HOW_TO_SUPPLY, MOST_SOURCES, Fixtures, guessed_sources, known_sources, some
from haltwise.training.preparation import choose_objective
from haltwise.training.recognition import recognise
from haltwise.training.starting import as_saved
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Example
from haltwise_runtime.options import Component, options_of
from haltwise_runtime.samples import check_values

STEPS = 3
_EXAMPLES = 8
_JITTER = 0.02  # Weights that start at zero would hide whatever flows through them.
_MOST_CHANNELS = 4096


class Fault(Exception):
    """The message says what is wrong, and what to change."""


class Skip(Exception):
    """The message says why, and what would let the check run."""


def demand(is_met: object, message: str) -> None:
    if not is_met:
        raise Fault(message)


@final
@dataclass(frozen=True)
class Harness:
    entry: Entry
    loaded: LoadedModel
    objective: Objective
    sources: list[Any]
    samples: list[Sample]  # Shortest first.
    targets: list[Any]

    def batch(self, samples: Sequence[Sample] | None = None) -> Batch:
        return Batch.of(samples or self.samples).to(self.loaded.device)

    def encoded(self) -> list[Any]:
        return [self.loaded.task.encode(*pair) for pair in zip(self.targets, self.samples, strict=True)]


def make_harness(entry: Entry, fixtures: Fixtures) -> Harness:
    config, cls = _config(entry, fixtures), entry.load()
    modality = fixtures.registry.find("modality", config.modality.name or "").load()
    has_targets = fixtures.data is not None or "toy_target" in vars(cls)
    is_untried = entry.kind == "task" and not (has_targets and cls._is_one_pass and not cls._ranks)
    if tied := (is_untried and cls.only_modality) or modality.only_task:
        raise Skip(f"it works only with {tied!r}, so no stub can try it.")
    if entry.kind == "task" and fixtures.data is not None:
        layers = fixtures.layers.under({"task": {"name": entry.name}})
        found, examples = recognise(layers, fixtures.data, fixtures.registry)
        config = config.model_copy(update={"modality": found.modality, "encoder": found.encoder})
        chosen = some(examples, MOST_SOURCES)
        return _assemble(entry, fixtures, config, list(map(source_of, chosen)), [each.target for each in chosen])
    if entry.kind not in ("modality", "encoder") and config.modality.name == stubs.NAME:
        return _assemble(entry, fixtures, config, stubs.noise(getattr(cls, "axes", None) or 1))
    modality = build(fixtures.registry, "modality", config.modality)
    if sources := known_sources(fixtures, modality, config):
        return _assemble(entry, fixtures, config, sources)
    return _from_guesses(entry, fixtures, config, modality)


def _from_guesses(entry: Entry, fixtures: Fixtures, config: Config, modality: Any) -> Harness:
    """The first guess that gets through the encoder; failing that, the first that can be read."""
    name = config.encoder.name or getattr(modality, "default_encoder", None)
    declared = options_of(fixtures.registry.find("encoder", name).load()).model_fields if name else {}
    settings = [*config.encoder.options.values(), *(field.default for field in declared.values())]
    settings += dict(modality.options).values()
    numbers = [each for each in settings if type(each) is int and 0 < each <= _MOST_CHANNELS]
    readable, failure = [], None
    for sources in guessed_sources(modality, numbers, fixtures.scratch):
        try:
            readable.append(harness := _assemble(entry, fixtures, config, sources))
        except Exception as error:
            failure = failure or error
            continue
        with contextlib.suppress(Exception), torch.no_grad():
            harness.loaded.network.encoder(harness.batch())
            return harness
    if readable:
        return readable[0]
    if failure is None:
        raise Fault(f"there are no inputs to check it with. {HOW_TO_SUPPLY}")
    failure.add_note(f"on random inputs. {HOW_TO_SUPPLY}")
    raise failure


def _config(entry: Entry, fixtures: Fixtures) -> Config:
    """Stubs in every role but the entry's own. The author's settings apply to the components that they name."""
    given = fixtures.layers.resolve()
    names: dict[Kind, str | None] = {"modality": stubs.NAME, "encoder": None, "task": stubs.NAME}
    names |= {"block": None, "stop_rule": None, entry.kind: entry.name}
    if entry.kind == "encoder":
        names["modality"] = _modality_of(entry, fixtures, given)
    if entry.kind == "task":
        names["modality"] = entry.load().only_modality or stubs.NAME
    objective = names.pop("objective", "supervised") or ""
    given = fixtures.layers.resolve(names["modality"]) if given.modality.name in (None, names["modality"]) else given

    def section(kind: Kind, name: str | None) -> Component:
        theirs: Component = getattr(given, kind)
        if (kind, entry.kind) == ("encoder", "modality") and given.modality.name == entry.name:
            return theirs
        applies = name not in (None, stubs.NAME) and theirs.name in (None, name)
        pairs = {"pairs": True} if (kind, entry.kind) == ("modality", "task") and entry.load().needs_pairs else {}
        return Component(name=name, **pairs | (theirs.options if applies else {}))

    has_options = entry.kind == "objective" and given.halting.objective in (objective, Halting().objective)
    return given.model_copy(
        update={
            **{str(kind): section(kind, name) for kind, name in names.items()},
            "core": replace(given.core, min_steps=1, max_steps=STEPS, dropout=0.0, matching=entry.kind == "stop_rule"),
            "halting": Halting(objective=objective, options=given.halting.options if has_options else {}),
        }
    )


def _modality_of(encoder: Entry, fixtures: Fixtures, given: Config) -> str:
    registry = fixtures.registry
    modalities = {name: cls for name, cls in registry.load_all("modality").items() if name != stubs.NAME}
    served = [name for name, cls in modalities.items() if getattr(cls, "default_encoder", None) == encoder.name]
    same_plugin = [each.name for each in registry.entries if (each.kind, each.plugin) == ("modality", encoder.plugin)]
    for candidates in ([encoder.load().modality], served, [given.modality.name], same_plugin):
        if len(candidates) == 1 and candidates[0]:
            return str(candidates[0])
    raise Fault(
        f'it does not say which modality it serves. In its class, set modality = "NAME": {", ".join(modalities)}.'
    )


def _assemble(
    entry: Entry, fixtures: Fixtures, config: Config, sources: list[Any], given: list[Any] | None = None
) -> Harness:
    registry = fixtures.registry
    config, objective = choose_objective(config, registry)
    modality, task = build_modality(config, registry), build(registry, "task", config.task)
    learned = as_saved(modality.fit(sources), "modality")
    modality = build_modality(config, registry)  # As in training, the one that fitted is not the one that reads.
    modality.restore(learned)
    samples = [modality.read(source) for source in sources]
    for sample in samples:
        check_values(sample, getattr(samples[0], "channels", None))
    distinct = {fingerprint(sample.values): index for index, sample in enumerate(samples)}
    demand(len(distinct) > 1, "every input is read into the same values. Use the source in read, or give more inputs.")
    chosen = sorted(some(list(distinct.values()), _EXAMPLES), key=lambda index: samples[index].segments.ids.numel())
    try:
        targets = given or [
            task.toy_target(chosen.index(n) if n in chosen else n, each) for n, each in enumerate(samples)
        ]
        examples = [Example(source, target, "a toy example") for source, target in zip(sources, targets, strict=True)]
        task.strata(targets)
        states = {"modality": learned, "task": as_saved(task.fit(examples), "task")}
    except HaltwiseError as error:
        raise Fault(f"{error} If toy targets do not suit this task, write its toy_target, or pass --data.") from error
    torch.manual_seed(0)
    loaded = assemble(config, registry, states)
    with torch.no_grad():
        for weight in loaded.network.eval().parameters():
            weight.add_(torch.randn_like(weight), alpha=_JITTER * weight.requires_grad)
    checked = [loaded.task.check(targets[index], samples[index]) for index in chosen]
    return Harness(entry, loaded, objective, [sources[n] for n in chosen], [samples[n] for n in chosen], checked)
