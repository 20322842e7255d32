"""A model's parts, built from its config through the plugins."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import torch

from haltwise.config.schema import Config, Part
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.decoding import DecoderTask
from haltwise.interfaces.fusion import FUSED, Fused, FusedEncoder
from haltwise.interfaces.modality import Encoder, Modality
from haltwise.interfaces.network import Network
from haltwise.interfaces.task import Task
from haltwise.model.core import Core
from haltwise.registry.hooks import Kind
from haltwise.registry.registry import Registry
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.options import Component, adjusted, options_of, parse_options
from haltwise_runtime.policy import HaltingPolicy

_DEFAULTS = {"block": "transformer", "stop_rule": "gate"}


def configure(registry: Registry, kind: Kind, component: Component, facts: Mapping[str, Any] = {}) -> tuple[Any, Any]:
    """A plugin's class and its checked options. `facts` fill those options that it declares."""
    if component.name is None:
        raise HaltwiseError(f"the config names no {kind}. Set {kind}.name, or begin with `extends: classify`.")
    cls = registry.find(kind, component.name).load()
    declared = options_of(cls)
    taken = {key: value for key, value in facts.items() if key in declared.model_fields}
    return cls, parse_options(declared, {**taken, **component.options}, kind)


def build(registry: Registry, kind: Kind, component: Component) -> Any:
    """A modality, a task or a stop rule, before it has learned anything."""
    cls, options = configure(registry, kind, component)
    return cls(options)


def build_policy(loaded: LoadedModel, config: PolicyConfig) -> HaltingPolicy:
    is_own = config.stop_rule in (None, loaded.config.stop_rule)
    rule = loaded.network.stop_rule if is_own else build(loaded.registry, "stop_rule", config.stop_rule or Component())
    return config.build(loaded.config.core, rule)


def with_stop_rule(loaded: LoadedModel, component: Component) -> LoadedModel:
    """A copy that shares the weights."""
    network = copy(loaded.network)
    network.stop_rule = rule = build(loaded.registry, "stop_rule", component)
    config = loaded.config.model_copy(update={"stop_rule": _written_out(component.name, rule.options)})
    return replace(loaded, config=config, network=network)


def adjust(config: Config, registry: Registry, overrides: Mapping[str, Any]) -> Config:
    """A trained model's config with the user's changes, which may touch only what its plugins call `adjustable`."""
    kinds: list[Kind] = ["task"] if config.parts else ["task", "modality"]
    components = {str(kind): getattr(config, kind) for kind in kinds}
    adjustable = {str(kind): registry.find(kind, components[kind].name or "").load().adjustable for kind in kinds}
    return config.model_copy(update=adjusted(components, adjustable, overrides))


def build_modality(config: Config | Part, registry: Registry) -> Modality:
    if isinstance(config, Config) and config.parts:
        return Fused({name: build_modality(part, registry) for name, part in config.parts.items()})
    needs = registry.find("encoder", config.encoder.name).load().modality_options if config.encoder.name else {}
    cls, options = configure(registry, "modality", config.modality, needs)
    modality: Modality = cls(options)
    return modality


def components(config: Config) -> list[tuple[Kind, str]]:
    """The plugins that a model needs."""
    named: list[tuple[Kind, Component]] = []
    for part in config.parts.values() or [Part(modality=config.modality, encoder=config.encoder)]:
        named += [("modality", part.modality), ("encoder", part.encoder)]
    named += [("task", config.task), ("block", config.block), ("stop_rule", config.stop_rule)]
    return list(dict.fromkeys((kind, component.name or "") for kind, component in named))


