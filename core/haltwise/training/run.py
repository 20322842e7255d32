"""A training run, from a config and data to a model folder."""

import os
from pathlib import Path
from typing import Any

from haltwise.analysis.selection import choose_depths
from haltwise.config.layers import ConfigSource, Overrides, read_layers
from haltwise.data.discovery import DataSource
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.devices import choose_device
from haltwise.deploy.folder import FILES, check_destination, plugins_needed, write_folder
from haltwise.deploy.predictor import Model
from haltwise.errors import notice
from haltwise.extension.registry import Plugins, Registry
from haltwise.progress import say
from haltwise.training.preparation import Prepared, prepare

_FEW_VALIDATION_EXAMPLES = 100


def train(
    config: ConfigSource,
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    overrides: Overrides = (),
    overwrite: bool = False,
    device: str | None = None,
    plugins: Plugins = (),
) -> Model:
    """Train the preset or YAML file `config` on `data`, choose its threshold on validation, and save it in `out`.

    `data` is a path, arrays as `(x, y)`, a Dataset of (input, target) pairs, or a dict of those by split.
    `overrides` is `{"core.dim": 64}` or `["core.dim=64"]`.
    """
    folder = Path(out).expanduser()
    check_destination(folder, overwrite=overwrite)
    place = None if device in (None, "auto") else choose_device(device)
    prepared = prepare(read_layers(config, overrides), data, Registry(plugins))
    bundle = prepared.bundle

    # Lightning and MLflow take seconds to import, which a mistake above should not have to wait for.
    from haltwise.training.fitting import fit, make_trainer
    from haltwise.training.reporting import flat_scores
    from haltwise.training.tracking import Tracker

    trainer = make_trainer(bundle.config.trainer, place)
    tracker = Tracker(bundle.config.tracking, run_name=folder.absolute().name)
    with tracker.running():
        say(_opening(prepared))
        say(f"Follow it in MLflow:\n  {tracker.how_to_view}")
        tracker.log_params(_params(prepared, data))
        fit(trainer, prepared, tracker)
        bundle.validation = choose_depths(bundle, prepared.validation, halts=prepared.halts)
        chosen = bundle.validation["chosen"]
        bundle.threshold = chosen.get("threshold")
        write_folder(folder, bundle, prepared.record)

        final = flat_scores(chosen, "final", bundle.config.core.max_steps)
        final["final/fixed_steps"] = bundle.validation["fixed_steps"]
        if bundle.threshold is not None:
            final["final/threshold"] = bundle.threshold
        tracker.log_metrics(final, trainer.global_step)
        tracker.log_histogram(chosen["depth_shares"])
        tracker.log_model(folder / name for name in FILES)
    _warn_about_choice(bundle)
    say(_closing(bundle, folder))
    return Model(bundle, folder)


def _params(prepared: Prepared, data: DataSource) -> dict[str, Any]:
    bundle = prepared.bundle
    return {
        **bundle.config.model_dump(mode="json"),
        "source": Path(data).absolute() if isinstance(data, str | os.PathLike) else type(data).__name__,
        "examples": {"train": len(prepared.train), "validation": len(prepared.validation)},
        "plugins": {each["kind"]: f"{each['package']} {each['version'] or ''}" for each in plugins_needed(bundle)},
    }


def _opening(prepared: Prepared) -> str:
    config = prepared.bundle.config
    limits = {"epochs": config.trainer.max_epochs, "updates": config.trainer.max_steps, "s": config.trainer.max_time}
    weights = sum(weight.numel() for weight in prepared.bundle.network.parameters())
    outside = {
        f"{each['package']} {each['version'] or ''}".strip()
        for each in plugins_needed(prepared.bundle)
        if each["package"] != "haltwise"
    }
    return (f"Plugins: {', '.join(sorted(outside))}.\n" if outside else "") + (
        f"Training {config.modality.name} {config.task.name}: {weights:,} weights, {config.core.max_steps} steps, "
        f"for at most {' or '.join(f'{limit:g} {unit}' for unit, limit in limits.items() if limit)}.\n"
        f"Examples: {len(prepared.train):,} train, {len(prepared.validation):,} validation, "
        f"{len(prepared.test):,} test."
    )


def _closing(bundle: Bundle, folder: Path) -> str:
    validation, metric = bundle.validation, bundle.task.metric
    chosen = validation["chosen"]
    fixed = ", ".join(f"{each['metrics'][metric]:.4f} at {each['steps']}" for each in validation["by_steps"])
    lines = [f"Validation {metric} by fixed depth: {fixed}."]
    if bundle.threshold is not None:
        steps = chosen["mean_steps"]
        lines.append(
            f"Halting at threshold {bundle.threshold:g}: {chosen['metrics'][metric]:.4f} at {steps:.2f} steps."
        )
    return "\n".join([*lines, f"Saved {folder}"])


def _warn_about_choice(bundle: Bundle) -> None:
    validation, core = bundle.validation, bundle.config.core
    if collapse := bundle.task.diagnose(validation["by_steps"][-1]["metrics"]):
        notice(collapse)
    if bundle.threshold is None or core.min_steps == core.max_steps:
        return
    if validation["examples"] < _FEW_VALIDATION_EXAMPLES and bundle.config.halting.threshold is None:
        notice(f"the threshold rests on only {validation['examples']} validation examples, so it may not hold.")
    if validation["chosen"]["mean_steps"] == core.max_steps:
        notice("nothing halts before the cap. Train for longer, or raise halting.max_drop or halting.weight.")
    elif validation["chosen"]["mean_steps"] == core.min_steps:
        notice(f"everything halts at step {core.min_steps}. If quality is good, this data needs no more depth.")
