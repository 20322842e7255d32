"""A training run, from a config and data to a model folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from haltwise.analysis.selection import choose_depths, threshold_for_steps
from haltwise.analysis.sweep import Sweep
from haltwise.config.layers import ConfigSource, Layers, Overrides, read_layers
from haltwise.data.discovery import DataSource
from haltwise.data.splits import Record
from haltwise.deploy.devices import choose_device
from haltwise.deploy.folder import FILES, TRACE, check_destination, plugins_needed, write_folder
from haltwise.deploy.predictor import Model
from haltwise.errors import HaltwiseError
from haltwise.extension.registry import Plugins, Registry
from haltwise.progress import say
from haltwise.training.preparation import Prepared
from haltwise.training.streams import data_by_stream, prepare_streams
from haltwise.training.summary import closing, opening, warn_about_choice


def train(
    config: ConfigSource,
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    overrides: Overrides = (),
    overwrite: bool = False,
    init: str | os.PathLike[str] | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> Model:
    """Train the preset or YAML file `config` on `data`, choose its threshold on validation, and save it in `out`.

    `data` is a path, arrays as `(x, y)`, a Dataset of (input, target) pairs, or a dict of those by split or by stream.
    `overrides` is `{"core.dim": 64}` or `["core.dim=64"]`. `init` is a model to start from: ours, or a pretrained one.
    """
    folder = Path(out).expanduser()
    check_destination(folder, overwrite=overwrite)
    place = None if device in (None, "auto") else choose_device(device)
    layers = read_layers(config, overrides)
    if init is not None:
        layers = Layers((*layers.layers[:-1], {**layers.layers[-1], "init": os.fspath(init)}))
    return train_with(layers, data, folder, Registry(plugins), place)


def train_with(
    layers: Layers,
    data: DataSource,
    folder: Path,
    registry: Registry,
    place: torch.device | None,
    *,
    same_as: Record | None = None,
) -> Model:
    """With `same_as`, the data must give that record's training split."""
    streams = prepare_streams(layers, data, registry)
    if same_as is not None and any(each.record["train"] != same_as["train"] for each in streams.values()):
        raise HaltwiseError("a baseline needs the data that the model was trained on. Give that as --data.")
    bundles, shared = {name: each.bundle for name, each in streams.items()}, next(iter(streams.values())).bundle.config

    # Lightning, MLflow and the rest take seconds to import, which a mistake above should not have to wait for.
    from haltwise.analysis.palette import depth_histogram
    from haltwise.analysis.tracing import validation_trace
    from haltwise.training.fitting import fit, make_trainer
    from haltwise.training.reporting import flat_scores, under
    from haltwise.training.tracking import Tracker

    trainer = make_trainer(shared.trainer, place)
    tracker = Tracker(shared.tracking, run_name=folder.absolute().name)
    with tracker.running():
        say(opening(streams))
        say(f"Follow it in MLflow:\n  {tracker.how_to_view}")
        tracker.log_params(_params(streams, data))
        fit(trainer, streams, tracker)
        for name, stream in streams.items():
            bundle = stream.bundle
            bundle.validation, bundle.has_gate = _choose(stream), stream.objective.trains_gate
            chosen = bundle.validation["chosen"]
            bundle.threshold = chosen.get("threshold")
            final = flat_scores(chosen, "final", shared.core.max_steps)
            final["final/fixed_steps"] = bundle.validation["fixed_steps"]
            if bundle.threshold is not None:
                final["final/threshold"] = bundle.threshold
            tracker.log_metrics({under(name, key): value for key, value in final.items()}, trainer.global_step)
            tracker.log_figure(
                depth_histogram(chosen["depth_shares"], shared.core.max_steps), under(name, "depth_histogram.png")
            )
        traced = validation_trace({name: (each.bundle, each.validation) for name, each in streams.items()}, TRACE)
        write_folder(folder, bundles, {name: each.record for name, each in streams.items()}, traced)
        tracker.log_files((folder / name for name in (*FILES, *traced)), "model")
    for name, bundle in bundles.items():
        warn_about_choice(name, bundle)
        say(closing(name, bundle))
    say(f"Saved {folder}")
    return Model(bundles, folder)


def _choose(stream: Prepared) -> dict[str, Any]:
    sweep, halting = Sweep(stream.bundle, stream.validation), stream.bundle.config.halting
    threshold = halting.threshold
    if threshold is None and halting.target_steps is not None:
        threshold = threshold_for_steps(sweep, halting.target_steps)
    return choose_depths(sweep, halting.max_drop, halts=stream.halts, threshold=threshold)


def _params(streams: Mapping[str, Prepared], data: DataSource) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, source in data_by_stream(streams, data).items():
        prepared, needed = streams[name], plugins_needed(streams[name].bundle)
        own = {
            **prepared.bundle.config.model_dump(mode="json"),
            "source": Path(source).absolute() if isinstance(source, str | os.PathLike) else type(source).__name__,
            "examples": {"train": len(prepared.train), "validation": len(prepared.validation)},
            "plugins": {each["kind"]: f"{each['package']} {each['version'] or ''}" for each in needed},
        }
        params |= {name: own} if name else own
    return params
