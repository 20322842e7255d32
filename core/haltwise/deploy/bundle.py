"""A model's parts, built from its config through the plugins."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, final

import torch

from haltwise.config.schema import Component, Config
from haltwise.errors import HaltwiseError, suggest
from haltwise.extension.kinds import Kind
from haltwise.extension.modality import Modality
from haltwise.extension.options import options_of, parse_options
from haltwise.extension.registry import Registry
from haltwise.extension.task import Task
from haltwise.halting.network import Network
from haltwise.model.recurrence import Core

PARTS: tuple[Kind, ...] = ("modality", "encoder", "task", "block", "stop_rule")
_DEFAULTS = {"block": "transformer", "stop_rule": "gate"}


@final
@dataclass(kw_only=True)
class Bundle:
    """Everything that a model folder holds, but for its record of the splits."""

    config: Config
    registry: Registry
    modality: Modality
    task: Task
    network: Network
    states: Mapping[str, Any]  # What the modality and the task learned from the training split.
    channels: tuple[int, ...] | None = None  # The shape that every training sample had at each place.
    threshold: float | None = None  # None for a model that does not halt.
    validation: Mapping[str, Any] = field(default_factory=dict)
    autocast: torch.dtype | None = None

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device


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


def adjust(config: Config, registry: Registry, overrides: Mapping[str, Any]) -> Config:
    """A trained model's config with the user's changes, which may touch only what its plugins call `adjustable`."""
    components: dict[Kind, Component] = {"task": config.task, "modality": config.modality}
    allowed = {
        f"{kind}.{option}"
        for kind, component in components.items()
        for option in registry.find(kind, component.name or "").load().adjustable
    }
    for section, changes in overrides.items():
        keys = [f"{section}.{option}" for option in changes] if isinstance(changes, Mapping) else [section]
        for key in set(keys) - allowed:
            raise HaltwiseError(f"{key} cannot be set after training. {suggest(key, allowed, listed_as='These can')}")
    changed = {kind: Component(**{**each.model_dump(), **overrides.get(kind, {})}) for kind, each in components.items()}
    return config.model_copy(update={str(kind): component for kind, component in changed.items()})


def assemble(config: Config, registry: Registry, states: Mapping[str, Any]) -> Bundle:
    """A model with fresh weights. Its config has every default written out, so that later ones cannot change it."""
    modality: Modality = build(registry, "modality", config.modality)
    task: Task = build(registry, "task", config.task)
    modality.restore(states["modality"])
    task.restore(states["task"])
    default_encoder = config.encoder.name or getattr(modality, "default_encoder", None)
    config = with_names(config, {**_DEFAULTS, "encoder": default_encoder or _only_encoder(config, registry)})
    encoder, encoder_options = configure(registry, "encoder", config.encoder, modality.encoder_options())
    if encoder.modality is not None and not issubclass(
        type(modality), registry.find("modality", encoder.modality).load()
    ):
        raise HaltwiseError(
            f"the encoder {config.encoder.name!r} is for the modality {encoder.modality!r}, "
            f"but this data is read as {config.modality.name!r}. Change the encoder or the modality."
        )
    block, block_options = configure(registry, "block", config.block)
    rule, dim = build(registry, "stop_rule", config.stop_rule), config.core.dim
    network = Network(
        encoder(encoder_options, dim),
        Core(config.core, block(block_options, config.core)),
        task.head(dim),
        gates=config.halting.gates,
        stop_rule=rule,
    )
    chosen = (modality.options, encoder_options, task.options, block_options, rule.options)
    resolved = {
        str(kind): Component(name=getattr(config, kind).name, **options.model_dump(mode="json"))
        for kind, options in zip(PARTS, chosen, strict=True)
    }
    config = config.model_copy(update=resolved)
    return Bundle(config=config, registry=registry, modality=modality, task=task, network=network, states=states)


def with_names(config: Config, defaults: Mapping[str, str]) -> Config:
    """With a name for each of these components that has none."""
    unnamed = {kind: name for kind, name in defaults.items() if getattr(config, kind).name is None}
    return config.model_copy(
        update={kind: getattr(config, kind).model_copy(update={"name": name}) for kind, name in unnamed.items()}
    )


def _only_encoder(config: Config, registry: Registry) -> str:
    """For a modality that names no default: the one encoder that came with it."""
    entry = registry.find("modality", config.modality.name or "")
    names = [each.name for each in registry.entries if (each.kind, each.plugin) == ("encoder", entry.plugin)]
    if len(names) != 1:
        raise HaltwiseError(f"{entry} names no encoder. Set default_encoder in its class, or encoder=NAME.")
    return names[0]
