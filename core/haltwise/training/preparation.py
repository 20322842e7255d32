"""Everything before the first update: from a config and data to a fresh model and checked splits."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, final

import numpy as np
import torch

from haltwise.config.layers import ALONE, Layers
from haltwise.config.schema import Config
from haltwise.data.datasets import Sources, source_of
from haltwise.data.discovery import DataSource
from haltwise.data.examples import Example, located
from haltwise.data.problems import for_each, reporting
from haltwise.data.samples import Batch, Sample, check_values
from haltwise.data.splits import Record, make_splits
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle, assemble, build, build_modality, with_names
from haltwise.deploy.folder import read_record
from haltwise.deploy.inference import Depth
from haltwise.errors import HaltwiseError, describe, diverted_notices
from haltwise.extension.modality import Modality
from haltwise.extension.objective import Objective
from haltwise.extension.options import parse_options
from haltwise.extension.registry import Registry
from haltwise.extension.task import Task
from haltwise.model.tokens import Tokens
from haltwise.training.origin import Donor, encoder_donor, inherit, keeps_head
from haltwise.training.recognition import recognise

_PROBED_SAMPLES = 9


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
    inherited: tuple[str, ...] = ()  # The parts whose weights came from another model.

    @property
    def halts(self) -> bool:
        return self.objective.trains_gate or not self.bundle.network.stop_rule.needs_gate

    @property
    def watched_depth(self) -> Depth:
        """How validation runs during training. The threshold that ships is chosen afterwards."""
        config = self.bundle.config
        threshold = self.objective.usual_threshold if config.halting.threshold is None else config.halting.threshold
        return Depth(config.core.max_steps, threshold if self.halts else None)


def prepare(
    layers: Layers, data: DataSource, registry: Registry, donors: Sequence[Donor] = (), stream: str = ALONE
) -> Prepared:
    with reporting():
        return _prepare(layers, data, registry, donors, stream)


def _prepare(layers: Layers, data: DataSource, registry: Registry, donors: Sequence[Donor], stream: str) -> Prepared:
    """Each stage goes on without the examples that failed in the one before, to find the rest of the problems."""
    for requirement in layers.resolve().requires:
        registry.require(requirement)
    choose_objective(layers.resolve(), registry)  # A mistake here should not wait for the data.
    config, examples = recognise(layers, data, registry)
    config, objective = choose_objective(config, registry)
    build_modality(config, registry)  # Nor should one in its options.
    task: Task = build(registry, "task", config.task)
    splits, record = make_splits(examples, config.data, task.strata)
    if donors:
        theirs = [read_record(each.folder, each.stream) for each in donors]
        seen = {key for each in theirs for name in ("train", "validation", "inherited") for key in each.get(name, ())}
        record = {**record, "inherited": sorted(seen - {*record["train"], *record["validation"]})}
    bundle, inherited = _start(config, registry, task, splits["train"], donors, stream)

    usual = _usual_sample(bundle.modality, splits["train"])
    bundle.channels, stride = (None, None) if usual is None else (usual.channels, _encode(bundle, usual).stride)
    checked = partial(SampleStore, modality=bundle.modality, task=bundle.task, stride=stride, channels=bundle.channels)
    validation = checked(splits["validation"], budget_bytes=config.data.cache_mb << 20)
    train = checked(splits["train"], budget_bytes=validation.free_bytes, is_for_training=True)
    test = checked(splits["test"], budget_bytes=0)  # Checked now, though never used in training.
    if not len(train):
        raise HaltwiseError("every training example was left out, for the reasons in the notices.")
    longest = max(train.lengths)
    places_a_token = longest / _encode(bundle, train.whole(train.lengths.index(longest))).values.shape[1]
    return Prepared(bundle, objective, train, validation, test, record, places_a_token, inherited)


def _start(
    config: Config, registry: Registry, task: Task, examples: Sequence[Example], donors: Sequence[Donor], stream: str
) -> tuple[Bundle, tuple[str, ...]]:
    """The model before its first update, and which of its parts are inherited."""
    donor = encoder_donor(donors, config, stream)
    if donor is not None:
        taken = config.model_copy(update={key: getattr(donor.config, key) for key in ("modality", "encoder", "parts")})
        (modality := build_modality(taken, registry)).restore(donor.states["modality"])
        usual = _usual_sample(modality, examples[: 2 * _PROBED_SAMPLES])
        config, donor = (taken, donor) if usual and donor.channels in (None, usual.channels) else (config, None)
    learned = donor.states["modality"] if donor else _fit_modality(build_modality(config, registry), examples)
    states = {"modality": as_saved(learned, "modality"), "task": as_saved(task.fit(examples), "task")}
    inherited: tuple[str, ...] = ("encoder", "core", "gate") if donor else ("core", "gate") if donors else ()
    if donor and keeps_head(donor, config, states["task"]):
        inherited, states["task"] = (
            (*inherited, "head"),
            donor.states["task"] if "head" in config.freeze else states["task"],
        )
    if fresh := [part for part in config.freeze if part not in inherited]:
        why = (
            f"that of {donors[0].folder} does not fit this modality, task or settings"
            if donors
            else "there is no --init"
        )
        raise HaltwiseError(f"the {fresh[0]} would be frozen with random weights, because {why}.")
    torch.manual_seed(config.seed)
    bundle = assemble(config, registry, states)
    if donors:
        inherit(bundle, donor or max(donors, key=lambda each: each.config.task.name == config.task.name), inherited)
    return bundle, inherited


def choose_objective(config: Config, registry: Registry) -> tuple[Config, Objective]:
    """Also the config, with the objective's options and its stop rule written out."""
    cls = registry.find("objective", config.halting.objective).load()
    objective: Objective = cls(parse_options(cls.Options, config.halting.options, "halting.options"))
    config = with_names(config, {"stop_rule": objective.default_stop_rule})
    needs_gate = build(registry, "stop_rule", config.stop_rule).needs_gate
    if config.halting.threshold is not None and needs_gate and not objective.trains_gate:
        raise HaltwiseError(f"halting.threshold is set, but the objective {config.halting.objective!r} never halts.")
    weight = objective.default_weight if config.halting.weight is None else config.halting.weight
    if (target := config.halting.target_steps) is not None:
        if not config.core.min_steps <= target <= config.core.max_steps:
            raise HaltwiseError(
                f"halting.target_steps is {target:g}; it must lie from core.min_steps to core.max_steps."
            )
        if needs_gate and not objective.trains_gate:
            raise HaltwiseError(
                f"halting.target_steps is set, but the objective {config.halting.objective!r} never halts."
            )
        if not weight:
            raise HaltwiseError("halting.target_steps multiplies halting.weight, which therefore cannot be 0.")
    halting = config.halting.model_copy(update={"options": objective.options.model_dump(mode="json"), "weight": weight})
    return config.model_copy(update={"halting": halting}), objective


