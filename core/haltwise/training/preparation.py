"""Everything before the first update: from a config and data to a fresh model and checked splits."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import torch

from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.data.examples import Example
from haltwise.data.loading import SampleStore
from haltwise.data.problems import for_each
from haltwise.data.samples import Batch
from haltwise.data.splits import Record, make_splits
from haltwise.deploy.bundle import Bundle, assemble, build
from haltwise.errors import HaltwiseError
from haltwise.extension.modality import Modality
from haltwise.extension.objective import Objective
from haltwise.extension.options import parse_options
from haltwise.extension.registry import Registry
from haltwise.extension.task import Task

_PROBED_EXAMPLES = 50


@final
@dataclass(frozen=True)
class Prepared:
    bundle: Bundle
    objective: Objective
    train: SampleStore
    validation: SampleStore
    test_count: int
    record: Record
    places_a_token: float


def prepare(layers: Layers, data: DataSource, registry: Registry) -> Prepared:
    config = layers.resolve()
    task: Task = build(registry, "task", config.task)
    _objective(config, registry)  # A mistake here should not wait for the data.
    named = config.modality.name
    modalities = {named: registry.find("modality", named).load()} if named else registry.load_all("modality")
    request = read_request(config.data, type(task), modalities.values())
    examples = find_examples(data, request, registry, config.data.reader)
    name = named or _infer_modality(examples, modalities)
    config = layers.resolve(name)
    if not named and isinstance(examples[0].source, os.PathLike):  # Only now can stray files be told from inputs.
        request = read_request(config.data, type(task), [modalities[name]])
        examples = find_examples(data, request, registry, config.data.reader)
    modality: Modality = build(registry, "modality", config.modality)
    task = build(registry, "task", config.task)
    splits, record = make_splits(examples, config.data, task.stratum)

    try:
        states = {"modality": modality.fit(_Sources(splits["train"])), "task": task.fit(splits["train"])}
    except HaltwiseError:
        # Fitting stops at its first bad input; the user is better served by all of them, with their rows.
        for_each(examples, lambda example: type(modality.decode(source_of(example))), "Checking the data")
        raise
    torch.manual_seed(config.seed)
    # Through JSON, so that training sees exactly what a loaded model will.
    bundle = assemble(config, registry, json.loads(json.dumps(states)))
    objective = _objective(config, registry)
    halting = config.halting.model_copy(update={"options": objective.options.model_dump(mode="json")})
    bundle.config = bundle.config.model_copy(update={"halting": halting})

    validation = SampleStore(splits["validation"], bundle.modality, bundle.task, config.data.cache_mb << 20)
    train = SampleStore(splits["train"], bundle.modality, bundle.task, validation.free_bytes)
    SampleStore(splits["test"], bundle.modality, bundle.task, 0)  # Checked now, though never used in training.
    return Prepared(bundle, objective, train, validation, len(splits["test"]), record, _places_a_token(bundle, train))


@torch.no_grad()
def _places_a_token(bundle: Bundle, store: SampleStore) -> float:
    """How much the encoder shortens an input, seen on the longest."""
    longest = max(store.lengths)
    tokens = bundle.network.eval().encoder(Batch.of([store[store.lengths.index(longest)]]))
    bundle.network.train()
    return float(longest / tokens.values.shape[1])


def _objective(config: Config, registry: Registry) -> Objective:
    cls = registry.find("objective", config.halting.objective).load()
    if config.halting.threshold is not None and not cls.trains_gate:
        raise HaltwiseError(f"halting.threshold is set, but the objective {config.halting.objective!r} never halts.")
    objective: Objective = cls(parse_options(cls.Options, config.halting.options, "halting.options"))
    return objective


def _infer_modality(examples: Sequence[Example], modalities: Mapping[str, type[Modality]]) -> str:
    probed = examples[:: max(1, len(examples) // _PROBED_EXAMPLES)]
    sources = [source_of(example) for example in probed]
    votes = Counter(name for source in sources for name, cls in modalities.items() if cls.recognises(source))
    winners = [name for name, count in votes.items() if 2 * count > len(sources)]
    if len(winners) != 1:
        seen = f"they could be {' or '.join(votes)}" if votes else "no modality knows their type or file ending"
        raise HaltwiseError(
            f"{probed[0].where}: cannot tell what these inputs are: {seen}. "
            f"Set modality=NAME to one of {', '.join(modalities)}."
        )
    return winners[0]


class _Sources(Sequence[Any]):
    """The examples' sources, each fetched only when it is asked for."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        return _Sources(self._examples[index]) if isinstance(index, slice) else source_of(self._examples[index])
