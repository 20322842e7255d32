"""The model before its first update: fresh, or with the parts that an init checkpoint can give."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import torch

from haltwise.config.schema import Config
from haltwise.data.datasets import Sources, source_of
from haltwise.data.problems import for_each
from haltwise.halting.rollouts import unroll
from haltwise.inference.assembly import assemble, build_modality
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.samples import Batch, Sample
from haltwise.interfaces.task import Task
from haltwise.registry.registry import Registry
from haltwise.training.folding import Folding, start_folding
from haltwise.training.init_checkpoint import InitCheckpoint, inherit, init_for_encoder, with_encoder_of
from haltwise_runtime.errors import HaltwiseError, diverted_notices, notice
from haltwise_runtime.examples import Example, located
from haltwise_runtime.pairs import has_passages
from haltwise_runtime.samples import check_values

_PROBED_SAMPLES = 9
_FOLD_SAMPLES, _POOLED_SAMPLES, _TOKEN_SAMPLES = 16, 32, 8


@final
@dataclass(frozen=True)
class Start:
    loaded: LoadedModel
    inherited: tuple[str, ...]  # The parts whose weights came from another model.
    folding: Folding | None = None


def start(
    config: Config,
    registry: Registry,
    task: Task,
    examples: Sequence[Example],
    inits: Sequence[InitCheckpoint],
    stream: str,
    states: Mapping[str, Any] | None,
) -> Start:
    """`states` is what the modality and the task learned, if they have been fitted before."""
    init = init_for_encoder(inits, config, stream)
    if init is not None:
        (modality := build_modality(taken := with_encoder_of(init, config), registry)).restore(init.states["modality"])
        usual = usual_sample(modality, examples[: 2 * _PROBED_SAMPLES])
        # A pretrained encoder is never given up over bad inputs, which are reported later.
        fits = init.source or (usual and init.channels in (None, usual.channels))
        config, init = (taken, init) if fits else (config, None)
    fitted = states or (init and init.states)
    learned = fitted["modality"] if fitted else _fit_modality(build_modality(config, registry), examples)
    task_state, keeps_head = _task_state(config, task, examples, init)
    core_source = init or max(inits, key=lambda each: each.config.task.name == config.task.name, default=None)
    config = _with_frozen_parts(config, has_pretrained_encoder=bool(init and init.source))
    folding = None
    if config.fold.blocks is not None:
        if init is None:
            raise HaltwiseError("fold.blocks needs --init, with a model of this modality whose stack is to be folded.")
        config, folding = start_folding(config, init.load(registry), _some_samples(modality, examples, _FOLD_SAMPLES))
    torch.manual_seed(config.seed)
    task_state = states["task"] if states else task_state
    loaded = assemble(config, registry, {"modality": as_saved(learned, "modality"), "task": task_state})
    inherited = _parts_to_take(loaded, core_source, has_encoder=bool(init), has_head=keeps_head) if core_source else ()
    if fresh := [part for part in config.freeze if part not in inherited and loaded.network.part(part)]:
        why = (
            f"that of {core_source.name} does not fit this modality, task or settings"
            if core_source
            else "there is no --init"
        )
        raise HaltwiseError(f"the {fresh[0]} would be frozen with random weights, because {why}.")
    if core_source is not None:
        _check_init(config, core_source, has_encoder=init is not None)
        inherit(loaded, core_source, [part for part in inherited if not (folding and part == "core")])
        if init and init.source:
            source = {"model": init.source["model"], "has_head": keeps_head and init.source["has_head"]}
            loaded = replace(loaded, source=source)
    if folding is not None:
        folding.fill(loaded.network.core)
    if init is None:
        loaded.network.encoder.fetch()
    if loaded.network.core.exits.are_untrained:
        _standardise_exits(loaded, examples)
    return Start(loaded, inherited, folding)


def _check_init(config: Config, core_source: InitCheckpoint, *, has_encoder: bool) -> None:
    theirs = core_source.config
    is_cut_short = theirs.core.schedule and config.core.max_steps < theirs.core.max_steps
    if is_cut_short and {"core", "head"} <= set(config.freeze):
        raise HaltwiseError(
            f"the frozen head reads step {theirs.core.max_steps}, so core.max_steps cannot be lower. "
            f"Leave it out, and afterwards run --steps {config.core.max_steps}."
        )
    if core_source.source and not has_encoder:
        notice(
            f"{core_source.name} is a model of {theirs.modality.name} alone, and this data is not. "
            "Only its core is taken, and the encoder starts untrained."
        )


@torch.no_grad()
def _standardise_exits(loaded: LoadedModel, examples: Sequence[Example]) -> None:
    network, is_pooled = loaded.network.eval(), loaded.config.core.exits == "pooled"
    if samples := _some_samples(loaded.modality, examples, _POOLED_SAMPLES if is_pooled else _TOKEN_SAMPLES):
        readouts = unroll(network, network.encoder(Batch.of(samples)), None, torch.ones(len(samples)))
        network.core.exits.standardise(
            each.pooled() if is_pooled else each.values[~each.is_padding] for each in readouts
        )


def _some_samples(modality: Modality, examples: Sequence[Example], count: int) -> list[Sample]:
    """From all over the data, which may be sorted by label. Bad inputs are reported later."""
    spread = examples[:: max(1, len(examples) // count)][:count]
    samples = [sample for each in spread if (sample := usual_sample(modality, [each]))]
    return [each for each in samples if each.channels == samples[0].channels]


def _task_state(
    config: Config, task: Task, examples: Sequence[Example], init: InitCheckpoint | None
) -> tuple[Any, bool]:
    """Also whether the head of `init` answers the same question. One that is frozen is kept, with its own labels."""
    if init is None or (init.config.task.name, init.config.core.pooling) != (config.task.name, config.core.pooling):
        return as_saved(task.fit(examples), "task"), False
    if "head" in config.freeze or config.data.labels == "model":
        return init.states["task"], True
    ours = as_saved(task.fit(examples), "task")
    adopted = task.adopt(ours, init.states["task"])
    return (ours, False) if adopted is None else (adopted, True)


def _with_frozen_parts(config: Config, *, has_pretrained_encoder: bool) -> Config:
    """With "backbone" spelt out."""
    backbone = ("encoder", "core") if has_pretrained_encoder else ("core",)
    parts = (part for each in config.freeze for part in (backbone if each == "backbone" else [each]))
    return config.model_copy(update={"freeze": tuple(dict.fromkeys(parts))})


def _parts_to_take(loaded: LoadedModel, init: InitCheckpoint, *, has_encoder: bool, has_head: bool) -> tuple[str, ...]:
    ours, theirs = loaded.config.core, init.config.core
    is_pooled_alike = ours.pooling == theirs.pooling
    has_exits = ours.exits != "none" and (ours.exits, ours.exit_ratio) == (theirs.exits, theirs.exit_ratio)
    takes = {
        "encoder": has_encoder,
        "core": True,
        "exits": has_exits
        and is_pooled_alike
        and ours.max_steps + ours.last_exit <= theirs.max_steps + theirs.last_exit,
        "gate": is_pooled_alike and (init.has_gate or init.source is None),
        "head": has_head,
    }
    return tuple(part for part, is_taken in takes.items() if is_taken)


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


def usual_sample(modality: Modality, examples: Sequence[Example]) -> Sample | None:
    """One with the channels that most of the first few have, so that an odd first file is not taken for the rule."""
    samples = []
    for example in examples:
        source = source_of(example)
        try:
            with located(example.where), diverted_notices():
                sample = next(modality.read_windows(source)) if has_passages(source) else modality.read(source)
                check_values(sample, None)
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
