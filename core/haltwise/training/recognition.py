"""Finds the training examples: their modality where the config names none, and labels where they have none."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.data.store import SampleStore
from haltwise.evaluation.scoring import run_depth
from haltwise.inference.assembly import build
from haltwise.inference.datasets import unlabelled_examples
from haltwise.inference.folder import check_stream
from haltwise.inference.predictor import Model
from haltwise.interfaces.fusion import FUSED, part_of
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.task import Task
from haltwise.progress import say
from haltwise.registry.registry import Registry
from haltwise.training.init_checkpoint import InitCheckpoint
from haltwise.training.launching import own_device
from haltwise.training.process_group import ProcessGroup
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example
from haltwise_runtime.options import Component, options_of
from haltwise_runtime.pairs import as_pair

_PROBED_EXAMPLES = 50


def recognise(
    layers: Layers, data: DataSource, registry: Registry, *, finds_pairs: bool = True
) -> tuple[Config, list[Example]]:
    """Also the config, which may depend on the modality that the examples turn out to have."""
    config = layers.resolve()
    if config.modality.name is None and layers.may_swap_task and config.task.name:  # Its options may be another's.
        task = registry.find("task", config.task.name).load()
    else:
        task = type(build(registry, "task", config.task))
    if config.parts:
        return _recognise_parts(config, task, data, registry)
    named = config.modality.name
    modalities = {named: registry.find("modality", named).load()} if named else registry.load_all("modality")
    by_hand = [name for name in modalities if registry.find("modality", name).plugin.origin != "package"]
    for each in [named] if named else by_hand:
        if isinstance(data, str | os.PathLike) and _claims_nothing(modalities[each]):
            notice(
                f"the modality {each!r} does not say what it reads. In its class, set suffixes to its files' endings, "
                "or is_inline = True if a table's cell is the input itself."
            )
    request = read_request(config.data, task, modalities.values())
    encoder = config.encoder.name and registry.find("encoder", config.encoder.name).load()
    has_types = not encoder or "pairs" in options_of(encoder).model_fields
    if not (finds_pairs and has_types) or layers.given("modality", "pairs") is False:
        request = replace(request, pair_columns=())
    examples = find_examples(data, request, registry, config.data)
    name = named or _infer_modality(examples, modalities, registry)
    if by_hand and name not in by_hand:
        notice(f"these inputs are read as {name!r}, because the modality {by_hand[0]!r} does not recognise them.")
    config = layers.resolve(name)
    if not named and isinstance(examples[0].source, os.PathLike):  # Only now can stray files be told from inputs.
        examples = find_examples(data, read_request(config.data, task, [modalities[name]]), registry, config.data)
    return _with_pairing(config, modalities[name], examples), examples


def _with_pairing(config: Config, modality: type[Modality], examples: Sequence[Example]) -> Config:
    if not modality.pair_columns or config.modality.options.get("pairs") is not None:
        return config
    source = source_of(examples[0])
    is_pair = isinstance(source, tuple | Mapping) and as_pair(source) is not None
    return config.model_copy(update={"modality": config.modality.model_copy(update={"pairs": is_pair})})


def _claims_nothing(modality: type[Modality]) -> bool:
    has_own_test = any("recognises" in vars(each) for each in modality.__mro__ if each is not Modality)
    return not (modality.suffixes or modality.is_inline or has_own_test)


def _recognise_parts(
    config: Config, task: type[Task], data: DataSource, registry: Registry
) -> tuple[Config, list[Example]]:
    if len(config.parts) < 2 or config.modality.name not in (None, FUSED):
        raise HaltwiseError("parts takes two or more columns, each with its own modality. Leave `modality` out.")
    if task.joins or task.axes or task.labels_places:
        raise HaltwiseError(f"the task {config.task.name!r} answers for places in one modality, so it takes no parts.")
    possible = {
        name: {own: registry.find("modality", own).load()}
        if (own := part.modality.name)
        else registry.load_all("modality")
        for name, part in config.parts.items()
    }

    def find() -> list[Example]:
        request = read_request(config.data, task, [], {name: each.values() for name, each in possible.items()})
        return find_examples(data, request, registry, config.data)

    examples, parts = find(), {}
    for name, part in config.parts.items():
        probed = examples[:: max(1, len(examples) // _PROBED_EXAMPLES)]
        column = [
            replace(each, source=part_of(source_of(each), name, list(possible)), where=f"{each.where}: {name}")
            for each in probed
        ]
        chosen = part.modality.name or _infer_modality(column, possible[name], registry, f"parts.{name}")
        possible[name] = {chosen: possible[name][chosen]}
        parts[name] = part.model_copy(update={"modality": Component(name=chosen, **part.modality.options)})
    return config.model_copy(update={"parts": parts, "modality": Component(name=FUSED)}), find()


def _infer_modality(
    examples: Sequence[Example], modalities: Mapping[str, type[Modality]], registry: Registry, key: str = "modality"
) -> str:
    """Where several would do, one that the user passed by hand comes first, and a fallback last."""
    probed = examples[:: max(1, len(examples) // _PROBED_EXAMPLES)]
    sources = [source_of(example) for example in probed]
    if isinstance(sources[0], Mapping) and not any(cls.recognises(sources[0]) for cls in modalities.values()):
        names = ",".join(map(str, sources[0]))
        raise HaltwiseError(f"{probed[0].where} holds several inputs. Keep one, or fuse them with parts=[{names}].")
    votes = Counter(name for source in sources for name, cls in modalities.items() if cls.recognises(source))
    ranks = {
        name: (registry.find("modality", name).plugin.origin != "package", not modalities[name].is_fallback)
        for name, count in votes.items()
        if 2 * count > len(sources)
    }
    winners = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(winners) != 1:
        seen = (
            f"they could be {' or '.join(winners or votes)}" if votes else "no modality knows their type or file ending"
        )
        raise HaltwiseError(
            f"{probed[0].where}: cannot tell what these inputs are: {seen}. "
            f"Set {key}=NAME to one of {', '.join(modalities)}."
        )
    return winners[0]


def labelled_by(
    inits: Sequence[InitCheckpoint],
    stream: str,
    layers: Layers,
    data: DataSource,
    registry: Registry,
    device: torch.device | None,
) -> tuple[Config, list[Example]]:
    """At its full depth. Labels that the data may have are not read, and nor is its test split."""
    if not inits:
        raise HaltwiseError("these inputs are to be labelled by a model, so name one with --init.")
    named = {each.stream: each for each in inits}
    init = inits[0] if len(inits) == 1 else named[check_stream(stream, named)]
    teacher, config = init.load(registry), layers.resolve(init.config.modality.name)
    if config.task.name != init.config.task.name:
        raise HaltwiseError(f"{init.name} answers the task {init.config.task.name!r}, not {config.task.name!r}.")
    teacher = replace(teacher, config=teacher.config.model_copy(update={"data": config.data}))  # For its columns.
    teacher.network.to(own_device(config.trainer, device, ProcessGroup()))
    examples = unlabelled_examples(Model({init.stream: teacher}, init.folder), data)
    examples = [each for each in examples if each.split != "test"]
    store = SampleStore(examples, teacher.modality, teacher.task, channels=teacher.channels, is_labelled=False)
    say(f"Labelling {len(store):,} inputs with the answers of {init.name}. Validation measures agreement with them.")
    outcomes = run_depth(
        teacher, store, teacher.halting.fixed(teacher.config.core.max_steps), config.data.batch_size, "Labelling"
    )
    pairs = zip(store.examples, outcomes, strict=True)
    config = config.model_copy(update={"parts": init.config.parts})
    return config, [replace(example, target=teacher.task.as_target(outcome.answer)) for example, outcome in pairs]
