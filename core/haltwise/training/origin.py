"""Starting from another model: its core always, and its encoder and head where they fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from haltwise.config.layers import Layers
from haltwise.config.schema import Component, Config
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.folder import read_descriptions, read_weights
from haltwise.errors import HaltwiseError
from haltwise.extension.options import parse_options
from haltwise.model.gate import HEAD_LAYERS

_SHAPE = ("dim", "heads", "mlp_ratio", "rotary", "schedule")  # The other core settings change no weight's meaning.


@final
@dataclass(frozen=True)
class Donor:
    """One stream of the model that training starts from. Reading it needs none of its plugins."""

    folder: Path
    stream: str
    config: Config
    states: Mapping[str, Any]
    channels: tuple[int, ...] | None


def read_donors(folder: Path) -> list[Donor]:
    return [
        Donor(
            folder,
            stream,
            parse_options(Config, each["config"]),
            {"modality": each["modality"], "task": each["task"]},
            None if each.get("channels") is None else tuple(each["channels"]),
        )
        for stream, each in read_descriptions(folder).items()
    ]


def with_core_of(donor: Donor, layers: Layers) -> Layers:
    """The donor's shape takes the place of a config's, but an override that contradicts it is a mistake."""
    core = donor.config.model_dump(mode="json")["core"]
    for key, value in layers.layers[-1].get("core", {}).items():
        if key in _SHAPE and value != core[key]:
            raise HaltwiseError(f"core.{key} is {value}, but the core of {donor.folder} has {core[key]}. Leave it out.")
    block = {"name": "transformer", **donor.config.block.model_dump(exclude_none=True)}
    if layers.layers[-1].get("block", {}).get("name") not in (None, block["name"]):
        raise HaltwiseError(f"the core of {donor.folder} has the block {block['name']!r}. Leave `block` out.")
    shape = {key: core[key] for key in _SHAPE} | {"locality": 0.0}
    return Layers(({"core": core}, *layers.layers, {"core": shape, "block": block}))


def encoder_donor(donors: Sequence[Donor], config: Config, stream: str) -> Donor | None:
    """One whose modality and encoder agree with every setting that the config makes."""

    def agrees(ours: Component, theirs: Component) -> bool:
        given = ours.model_dump(mode="json", exclude_unset=True)
        return all(
            theirs.model_dump().get(key) == value for key, value in given.items() if (key, value) != ("name", None)
        )

    def fits(theirs: Config) -> bool:
        pairs: list[tuple[Any, Any]] = [(config, theirs)]
        pairs += [(part, theirs.parts.get(name)) for name, part in config.parts.items()]
        return list(config.parts) == list(theirs.parts) and all(
            agrees(ours.modality, other.modality) and agrees(ours.encoder, other.encoder) for ours, other in pairs
        )

    fitting = [each for each in donors if fits(each.config)]
    return max(
        fitting, key=lambda each: (each.stream == stream, each.config.task.name == config.task.name), default=None
    )


def keeps_head(donor: Donor | None, config: Config, state: Mapping[str, Any]) -> bool:
    """If it answers the same question. A head that is frozen is kept in any case, with its own labels."""
    if donor is None or donor.config.task.name != config.task.name:
        return False
    theirs = donor.states["task"]
    return "head" in config.freeze or state == theirs or ("labels" in state and state["labels"] == theirs.get("labels"))


def inherit(bundle: Bundle, donor: Donor, parts: Sequence[str]) -> None:
    """Copy the weights of these parts of the network."""
    is_same_task = donor.config.task.name == bundle.config.task.name
    wanted = {
        name: tensor
        for name, tensor in bundle.network.state_dict().items()
        if name.partition(".")[0] in parts and (is_same_task or name.split(".")[1] not in HEAD_LAYERS)
    }
    theirs = read_weights(donor.folder, donor.stream)
    for name, tensor in wanted.items():
        if name not in theirs or theirs[name].shape != tensor.shape:
            raise HaltwiseError(f"{donor.folder} has no {name} of shape {tuple(tensor.shape)}. Use its own settings.")
        tensor.copy_(theirs[name])
