"""Starting from another model: its core always, and its encoder and head where they fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, final

from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.inference.folder import read_descriptions, read_folder, read_weights
from haltwise.inference.loaded import LoadedModel
from haltwise.model.gate import HEAD_LAYERS
from haltwise.pretrained.conversion import convert_with
from haltwise.progress import say
from haltwise.registry.registry import Registry
from haltwise_runtime.description import DESCRIPTION
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.idling import PADDING_ALONE
from haltwise_runtime.options import Component, parse_options

# The other settings of a core change the meaning of no block's weights.
SHAPE = (
    "dim",
    "heads",
    "mlp_ratio",
    "rotary",
    "norm",
    "norm_eps",
    "activation",
    "layer_scale",
    "final_norm",
    "bias_reach",
    "schedule",
    "own_norms",
    "fillers",
    "step_embedding",
    "injection",
)


@final
@dataclass(frozen=True)
class InitCheckpoint:
    """One stream of the model that training starts from. Reading it needs none of its plugins."""

    name: str
    folder: Path
    stream: str
    config: Config
    states: Mapping[str, Any]
    channels: tuple[int, ...] | None
    has_gate: bool
    source: Mapping[str, Any] | None  # If it began as a pretrained model.

    def load(self, registry: Registry) -> LoadedModel:
        return read_folder(self.folder, registry, {}, self.stream)[self.stream]


@contextmanager
def init_checkpoints(given: object, registry: Registry) -> Iterator[list[InitCheckpoint]]:
    """The streams of a model folder, or of a pretrained model, which is converted for the time being."""
    if given is None:
        yield []
        return
    with TemporaryDirectory() as scratch:
        folder = Path(name := str(given)).expanduser()
        if not (folder / DESCRIPTION).exists() and (not folder.is_dir() or (folder / "config.json").exists()):
            say(f"Converting {name}")
            convert_with(name, folder := Path(scratch), registry, is_for_training=True)
        described = read_descriptions(folder)
        if any("onnx" in each for each in described.values()):
            raise HaltwiseError(f"{name} is an export, which cannot be trained. Give the model that it came from.")
        yield [
            InitCheckpoint(
                name,
                folder,
                stream,
                parse_options(Config, each["config"]),
                {"modality": each["modality"], "task": each["task"]},
                None if each.get("channels") is None else tuple(each["channels"]),
                each["stop_rule"].get("has_gate", True),
                each.get("source"),
            )
            for stream, each in described.items()
        ]


def with_core_of(init: InitCheckpoint, layers: Layers) -> Layers:
    """The init checkpoint's shape takes the place of a config's, but an override that contradicts it is a mistake.

    A lower `core.max_steps` keeps the first layers of a stack.
    """
    theirs = init.config.model_dump(mode="json")
    core, steps = theirs["core"], layers.given("core", "max_steps")
    if core["schedule"] and isinstance(steps, int):
        if steps > len(core["schedule"]):
            raise HaltwiseError(f"core.max_steps is {steps}, but {init.name} has {len(core['schedule'])} layers.")
        core["schedule"] = core["schedule"][:steps]
    for key, value in layers.overrides.get("core", {}).items():
        if key in SHAPE and value != core[key]:
            way_out = "To share blocks, set fold.blocks." if key == "schedule" else "Leave it out."
            raise HaltwiseError(f"core.{key} is {value}, but the core of {init.name} has {core[key]}. {way_out}")
    block = {"name": "transformer", **init.config.block.model_dump(exclude_none=True)}
    if layers.overrides.get("block", {}).get("name") not in (None, block["name"]):
        raise HaltwiseError(f"the core of {init.name} has the block {block['name']!r}. Leave `block` out.")
    core |= dict.fromkeys(("salience", "drift", "matching"), False)  # Fitted to weights that are about to change.
    core["last_exit"] &= steps in (None, theirs["core"]["max_steps"])
    if core["exits"] != "none":
        core["exits"] = "token" if layers.given("streams") else "auto"
    fixed = {key: core[key] for key in SHAPE} | {"locality": 0.0}
    if core["merged"]:  # Whisper learned without dropout, and under a tenth it hears nothing.
        fixed["dropout"] = layers.overrides.get("core", {}).get("dropout", core["dropout"])
    base = {"core": core, "optimizer": {"pretrained_lr": theirs["optimizer"]["pretrained_lr"]}}
    return layers.over(base).under({"core": fixed, "block": block})


def with_task_of(init: InitCheckpoint, layers: Layers, registry: Registry) -> Layers:
    """One stream's layers, over the init checkpoint's task if it is pretrained, or if they name none."""
    if init.config.core.merged:
        layers = _for_decoder(init, layers, registry)
    if init.source is None and layers.given("task", "name"):
        return layers
    return layers.over({"task": init.config.task.model_dump(), "data": {"batch_tokens": init.config.data.batch_tokens}})


def _for_decoder(init: InitCheckpoint, layers: Layers, registry: Registry) -> Layers:
    """Its task takes the place of one with the same kind of target. Any other has only its encoder's layers."""
    theirs = init.config.task
    name = layers.given("task", "name") or theirs.name
    asked, own = (registry.find("task", each or "").load() for each in (name, theirs.name))
    if asked.target_kind != own.target_kind:
        steps = layers.given("core", "min_steps")
        return layers.under({"core": {"merged": 0, "min_steps": 1 if steps == init.config.core.min_steps else steps}})
    if (objective := layers.given("halting", "objective")) not in (None, "fixed"):
        raise HaltwiseError(f"halting.objective is {objective}, but {init.name} has no gate to learn. Leave it out.")
    given, foreign = layers.given("task") or {}, asked.Options.model_fields.keys() - own.Options.model_fields.keys()
    for key in sorted(given.keys() & foreign):
        notice(f"task.{key} has no use under {init.name}, and is left out.")
    options = {key: each for key, each in given.items() if key not in {"name", *foreign}}
    halting = {"objective": "fixed", "threshold": layers.given("halting", "threshold") or PADDING_ALONE}
    return layers.under({"task": theirs.model_dump() | options, "halting": halting}).over(
        {"stop_rule": {"name": "idle"}}
    )