def assemble(config: Config, registry: Registry, states: Mapping[str, Any]) -> LoadedModel:
    """A model with fresh weights. Its config has every default written out, so that later ones cannot change it."""
    config, modality, task = (
        with_names(config, _DEFAULTS),
        build_modality(config, registry),
        build(registry, "task", config.task),
    )
    check_pairing(config, modality, task)
    modality.restore(states["modality"])
    task.restore(states["task"])
    dim, resolved = config.core.dim, dict[str, Any]()
    if isinstance(modality, Fused):
        built = {name: _encoder(config.parts[name], part, registry, dim) for name, part in modality.parts.items()}
        encoder: Encoder = FusedEncoder([each for each, _ in built.values()], dim)
        resolved |= {"parts": {name: part for name, (_, part) in built.items()}, "encoder": Component(name=FUSED)}
    else:
        encoder, part = _encoder(Part(modality=config.modality, encoder=config.encoder), modality, registry, dim)
        resolved |= dict(part)
    shape, is_pooled = config.core, _is_pooled(task, dim)
    if shape.exits == "auto":
        resolved["core"] = shape = replace(shape, exits="pooled" if is_pooled else "token")
    if shape.exits == "pooled" and not is_pooled:
        raise HaltwiseError("core.exits is pooled, but this task answers from each token. Set it to token.")
    if shape.merged and not isinstance(task, DecoderTask):
        raise HaltwiseError("core.merged is for a model with a decoder, such as Whisper. Set it to 0.")
    if task._gates is not None:
        config = config.model_copy(update={"halting": config.halting.model_copy(update={"gates": task._gates})})
    block, block_options = configure(registry, "block", config.block)
    core = Core(shape, [block(block_options, shape) for _ in range(shape.block_count)])
    rule = build(registry, "stop_rule", config.stop_rule)
    head = task.head(shape.pooled_dim if is_pooled else dim)
    network = Network(encoder, core, head, gates=config.halting.gates, stop_rule=rule)
    for kind, options in (("task", task.options), ("block", block_options), ("stop_rule", rule.options)):
        resolved[kind] = _written_out(getattr(config, kind).name, options)
    config = config.model_copy(update=resolved)
    return LoadedModel(config=config, registry=registry, modality=modality, task=task, network=network, states=states)


def check_pairing(config: Config, modality: Modality, task: Task) -> None:
    if task.only_modality not in (None, config.modality.name):
        raise HaltwiseError(f"the task {config.task.name!r} works only with the modality {task.only_modality!r}.")
    if modality.only_task not in (None, config.task.name):
        raise HaltwiseError(f"the modality {config.modality.name!r} serves only the task {modality.only_task!r}.")


def _is_pooled(task: Task, dim: int) -> bool:
    with torch.random.fork_rng(devices=[]):
        return not isinstance(task, DecoderTask) and task.head(dim).is_pooled


def share(models: Iterable[LoadedModel]) -> None:
    """Give the streams of a joint model one core and one gate."""
    earlier: list[LoadedModel] = []
    for loaded in models:
        if earlier:
            alike = next((each for each in earlier if each.config.task.name == loaded.config.task.name), None)
            loaded.network.core = earlier[0].network.core
            loaded.network.gate.share((alike or earlier[0]).network.gate, has_same_head=alike is not None)
        earlier.append(loaded)


def with_names(config: Config, defaults: Mapping[str, str]) -> Config:
    """With a name for each of these components that has none."""
    unnamed = {kind: name for kind, name in defaults.items() if getattr(config, kind).name is None}
    return config.model_copy(
        update={kind: getattr(config, kind).model_copy(update={"name": name}) for kind, name in unnamed.items()}
    )


def _encoder(part: Part, modality: Modality, registry: Registry, dim: int) -> tuple[Encoder, Part]:
    name = part.encoder.name or getattr(modality, "default_encoder", None) or _only_encoder(part, registry)
    cls, options = configure(
        registry, "encoder", Component(name=name, **part.encoder.options), modality.encoder_options()
    )
    if cls.modality is not None and not isinstance(modality, registry.find("modality", cls.modality).load()):
        raise HaltwiseError(
            f"the encoder {name!r} is for the modality {cls.modality!r}, "
            f"but this data is read as {part.modality.name!r}. Change the encoder or the modality."
        )
    return cls(options, dim), Part(
        modality=_written_out(part.modality.name, modality.options), encoder=_written_out(name, options)
    )


def _only_encoder(part: Part, registry: Registry) -> str:
    """For a modality that names no default: the one encoder that came with it."""
    entry = registry.find("modality", part.modality.name or "")
    names = [each.name for each in registry.entries if (each.kind, each.plugin) == ("encoder", entry.plugin)]
    if len(names) != 1:
        raise HaltwiseError(f"{entry} names no encoder. Set default_encoder in its class, or encoder=NAME.")
    return names[0]


def _written_out(name: str | None, options: Any) -> Component:
    return Component(name=name, **options.model_dump(mode="json"))
