"""The rivals that are other models: a pretrained source, and models trained at one fixed depth."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltwise.config.layers import ALONE, Layers
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource
from haltwise.data.store import SampleStore
from haltwise.evaluation.scoring import interval, paired_interval
from haltwise.evaluation.timing import batches_of
from haltwise.inference.folder import read_folder, read_record
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model
from haltwise.pretrained.conversion import original
from haltwise.pretrained.family import Outputs
from haltwise.progress import tracked
from haltwise.training.init_checkpoint import SHAPE
from haltwise.training.process_group import ProcessGroup
from haltwise.training.run import TrainingRun
from haltwise_runtime.architecture import letters
from haltwise_runtime.description import DESCRIPTION
from haltwise_runtime.errors import HaltwiseError, diverted_notices, notice
from haltwise_runtime.policy import Outcome
from haltwise_runtime.predicting import BATCH_SIZE

Original = Callable[[Sequence[Any]], Outputs]


def load_source(loaded: LoadedModel) -> Original | None:
    try:
        return original(loaded) if loaded.source else None
    except HaltwiseError as error:
        notice(f"the row of the source is left out: {error}")
        return None


def source_quality(
    source: Original, loaded: LoadedModel, store: SampleStore, full: Sequence[Outcome]
) -> dict[str, Any]:
    """It has none unless its own head answers this task. Its time does not depend on its weights."""
    found: dict[int, Outcome] = {}
    unscored: dict[str, Any] = {"metrics": {}, "interval": None, "difference": None}
    if not (loaded.source and loaded.source["has_head"]):
        return unscored
    for batch in tracked(batches_of(store, range(len(store)), BATCH_SIZE), "Scoring the source"):
        with diverted_notices():
            answers = source([store.modality.decode(source_of(store.examples[index])) for index in batch]).answers
        if not answers:
            return unscored
        found |= {index: Outcome(dict(answer), [], [], None) for index, answer in zip(batch, answers, strict=True)}
    task, outcomes = loaded.task, [found[index] for index in range(len(store))]
    return {
        "metrics": task.metrics([each.answer for each in outcomes], store.targets),
        "interval": interval(task, outcomes, store.targets),
        "difference": paired_interval(task, outcomes, full, store.targets),
    }


def trained_baselines(model: Model, data: DataSource, steps: int, folder: Path) -> dict[str, Model]:
    """They get the model's own data, settings and limits on training. At one step there is nothing to share.

    For a pretrained model there is one: the original's first layers, fine-tuned.
    """
    loaded, record = model._loaded, read_record(model._folder, model._stream)
    if loaded.graphs:
        raise HaltwiseError("these baselines run in torch, so they are no fair match for an export. Use its model.")
    if model.streams or "inherited" in record or loaded.config.data.labels == "model":
        raise HaltwiseError("this model was trained jointly or from --init, so one trained alone is no fair baseline.")
    schedules = {"trained fixed": None, **({"unshared": letters(steps)} if steps > 1 and not loaded.source else {})}
    found = {}
    for name, schedule in schedules.items():
        config = loaded.config.model_dump(mode="json", exclude={"stop_rule", "tracking", "fold", "init"})
        config["core"] |= {"min_steps": 1, "max_steps": steps, "schedule": schedule, "exits": "none"}
        config["halting"] = {"objective": "fixed"}
        if loaded.source:
            config["init"] = loaded.source["model"]
            config["core"] = {key: value for key, value in config["core"].items() if key not in SHAPE}
        out = folder / f"{name.replace(' ', '-')}-{steps}"
        if not (out / DESCRIPTION).exists():
            layers, resume = Layers((config,)), out.exists()
            run = TrainingRun(layers, data, out, loaded.registry, loaded.device, resume=resume, same_as=record)
            run.execute(ProcessGroup())
        (rival,) = read_folder(out, loaded.registry, {}).values()
        if read_record(out, ALONE)["train"] != record["train"] or rival.config.encoder != loaded.config.encoder:
            raise HaltwiseError(f"{out} was trained on other data, or for another model. Choose another --trained.")
        rival.network.to(loaded.device)
        rival = replace(rival, task=loaded.task, autocast=loaded.autocast)  # With any decoding settings of this run.
        found[name] = Model({ALONE: rival}, out)
    return found
