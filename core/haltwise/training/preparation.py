"""Everything before the first update: from a config and data to a fresh model and checked splits."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import final

import torch

from haltwise.config.layers import ALONE, Layers
from haltwise.config.schema import Config
from haltwise.data.cache import SampleCache
from haltwise.data.discovery import DataSource
from haltwise.data.problems import reporting
from haltwise.data.splits import Record, make_splits, seen_in
from haltwise.data.store import SampleStore
from haltwise.inference.assembly import build, build_modality, share, with_names
from haltwise.inference.folder import read_record
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.objective import Objective
from haltwise.interfaces.samples import Batch, Sample
from haltwise.interfaces.task import Task
from haltwise.model.tokens import Tokens
from haltwise.registry.registry import Registry
from haltwise.training.automatic import with_automatic_init
from haltwise.training.checkpoint import RunFingerprint, digest_of, settings_of
from haltwise.training.folding import Folding
from haltwise.training.init_checkpoint import InitCheckpoint, as_known_to, init_checkpoints, with_core_of, with_task_of
from haltwise.training.recognition import labelled_by, recognise
from haltwise.training.starting import start, usual_sample
from haltwise_runtime.errors import HaltwiseError, describe, suggest
from haltwise_runtime.examples import located
from haltwise_runtime.options import parse_options
from haltwise_runtime.policy import HaltingPolicy


@final
@dataclass(frozen=True)
class Prepared:
    loaded: LoadedModel
    objective: Objective
    train: SampleStore
    validation: SampleStore
    test: SampleStore
    record: Record
    places_a_token: float
    fingerprint: RunFingerprint
    inherited: tuple[str, ...] = ()  # The parts whose weights came from another model.
    folding: Folding | None = None
    given_task_options: Collection[str] = ()  # By the config, so that validation does not choose them.
    pretrained_hint: str | None = None  # What `--init auto` would have started from.

    @property
    def pretrained(self) -> set[torch.Tensor]:
        """The weights that another library's training made, which a usual learning rate would ruin."""
        network, core = self.loaded.network, self.loaded.config.core
        # A pretrained core that serves another modality has no source, but still has its exits.
        slow = {"encoder", "core", "head"} if self.loaded.source else {"core"} if core.exits != "none" else set()
        parts = slow.intersection(self.inherited)
        return {*network.encoder.pretrained(), *(weight for part in parts for weight in network.part(part))}

    @property
    def halts(self) -> bool:
        return self.objective.trains_gate or not self.loaded.network.stop_rule.needs_gate

    @property
    def watched_policy(self) -> HaltingPolicy:
        """How validation runs during training. The threshold that ships is chosen afterwards."""
        config = self.loaded.config
        threshold = self.objective.usual_threshold if config.halting.threshold is None else config.halting.threshold
        return self.loaded.halting.at(threshold if self.halts else None)


def prepare(
    layers: Layers,
    data: DataSource,
    registry: Registry,
    inits: Sequence[InitCheckpoint] = (),
    stream: str = ALONE,
    like: RunFingerprint | None = None,
    device: torch.device | None = None,
) -> Prepared:
    """With `like`, the data and the settings must be the ones that it was made from. A teacher runs on `device`."""
    own = next((each for each in inits if each.stream == stream), inits[0] if inits else None)
    with reporting():
        its_layers = layers if own is None else with_task_of(own, layers, registry)
        found = _prepare(its_layers, data, registry, inits, stream, like, device)
    modality = found.loaded.config.modality.name or ""
    hint = None if inits or stream else layers.given("auto", modality, "init")
    given = {**(layers.given("task") or {}), **(layers.given("by_modality", modality, "task") or {})}
    return replace(found, given_task_options=tuple(given), pretrained_hint=hint)


def _prepare(
    layers: Layers,
    data: DataSource,
    registry: Registry,
    inits: Sequence[InitCheckpoint],
    stream: str,
    like: RunFingerprint | None,
    device: torch.device | None,
) -> Prepared:
    """Each stage goes on without the examples that failed in the one before, to find the rest of the problems."""
    for requirement in layers.resolve().requires:
        registry.require(requirement)
    choose_objective(layers.resolve(), registry)  # A mistake here should not wait for the data.
    if layers.resolve().data.labels == "model":
        config, examples = labelled_by(inits, stream, layers, data, registry, device)
    else:
        finds_pairs = like is None or "modality.pairs" in like.settings  # A run of format 1 goes on with one text.
        config, examples = recognise(layers, data, registry, finds_pairs=finds_pairs)
    config, objective = choose_objective(config, registry)
    build_modality(config, registry)  # Nor should one in its options.
    task: Task = build(registry, "task", config.task)
    # A model's answers round differently on each machine, so nothing that must recur depends on them, as once it did.
    for has_targets in (False, True) if config.data.labels == "model" else (True,):
        splits, record = make_splits(
            examples, config.data, task.strata if has_targets else lambda all_: [""] * len(all_)
        )
        digest = digest_of(splits, record, has_targets=has_targets)
        if like is None or like.data == digest:
            break
    if inits:
        theirs = [read_record(each.folder, each.stream) for each in inits]
        seen = {key for each in theirs for key in seen_in(each)}
        record = {**record, "inherited": sorted(seen - {*record["train"], *record["validation"]})} if seen else record
    if like is not None:
        like.check_data(digest, config)
        inits = [as_known_to(like.settings, each) for each in inits]
    config = config.model_copy(update={"core": replace(config.core, pinned=_is_pinned(config, layers, like))})
    first = start(config, registry, task, splits["train"], inits, stream, like and like.states)

    loaded, cache = first.loaded, SampleCache.of(config.data)
    settings = settings_of(loaded.config)
    if like is not None:
        like.check_settings(settings)
        settings = {key: settings[key] for key in settings if key in like.settings}  # Or a finished run would look new.
    fingerprint = RunFingerprint(settings, digest, loaded.states)
    usual = usual_sample(loaded.modality, splits["train"])
    stride = None if usual is None else _encode(loaded, usual).stride
    loaded = replace(loaded, channels=None if usual is None else usual.channels)
    checked = partial(SampleStore, modality=loaded.modality, task=loaded.task, stride=stride, channels=loaded.channels)
    validation = checked(splits["validation"], cache=cache)
    train = checked(splits["train"], cache=cache, is_for_training=True)
    test = checked(splits["test"])  # Checked now, though never used in training.
    if not len(train):
        raise HaltwiseError("every training example was left out, for the reasons in the notices.")
    longest = max(train.lengths)
    places_a_token = longest / _encode(loaded, train.whole(train.lengths.index(longest))).values.shape[1]
    return Prepared(
        loaded, objective, train, validation, test, record, places_a_token, fingerprint, first.inherited, first.folding
    )


