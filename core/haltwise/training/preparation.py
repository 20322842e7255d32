"""Everything before the first update: from a config and data to a fresh model and checked splits."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, final

import torch

from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.data.examples import Example
from haltwise.data.problems import for_each, reporting
from haltwise.data.samples import Batch, Sample
from haltwise.data.splits import Record, make_splits
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle, assemble, build
from haltwise.errors import HaltwiseError, diverted_notices
from haltwise.extension.modality import Modality
from haltwise.extension.objective import Objective
from haltwise.extension.options import parse_options
from haltwise.extension.registry import Registry
from haltwise.extension.task import Task
from haltwise.model.tokens import Tokens

_PROBED_EXAMPLES = 50


@final
@dataclass(frozen=True)
class Prepared:
    bundle: Bundle
    objective: Objective
    train: SampleStore
    validation: SampleStore
    test: SampleStore
    record: Record
    places_a_token: float


def prepare(layers: Layers, data: DataSource, registry: Registry) -> Prepared:
    with reporting():
        return _prepare(layers, data, registry)


def _prepare(layers: Layers, data: DataSource, registry: Registry) -> Prepared:
    """Each stage goes on without the examples that failed in the one before, to find the rest of the problems."""
    config, examples = _find_examples(layers, data, registry)
    modality: Modality = build(registry, "modality", config.modality)
    task: Task = build(registry, "task", config.task)
    splits, record = make_splits(examples, config.data, task.strata)
    try:
        learned = modality.fit(_Sources(splits["train"]))
    except HaltwiseError:  # Fitting stops at its first bad input.
        sound = for_each(splits["train"], lambda each: type(modality.decode(source_of(each))), "Checking the data")
        if not sound:
            raise
        learned = modality.fit(_Sources([example for example, _ in sound]))
    states = {"modality": learned, "task": task.fit(splits["train"])}
    torch.manual_seed(config.seed)
    # Through JSON, so that training sees exactly what a loaded model will.
    bundle = assemble(config, registry, json.loads(json.dumps(states)))
    objective = _objective(config, registry)
    halting = config.halting.model_copy(update={"options": objective.options.model_dump(mode="json")})
    bundle.config = bundle.config.model_copy(update={"halting": halting})

    checked = partial(SampleStore, modality=bundle.modality, task=bundle.task, stride=_stride(bundle, splits["train"]))
    validation = checked(splits["validation"], budget_bytes=config.data.cache_mb << 20)
    train = checked(splits["train"], budget_bytes=validation.free_bytes, is_for_training=True)
    test = checked(splits["test"], budget_bytes=0)  # Checked now, though never used in training.
    if not len(train):
        raise HaltwiseError("every training example was left out, for the reasons in the notices.")
    longest = max(train.lengths)
    places_a_token = longest / _encode(bundle, train.whole(train.lengths.index(longest))).values.shape[1]
    return Prepared(bundle, objective, train, validation, test, record, places_a_token)


def _stride(bundle: Bundle, examples: Sequence[Example]) -> int | None:
    """The encoder's, seen on the first example that can be read."""
    for example in examples:
        try:
            with diverted_notices():
                sample = bundle.modality.read(source_of(example))
        except HaltwiseError:
            continue  # It is reported with the others.
        return _encode(bundle, sample).stride
    return None


def _find_examples(layers: Layers, data: DataSource, registry: Registry) -> tuple[Config, list[Example]]:
    """Also the config, which may depend on the modality that the examples turn out to have."""
    config = layers.resolve()
    task = type(build(registry, "task", config.task))
    _objective(config, registry)  # A mistake here should not wait for the data.
    named = config.modality.name
    modalities = {named: registry.find("modality", named).load()} if named else registry.load_all("modality")
    examples = find_examples(data, read_request(config.data, task, modalities.values()), registry, config.data.reader)
    name = named or _infer_modality(examples, modalities)
    config = layers.resolve(name)
    if not named and isinstance(examples[0].source, os.PathLike):  # Only now can stray files be told from inputs.
        examples = find_examples(
            data, read_request(config.data, task, [modalities[name]]), registry, config.data.reader
        )
    return config, examples


@torch.no_grad()
def _encode(bundle: Bundle, sample: Sample) -> Tokens:
    """Shows how much the encoder shortens an input."""
    tokens: Tokens = bundle.network.eval().encoder(Batch.of([sample]))
    bundle.network.train()
    return tokens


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
