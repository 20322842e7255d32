"""Everything before the first update: from a config and data to a fresh model and checked splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import final

import torch

from haltwise.config.layers import ALONE, Layers
from haltwise.config.schema import Config
from haltwise.data.cache import SampleCache
from haltwise.data.discovery import DataSource
from haltwise.data.problems import reporting
from haltwise.data.samples import Batch, Sample
from haltwise.data.splits import Record, make_splits, seen_in
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle, build, build_modality, with_names
from haltwise.deploy.depths import Depth
from haltwise.deploy.folder import read_record
from haltwise.errors import HaltwiseError, describe
from haltwise.extension.objective import Objective
from haltwise.extension.options import parse_options
from haltwise.extension.registry import Registry
from haltwise.extension.task import Task
from haltwise.model.tokens import Tokens
from haltwise.training.basis import Basis, digest_of, settings_of
from haltwise.training.folding import Folding
from haltwise.training.origin import Donor, with_task_of
from haltwise.training.recognition import recognise
from haltwise.training.starting import start, usual_sample
from haltwise.training.unlabelled import labelled_by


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
    basis: Basis
    inherited: tuple[str, ...] = ()  # The parts whose weights came from another model.
    folding: Folding | None = None

    @property
    def pretrained(self) -> set[torch.Tensor]:
        """The weights that another library's training made, which a usual learning rate would ruin."""
        network, core = self.bundle.network, self.bundle.config.core
        # A pretrained core that serves another modality has no source, but still has its exits.
        slow = {"encoder", "core", "head"} if self.bundle.source else {"core"} if core.exits != "none" else set()
        parts = slow.intersection(self.inherited)
        return {*network.encoder.pretrained(), *(weight for part in parts for weight in network.part(part))}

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
    layers: Layers,
    data: DataSource,
    registry: Registry,
    donors: Sequence[Donor] = (),
    stream: str = ALONE,
    like: Basis | None = None,
) -> Prepared:
    """With `like`, the data and the settings must be the ones that it was made from."""
    own = next((each for each in donors if each.stream == stream), donors[0] if donors else None)
    with reporting():
        return _prepare(layers if own is None else with_task_of(own, layers), data, registry, donors, stream, like)


def _prepare(
    layers: Layers, data: DataSource, registry: Registry, donors: Sequence[Donor], stream: str, like: Basis | None
) -> Prepared:
    """Each stage goes on without the examples that failed in the one before, to find the rest of the problems."""
    for requirement in layers.resolve().requires:
        registry.require(requirement)
    choose_objective(layers.resolve(), registry)  # A mistake here should not wait for the data.
    if layers.resolve().data.labels == "model":
        config, examples = labelled_by(donors, stream, layers, data, registry)
    else:
        config, examples = recognise(layers, data, registry)
    config, objective = choose_objective(config, registry)
    build_modality(config, registry)  # Nor should one in its options.
    task: Task = build(registry, "task", config.task)
    splits, record = make_splits(examples, config.data, task.strata)
    if donors:
        theirs = [read_record(each.folder, each.stream) for each in donors]
        seen = {key for each in theirs for key in seen_in(each)}
        record = {**record, "inherited": sorted(seen - {*record["train"], *record["validation"]})} if seen else record
    digest = digest_of(splits, record)
    if like is not None:
        like.check_data(digest, config)
    first = start(config, registry, task, splits["train"], donors, stream, like and like.states)

    bundle, cache = first.bundle, SampleCache.of(config.data)
    basis = Basis(settings_of(bundle.config), digest, bundle.states)
    if like is not None:
        like.check_settings(basis.settings)
    usual = usual_sample(bundle.modality, splits["train"])
    bundle.channels, stride = (None, None) if usual is None else (usual.channels, _encode(bundle, usual).stride)
    checked = partial(SampleStore, modality=bundle.modality, task=bundle.task, stride=stride, channels=bundle.channels)
    validation = checked(splits["validation"], cache=cache)
    train = checked(splits["train"], cache=cache, is_for_training=True)
    test = checked(splits["test"])  # Checked now, though never used in training.
    if not len(train):
        raise HaltwiseError("every training example was left out, for the reasons in the notices.")
    longest = max(train.lengths)
    places_a_token = longest / _encode(bundle, train.whole(train.lengths.index(longest))).values.shape[1]
    return Prepared(
        bundle, objective, train, validation, test, record, places_a_token, basis, first.inherited, first.folding
    )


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
