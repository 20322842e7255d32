"""A model's parts, built from its config through the plugins."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, final

import torch

from haltwise.config.schema import Component, Config
from haltwise.errors import HaltwiseError, suggest
from haltwise.extension.modality import Modality
from haltwise.extension.options import parse_options
from haltwise.extension.registry import Kind, Registry
from haltwise.extension.task import Task
from haltwise.halting.network import Network
from haltwise.model.recurrence import Core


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
    taken = {key: value for key, value in facts.items() if key in cls.Options.model_fields}
    return cls, parse_options(cls.Options, {**taken, **component.options}, kind)


def build(registry: Registry, kind: Kind, component: Component) -> Any:
    """A modality or a task, before it has learned anything."""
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
    encoder = config.encoder.model_copy(update={"name": config.encoder.name or modality.default_encoder})
    encoder_class, encoder_options = configure(registry, "encoder", encoder, modality.encoder_options())
    dim = config.core.dim
    network = Network(
        encoder_class(encoder_options, dim), Core(config.core), task.head(dim), gates=config.halting.gates
    )
    resolved = {
        "modality": Component(name=config.modality.name, **modality.options.model_dump(mode="json")),
        "task": Component(name=config.task.name, **task.options.model_dump(mode="json")),
        "encoder": Component(name=encoder.name, **encoder_options.model_dump(mode="json")),
    }
    config = config.model_copy(update=resolved)
    return Bundle(config=config, registry=registry, modality=modality, task=task, network=network, states=states)
