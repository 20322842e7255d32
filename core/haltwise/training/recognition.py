"""Finds the examples, and the modality that reads them where the config names none."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence

from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource, find_examples, read_request
from haltwise.data.examples import Example
from haltwise.deploy.bundle import build
from haltwise.errors import HaltwiseError
from haltwise.extension.modality import Modality
from haltwise.extension.registry import Registry

_PROBED_EXAMPLES = 50


def recognise(layers: Layers, data: DataSource, registry: Registry) -> tuple[Config, list[Example]]:
    """Also the config, which may depend on the modality that the examples turn out to have."""
    config = layers.resolve()
    task = type(build(registry, "task", config.task))
    named = config.modality.name
    modalities = {named: registry.find("modality", named).load()} if named else registry.load_all("modality")
    examples = find_examples(data, read_request(config.data, task, modalities.values()), registry, config.data)
    name = named or _infer_modality(examples, modalities, registry)
    config = layers.resolve(name)
    if not named and isinstance(examples[0].source, os.PathLike):  # Only now can stray files be told from inputs.
        examples = find_examples(data, read_request(config.data, task, [modalities[name]]), registry, config.data)
    return config, examples


def _infer_modality(examples: Sequence[Example], modalities: Mapping[str, type[Modality]], registry: Registry) -> str:
    """Where several would do, one that the user passed by hand comes first, and a fallback last."""
    probed = examples[:: max(1, len(examples) // _PROBED_EXAMPLES)]
    sources = [source_of(example) for example in probed]
    votes = Counter(name for source in sources for name, cls in modalities.items() if cls.recognises(source))
    ranks = {
        name: (registry.find("modality", name).plugin.origin != "package", not modalities[name].is_fallback)
        for name, count in votes.items()
        if 2 * count > len(sources)
    }
    winners = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(winners) != 1:
        seen = (
            f"they could be {' or '.join(winners or votes)}" if votes else "no modality knows their type or file ending"
        )
        raise HaltwiseError(
            f"{probed[0].where}: cannot tell what these inputs are: {seen}. "
            f"Set modality=NAME to one of {', '.join(modalities)}."
        )
    return winners[0]
