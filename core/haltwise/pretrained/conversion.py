"""From a pretrained model of another library to a model folder."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from haltwise.config.layers import ALONE
from haltwise.config.schema import Config
from haltwise.inference.assembly import assemble, build
from haltwise.inference.folder import check_destination, fill, write_folder
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model
from haltwise.interfaces.samples import Batch
from haltwise.outputs import claiming
from haltwise.pretrained.family import Conversion, Family, Outputs
from haltwise.pretrained.hub import Pretrained
from haltwise.registry.hooks import summary
from haltwise.registry.registry import Plugins, Registry
from haltwise_runtime.architecture import letters
from haltwise_runtime.calibration import Calibration, PolicyConfig
from haltwise_runtime.description import DESCRIPTION
from haltwise_runtime.errors import HaltwiseError, describe, diverted_notices, notice
from haltwise_runtime.examples import located
from haltwise_runtime.options import parse_options
from haltwise_runtime.writing.stack import Target

_CHECKED_INPUTS = 3
_TOLERANCE = 1e-3  # Rounding gives under 1e-4, and a layer that is mapped wrongly far more.
_FORCED_IDS = (3, 141, 59, 26, 53, 58, 97, 93)
_LEAST_LOG = -60.0  # Much smaller probabilities underflow.


def convert(
    model: str | os.PathLike[str], out: str | os.PathLike[str], *, overwrite: bool = False, plugins: Plugins = ()
) -> Model:
    """Save a pretrained model, given by its name on the Hugging Face Hub or in timm, or by its folder, as one of ours.

    A name may end in `@` and a revision on the Hub.
    It is first run beside the original, and refused if they differ. It halts only once it has been trained.
    """
    folder = Path(out).expanduser()
    check_destination(folder, overwrite=overwrite)
    check_not_original(model, folder)
    return convert_with(os.fspath(model), folder, Registry(plugins))


def check_not_original(model: str | os.PathLike[str], folder: Path) -> None:
    if folder.exists() and Path(model).expanduser().resolve() == folder.resolve():
        raise HaltwiseError(f"{folder} holds the original, whose weights would be overwritten. Choose another --out.")


def convert_with(name: str, folder: Path, registry: Registry, *, is_for_training: bool = False) -> Model:
    loaded = converted(name, registry, is_for_training=is_for_training)
    with claiming(folder):
        write_folder(folder, {ALONE: loaded}, {ALONE: {"train": [], "validation": []}})
    return Model({ALONE: loaded}, folder)


def converted(name: str, registry: Registry, *, is_for_training: bool = False) -> LoadedModel:
    family = find_family(name, registry)
    with located(f"{name} cannot be converted"), torch.random.fork_rng(devices=[]):
        try:
            loaded = _assemble(conversion := family.convert(), registry)
        except KeyError as error:
            raise HaltwiseError(f"it lacks {error}, so it is damaged or an unusual variant.") from error
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            raise HaltwiseError(f"it is damaged or an unusual variant: {describe(error)}") from error
        if left_out := " and ".join(conversion.left_out):
            if not is_for_training:
                raise HaltwiseError(f"its answers need its {left_out}. To train without that, give it as --init.")
            notice(f"{name} is taken without its {left_out}, so its answers are not the original's.")
        source = {"model": family.pretrained.reference, "has_head": bool(conversion.head)}
        error_found = _check(replace(loaded, source=source), family, conversion.labels)
    return replace(loaded, source={**source, "error": error_found})


def find_family(name: str, registry: Registry) -> Family:
    if (Path(name).expanduser() / DESCRIPTION).is_file():
        raise HaltwiseError(f"{name} is already a haltwise model.")
    families = sorted(registry.load_all("family").values(), key=lambda each: each._gives_way)
    short, at, revision = name.partition("@")
    if "/" not in short and not Path(name).expanduser().exists():
        name = next(filter(None, (each.repository(short) for each in families)), short) + at + revision
    pretrained = Pretrained(name)
    for cls in families:
        if cls.recognises(pretrained):
            family: Family = cls(pretrained)
            return family
    kind = pretrained.config.get("model_type") or pretrained.config.get("architecture") or "unknown"
    listed = "".join(f"\n  {summary(each)}" for each in families)
    raise HaltwiseError(f"{name} is of the kind {str(kind)[:60]!r}, which cannot be converted. These can:{listed}")


def original(loaded: LoadedModel, family: Family | None = None) -> Callable[[Sequence[Any]], Outputs]:
    """The model that this one was converted from, in its own library, on the same device and in the same precision."""
    assert loaded.source is not None
    family = family or find_family(loaded.source["model"], loaded.registry)
    run = family.original(loaded.modality, loaded.device, with_head=loaded.source["has_head"])

    @torch.inference_mode()
    def answer(decoded: Sequence[Any]) -> Outputs:
        with torch.autocast(loaded.device.type, loaded.autocast, enabled=loaded.autocast is not None):
            outputs = run(decoded)
        outputs.states[-1].flatten()[0].item()  # Waits for an accelerator.
        return outputs

    return answer


def _assemble(conversion: Conversion, registry: Registry) -> LoadedModel:
    core = {
        "rotary": False,
        "pinned": True,
        "exits": "auto",
        "schedule": letters(len(conversion.blocks)),
        **conversion.settings["core"],
    }
    config = parse_options(Config, {**conversion.settings, "core": core})
    task = conversion.task_state or build(registry, "task", config.task).named(conversion.labels)
    loaded = assemble(config, registry, {"modality": conversion.state, "task": task})
    network = loaded.network.eval()
    parts: dict[str, Mapping[str, Tensor]] = {
        "encoder": conversion.encoder,
        "core.block": conversion.blocks[0],
        **{f"core.other_blocks.{index}": each for index, each in enumerate(conversion.blocks[1:])},
        "core.read_out": conversion.read_out,
        "head": conversion.head,
    }
    weights = {f"{part}.{name}": weight for part, each in parts.items() for name, weight in each.items()}
    fresh = {
        name: each for name, each in network.distinct_weights().items() if name.startswith(("gate.", "core.exits."))
    }
    step = {"core.step_embedding.project.weight": torch.zeros_like(network.core.step_embedding.project.weight)}
    if not fill(network, {**fresh, **step, **weights}):
        raise HaltwiseError("its weights do not have the shapes that its config.json gives.")
    validation = {"max_drop": config.halting.max_drop, "fixed_steps": config.core.max_steps}
    policy = parse_options(PolicyConfig, conversion.policy)
    halting: Any = {"threshold": policy.threshold, "policy": policy.changed(threshold=None)}
    return replace(loaded, calibration=Calibration(**halting, has_gate=False, validation=validation))


@torch.inference_mode()
def _check(loaded: LoadedModel, family: Family, labels: Sequence[str]) -> float:
    """The largest relative error of our padded batch, against the original on each input alone."""
    modality, network, head, errors = loaded.modality, loaded.network, loaded.network.head, []
    theirs = family.original(modality, loaded.device, with_head=False) if head._is_decoder else original(loaded, family)
    with diverted_notices():
        sources = [modality.decode(each) for each in modality.toy_sources()[:_CHECKED_INPUTS]]
        batch = Batch.of([modality.read(each) for each in sources])
        readout = network.core(network.encoder(batch))
        output, answers = head(readout), [dict[str, Any]()] * len(sources)
        if head._is_decoder:  # What it writes about made-up inputs may be endless, so it is given its tokens.
            ours = head.loss(output, [Target(_FORCED_IDS)] * len(sources))
            errors.append(("decoder", float((ours / family._losses(sources, _FORCED_IDS) - 1).abs().max())))
        else:
            answers = loaded.task.decode(output, batch)
        for index, (source, answer) in enumerate(zip(sources, answers, strict=True)):
            outputs, ours = theirs([source]), readout.values[index, ~readout.is_padding[index]]
            (states,) = outputs.states
            gap = (ours - states).norm() if ours.shape == states.shape else math.inf
            errors.append(("result", float(gap / states.norm())))
            for each in outputs.answers:
                errors.append(("head", abs(each["score"] - answer["score"]) if "score" in each else 0))
                errors.append(("label", float("label" in each and each["label"] != answer["label"])))
            for scores in outputs.scores:
                found = head.beliefs(readout.pooled()[index] if head.is_pooled else ours) if labels else None
                own = output[index] if found is None else _log_probabilities(found, labels, outputs.labels)
                own = own[: len(scores)] if own.dim() == 2 else own  # By token, and so padded.
                gap = (own - scores.clamp(min=_LEAST_LOG)).abs().max() if own.shape == scores.shape else math.inf
                errors.append(("head", float(gap / scores.abs().max().clamp(1, -_LEAST_LOG))))
    for part, error in errors:
        if not error <= _TOLERANCE:
            raise HaltwiseError(f"it is an unusual variant: our {part} differs from its own by {error:.2g}.")
    return max(error for _, error in errors)


def _log_probabilities(beliefs: Tensor, ours: Sequence[str], theirs: Sequence[str]) -> Tensor:
    """Of each label, in their order. A head makes one choice among the labels, or says no or yes to each."""
    if sorted(ours) != sorted(theirs):
        raise HaltwiseError("it is an unusual variant: our labels differ from its own.")
    logs = (beliefs[..., 0, :] if beliefs.shape[-2] == 1 else beliefs[..., 1]).log().clamp(min=_LEAST_LOG)
    by_name, their_by_name = (torch.tensor(sorted(range(len(each)), key=each.__getitem__)) for each in (ours, theirs))
    return logs[..., by_name[their_by_name.argsort()]]
