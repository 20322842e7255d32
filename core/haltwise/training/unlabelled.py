"""Targets for inputs that have none: the answers of the model that training starts from."""

from collections.abc import Sequence
from dataclasses import replace

from haltwise.analysis.evaluation import run_depth
from haltwise.config.layers import Layers
from haltwise.config.schema import Config
from haltwise.data.discovery import DataSource
from haltwise.data.examples import Example
from haltwise.data.store import SampleStore
from haltwise.deploy.depths import Depth
from haltwise.deploy.devices import choose_device
from haltwise.deploy.folder import check_stream
from haltwise.deploy.predictor import Model, unlabelled_examples
from haltwise.errors import HaltwiseError
from haltwise.extension.registry import Registry
from haltwise.progress import say
from haltwise.training.origin import Donor


def labelled_by(
    donors: Sequence[Donor], stream: str, layers: Layers, data: DataSource, registry: Registry
) -> tuple[Config, list[Example]]:
    """At its full depth. Labels that the data may have are not read, and nor is its test split."""
    if not donors:
        raise HaltwiseError("these inputs are to be labelled by a model, so name one with --init.")
    named = {each.stream: each for each in donors}
    donor = donors[0] if len(donors) == 1 else named[check_stream(stream, named)]
    teacher, config = donor.load(registry), layers.resolve(donor.config.modality.name)
    if config.task.name != donor.config.task.name:
        raise HaltwiseError(f"{donor.name} answers the task {donor.config.task.name!r}, not {config.task.name!r}.")
    teacher.config = teacher.config.model_copy(update={"data": config.data})  # For the columns of this data.
    teacher.network.to(choose_device(None if config.trainer.accelerator != "cpu" else "cpu"))
    examples = unlabelled_examples(Model({donor.stream: teacher}, donor.folder), data)
    examples = [each for each in examples if each.split != "test"]
    store = SampleStore(examples, teacher.modality, teacher.task, channels=teacher.channels, is_labelled=False)
    say(f"Labelling {len(store):,} inputs with the answers of {donor.name}. Validation measures agreement with them.")
    outcomes = run_depth(teacher, store, Depth(teacher.config.core.max_steps), config.data.batch_size, "Labelling")
    pairs = zip(store.examples, outcomes, strict=True)
    config = config.model_copy(update={"parts": donor.config.parts})
    return config, [replace(example, target=teacher.task.as_target(outcome.answer)) for example, outcome in pairs]