def _is_pinned(config: Config, layers: Layers, like: RunFingerprint | None) -> bool:
    """A run of format 1 goes on as it began. A new model that pools leading tokens pins them, unless told not to."""
    if like is not None and "core.pinned" not in like.settings:
        return False
    return config.core.pinned or (config.core.leading_tokens > 0 and layers.given("core", "pinned") is None)


def choose_objective(config: Config, registry: Registry) -> tuple[Config, Objective]:
    """Also the config, with the objective's options and its stop rule written out."""
    cls = registry.find("objective", config.halting.objective).load()
    objective: Objective = cls(parse_options(cls.Options, config.halting.options, "halting.options"))
    ranks = config.task.name and objective.trains_gate and registry.find("task", config.task.name).load()._ranks
    config = with_names(config, {"stop_rule": "outranked" if ranks else objective.default_stop_rule})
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
def _encode(loaded: LoadedModel, sample: Sample) -> Tokens:
    """Shows how much the encoder shortens an input."""
    encoder = loaded.config.encoder
    try:
        tokens = loaded.network.eval().encoder(Batch.of([sample]))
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
    loaded.network.train()
    return loaded.network._without_padding(Batch.of([sample]), tokens)


def prepare_streams(
    layers: Layers,
    data: DataSource,
    registry: Registry,
    like: Mapping[str, RunFingerprint] | None = None,
    device: torch.device | None = None,
) -> dict[str, Prepared]:
    sources, prepared = data_by_stream(layers.streams(), data), {}
    if like is not None and list(like) != list(sources):
        raise HaltwiseError(f"the run began with other streams: {', '.join(like) or 'a single one'}.")
    if ALONE not in sources and layers.given("fold", "blocks"):
        raise HaltwiseError("a joint model cannot be folded. Fold a model of one stream, and start from that.")
    if ALONE not in sources and any(each.given("halting", "choose_cap") for each in layers.streams().values()):
        raise HaltwiseError("the streams of a joint model share one cap, so leave halting.choose_cap out.")
    layers = with_automatic_init(layers, data, registry)
    with init_checkpoints(layers.given("init"), registry) as inits:
        streams = (with_core_of(inits[0], layers) if inits else layers).streams()
        for name, its_layers in streams.items():  # A mistake in the last should not wait for the data of the first.
            with located(f"streams.{name}") if name else nullcontext():
                its_layers.resolve()
        for name, its_layers in streams.items():
            with located(f"stream {name}") if name else nullcontext():
                its_like = like[name] if like else None
                prepared[name] = prepare(its_layers, sources[name], registry, inits, name, its_like, device)
    share(each.loaded for each in prepared.values())
    for loaded in (each.loaded for each in prepared.values()):
        for weight in (weight for part in loaded.config.freeze for weight in loaded.network.part(part)):
            weight.requires_grad_(False)
    for each in prepared.values():
        parts = ("encoder", "core", "exits", "head", *["gate"] * each.objective.trains_gate)
        if not any(weight.requires_grad for part in parts for weight in each.loaded.network.part(part)):
            raise HaltwiseError("everything is frozen, so there is nothing to train. Take a part out of `freeze`.")
    return prepared


def data_by_stream(streams: Collection[str], data: DataSource) -> Mapping[str, DataSource]:
    if ALONE in streams:
        return {ALONE: data}
    given = data if isinstance(data, Mapping) else {}
    if unknown := [name for name in given if name not in streams]:
        raise HaltwiseError(
            f"there is no stream {unknown[0]!r}. {suggest(unknown[0], streams, listed_as='The streams')}"
        )
    if missing := [name for name in streams if name not in given]:
        raise HaltwiseError(
            f"this config is joint, and has no data for {' or '.join(missing)}. Give --data NAME=PATH once for each "
            f"stream, or leave one out with streams.{missing[0]}=null."
        )
    return given