def as_saved(state: Any, kind: str) -> Any:
    """Through JSON, so that training sees exactly what a loaded model will."""
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise HaltwiseError(
            f"what the {kind}'s fit returns is saved as JSON, but: {error}. Convert arrays and tensors with .tolist()."
        ) from error


def _fit_modality(modality: Modality, examples: Sequence[Example]) -> Any:
    try:
        return modality.fit(Sources(examples))
    except HaltwiseError:  # Fitting stops at its first bad input.
        sound = for_each(examples, lambda each: _try_fitting(modality, each), "Checking the data")
        if not sound:
            raise
        return modality.fit(Sources([example for example, _ in sound]))


def _try_fitting(modality: Modality, example: Example) -> None:
    """Decoding finds a bad file faster. A modality that decodes nothing apart is fitted on the one input."""
    source = source_of(example)
    if modality.decode(source) is source and not isinstance(source, str):
        modality.fit([source])


def _usual_sample(modality: Modality, examples: Sequence[Example]) -> Sample | None:
    """One with the channels that most of the first few have, so that an odd first file is not taken for the rule."""
    samples = []
    for example in examples:
        source = source_of(example)
        try:
            with located(example.where), diverted_notices():
                check_values(sample := modality.read(source), None)
        except HaltwiseError:
            continue  # It is reported with the others.
        except TypeError as error:
            if isinstance(source, np.ndarray | torch.Tensor):
                error.add_note("which is an array, not a path; haltwise.read_array takes both")
            raise
        samples.append(sample)
        if len(samples) == _PROBED_SAMPLES:
            break
    counts = Counter(sample.channels for sample in samples)
    return max(samples, key=lambda sample: counts[sample.channels], default=None)


@torch.no_grad()
def _encode(bundle: Bundle, sample: Sample) -> Tokens:
    """Shows how much the encoder shortens an input."""
    encoder = bundle.config.encoder
    try:
        tokens = bundle.network.eval().encoder(Batch.of([sample]))
    except (RuntimeError, IndexError) as error:
        settings = " ".join(f"encoder.{name}={value}" for name, value in encoder.options.items())
        raise HaltwiseError(
            f"the encoder {encoder.name!r} fails on values of shape {tuple(sample.values.shape)}: {describe(error)}. "
            + (f"Check its settings: {settings}." if settings else "`haltwise plugins check` may tell more.")
        ) from error
    if not isinstance(tokens, Tokens):
        raise HaltwiseError(
            f"the encoder {encoder.name!r} must return batch.tokens(...), not a {type(tokens).__name__}."
        )
    bundle.network.train()
    return tokens
