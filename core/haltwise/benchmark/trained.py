"""The baselines that need training: the same model at one fixed depth, with and without shared weights."""

from pathlib import Path

from haltwise.config.layers import ALONE, Layers
from haltwise.data.discovery import DataSource
from haltwise.deploy.folder import DESCRIPTION, read_folder, read_record
from haltwise.deploy.predictor import Model
from haltwise.errors import HaltwiseError
from haltwise.model.shape import letters
from haltwise.training.origin import SHAPE
from haltwise.training.run import Job
from haltwise.training.team import Team


def trained_baselines(model: Model, data: DataSource, steps: int, folder: Path) -> dict[str, Model]:
    """They get the model's own data, settings and limits on training. At one step there is nothing to share.

    For a pretrained model there is one: the original's first layers, fine-tuned.
    """
    bundle, record = model._bundle, read_record(model._folder, model._stream)
    if bundle.driver:
        raise HaltwiseError("these baselines run in torch, so they are no fair match for an export. Use its model.")
    if model.streams or "inherited" in record or bundle.config.data.labels == "model":
        raise HaltwiseError("this model was trained jointly or from --init, so one trained alone is no fair baseline.")
    schedules = {"trained fixed": None, **({"unshared": letters(steps)} if steps > 1 and not bundle.source else {})}
    found = {}
    for name, schedule in schedules.items():
        config = bundle.config.model_dump(mode="json", exclude={"stop_rule", "tracking", "fold", "init"})
        config["core"] |= {"min_steps": 1, "max_steps": steps, "schedule": schedule, "exits": "none"}
        config["halting"] = {"objective": "fixed"}
        if bundle.source:
            config["init"] = bundle.source["model"]
            config["core"] = {key: value for key, value in config["core"].items() if key not in SHAPE}
        out = folder / f"{name.replace(' ', '-')}-{steps}"
        if not (out / DESCRIPTION).exists():
            job = Job(Layers((config,)), data, out, bundle.registry, bundle.device, resume=out.exists(), same_as=record)
            job.run(Team())
        (rival,) = read_folder(out, bundle.registry, {}).values()
        if read_record(out, ALONE)["train"] != record["train"] or rival.config.encoder != bundle.config.encoder:
            raise HaltwiseError(f"{out} was trained on other data, or for another model. Choose another --trained.")
        rival.network.to(bundle.device)
        rival.task, rival.autocast = bundle.task, bundle.autocast  # With any decoding settings of this run.
        found[name] = Model({ALONE: rival}, out)
    return found
