"""`--init auto`: the pretrained model, and the settings for it, that a preset names for the data's modality."""

from pathlib import Path

from haltwise.config.layers import Layers
from haltwise.data.discovery import DataSource
from haltwise.data.problems import reporting
from haltwise.progress import say
from haltwise.registry.registry import Registry
from haltwise.training.recognition import recognise
from haltwise_runtime.description import DESCRIPTION
from haltwise_runtime.errors import HaltwiseError, diverted_notices

AUTO = "auto"


def with_automatic_init(layers: Layers, data: DataSource, registry: Registry) -> Layers:
    """A model folder that is called `auto` is still a model folder."""
    if layers.given("init") != AUTO or Path(AUTO, DESCRIPTION).exists():
        return layers
    if layers.given("streams") or layers.given("parts"):
        raise HaltwiseError(
            "--init auto is for one modality. For a joint or fused model, name the model to start from."
        )
    for requirement in layers.resolve().requires:
        registry.require(requirement)
    if (modality := layers.given("modality", "name")) is None:
        with diverted_notices(), reporting():  # The data is read again, under the settings that come of this.
            modality = recognise(layers, data, registry)[0].modality.name
    if (name := layers.given("auto", modality, "init")) is None:
        raise HaltwiseError(
            f"this config names no pretrained model for {modality}. Give --init a model's name, or leave it out. "
            "The presets classify, multilabel, tag, transcribe, detect and segment know of some."
        )
    say(f"--init auto: starting from {name}, with the preset's settings for it.")
    return layers.with_auto(modality, name)