def as_known_to(settings: Mapping[str, Any], init: InitCheckpoint) -> InitCheckpoint:
    """For a run with these settings, a conversion leaves out the encoder's options that have been added since."""
    if init.source is None:
        return init
    known = {key: each for key, each in init.config.encoder.model_dump().items() if f"encoder.{key}" in settings}
    return replace(init, config=init.config.model_copy(update={"encoder": Component(**known)}))


def init_for_encoder(inits: Sequence[InitCheckpoint], config: Config, stream: str) -> InitCheckpoint | None:
    """A pretrained one of this modality, or one whose modality and encoder agree with every setting of the config."""

    def agrees(ours: Component, theirs: Component) -> bool:
        given, found = ours.model_dump(mode="json", exclude_unset=True), {"pairs": False} | theirs.model_dump()
        return all(found.get(key) == value for key, value in given.items() if (key, value) != ("name", None))

    def fits(init: InitCheckpoint) -> bool:
        theirs = init.config
        if init.source and not config.parts:
            return config.modality.name == theirs.modality.name
        pairs: list[tuple[Any, Any]] = [(config, theirs)]
        pairs += [(part, theirs.parts.get(name)) for name, part in config.parts.items()]
        return list(config.parts) == list(theirs.parts) and all(
            agrees(ours.modality, other.modality) and agrees(ours.encoder, other.encoder) for ours, other in pairs
        )

    return max(
        filter(fits, inits),
        key=lambda each: (each.stream == stream, each.config.task.name == config.task.name),
        default=None,
    )


def with_encoder_of(init: InitCheckpoint, config: Config) -> Config:
    """Its modality and encoder, with the config's settings on top. Those for another encoder are dropped."""
    theirs = init.config
    changes = config.encoder.options if config.encoder.name in (None, theirs.encoder.name) else {}
    modality = Component(**{**theirs.modality.model_dump(), **config.modality.options})
    encoder = Component(**{**theirs.encoder.model_dump(), **changes})
    return config.model_copy(update={"modality": modality, "encoder": encoder, "parts": theirs.parts})


def inherit(loaded: LoadedModel, init: InitCheckpoint, parts: Sequence[str]) -> None:
    """Copy the weights of these parts of the network."""
    network, is_same_task = loaded.network, init.config.task.name == loaded.config.task.name
    wanted = {weight for part in parts for weight in network.part(part)}
    names, theirs = network.distinct_weights(), read_weights(init.folder, init.stream)
    for name, tensor in network.state_dict(keep_vars=True).items():
        if name in names and tensor in wanted and (is_same_task or name.split(".")[1] not in HEAD_LAYERS):
            if name not in theirs or theirs[name].shape != tensor.shape:
                raise HaltwiseError(f"{init.name} has no {name} of shape {tuple(tensor.shape)}. Use its own settings.")
            names[name].copy_(theirs[name])
