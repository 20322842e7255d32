"""A training run, from a config and data to a model folder."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, final, overload

import torch

from haltwise.config.layers import ConfigSource, Layers, Overrides, read_layers
from haltwise.data.discovery import DataSource
from haltwise.data.splits import Record
from haltwise.inference.folder import came_from, holds_model, plugins_needed, read_folder
from haltwise.inference.loaded import LoadedModel, named_device
from haltwise.inference.predictor import Model
from haltwise.outputs import claiming
from haltwise.progress import say
from haltwise.registry.registry import Plugins, Registry
from haltwise.training.checkpoint import Checkpoint, checkpoint_to_resume
from haltwise.training.launching import launch, own_device
from haltwise.training.preparation import Prepared, data_by_stream, prepare_streams
from haltwise.training.process_group import ProcessGroup
from haltwise.training.summary import closing, opening, warn_about_choice
from haltwise_runtime.errors import HaltwiseError, optional

if TYPE_CHECKING:
    from haltwise.tracking.tracker import Tracker


@overload
def train(
    config: ConfigSource, data: DataSource, out: str | os.PathLike[str], *, seeds: None = None, **options: Any
) -> Model: ...
@overload
def train(
    config: ConfigSource, data: DataSource, out: str | os.PathLike[str], *, seeds: Sequence[int], **options: Any
) -> list[Model]: ...
def train(  # type: ignore[misc]
    config: ConfigSource,
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    seeds: Sequence[int] | None = None,
    overrides: Overrides = (),
    resume: bool = False,
    overwrite: bool = False,
    init: str | os.PathLike[str] | None = None,
    device: str | None = None,
    plugins: Plugins = (),
) -> Model | list[Model]:
    """Train the preset or YAML file `config` on `data`, choose its threshold on validation, and save it in `out`.

    `data` is a path, arrays as `(x, y)`, a Dataset of (input, target) pairs, or a dict of those by split or by stream.
    `overrides` is `{"core.dim": 64}` or `["core.dim=64"]`. `init` is a model to start from: ours, a pretrained one,
    or "auto". `resume` continues from the checkpoint in `out`.
    With `seeds`, there is a model for each, in `out/seed-N`, and a list of them is returned.
    """
    if resume and overwrite:
        raise HaltwiseError("give either resume or overwrite, not both.")
    place = named_device(device)
    layers = read_layers(config, overrides)
    if init is not None:
        layers = Layers((*layers.layers[:-1], {**layers.overrides, "init": os.fspath(init)}))
    folder = Path(out).expanduser()
    run = TrainingRun(layers, data, folder, Registry(plugins), place, resume=resume, overwrite=overwrite)
    if seeds is None:
        return launch(run.execute, layers.trainer(), place)
    return [launch(each.execute, layers.trainer(), place) for each in _for_seeds(run, list(seeds))]


def _for_seeds(run: "TrainingRun", seeds: list[int]) -> list["TrainingRun"]:
    """Whatever would stop the last is found before the first begins."""
    if not seeds or len(set(seeds)) < len(seeds) or not all(type(each) is int and 0 <= each < 2**32 for each in seeds):
        raise HaltwiseError(f"the seeds are {seeds}; they must be different whole numbers, from 0.")
    if "seed" in run.layers.overrides:
        raise HaltwiseError("give either seeds or the setting `seed`, not both.")
    if holds_model(run.folder):
        raise HaltwiseError(
            f"{run.folder} holds a model, and each seed needs a folder inside it. Choose another --out."
        )
    runs = []
    for seed in seeds:
        layers = Layers((*run.layers.layers[:-1], {**run.layers.overrides, "seed": seed}))
        runs.append(replace(run, layers=layers, folder=run.folder / f"seed-{seed}", parent=run.folder))
        if not run.resume:
            checkpoint_to_resume(runs[-1].folder, resume=False, overwrite=run.overwrite)
    return runs


@final
@dataclass(frozen=True)
class TrainingRun:
    """What every process of a run is given."""

    layers: Layers
    data: DataSource
    folder: Path
    registry: Registry
    device: torch.device | None
    resume: bool = False
    overwrite: bool = False
    same_as: Record | None = None  # A record whose training split the data must give.
    parent: Path | None = None  # The folder of all the seeds.

    def execute(self, group: ProcessGroup) -> Model:
        streams, checkpoint = self._prepare(group)

        # Lightning, MLflow and the rest take seconds to import, which a mistake above should not have to wait for.
        from haltwise.training.finishing import as_chosen
        from haltwise.training.fitting import exiting_on_sigterm, fit, make_trainer
        from haltwise.training.module import HaltingModule

        module = HaltingModule(streams, group, checkpoint.position)
        trainer = group.each(lambda: make_trainer(module, self.device))
        with exiting_on_sigterm(), ExitStack() as stack:
            tracker = group.on_rank_zero(lambda: self._open(streams, checkpoint, stack))
            fit(trainer, module, checkpoint, self.folder, tracker)
            saved = group.on_rank_zero(lambda: tracker and self._finish(streams, checkpoint, tracker))
        chosen = group.broadcast({name: (each.config, each.calibration) for name, each in (saved or {}).items()})
        models = saved or {name: as_chosen(each.loaded, *chosen[name]) for name, each in streams.items()}
        for name, loaded in models.items():
            with optional("the summary"):
                warn_about_choice(name, loaded)
                say(closing(name, loaded))
        say(f"Saved {self.folder}")
        return Model(models, self.folder)

    def _prepare(self, group: ProcessGroup) -> tuple[dict[str, Prepared], Checkpoint]:
        """First rank 0, and then the others to match it, so that only its disk need hold the checkpoint."""
        place = own_device(self.layers.trainer(), self.device, group)
        prepare = partial(prepare_streams, self.layers, self.data, self.registry, device=place)
        first = group.on_rank_zero(partial(self._prepare_first, prepare))
        checkpoint = group.broadcast(first and first[1])
        assert checkpoint is not None
        streams = group.each(lambda: first[0] if first else prepare(checkpoint.fingerprints))
        return streams, checkpoint

    def _prepare_first(self, prepare: Callable[..., dict[str, Prepared]]) -> tuple[dict[str, Prepared], Checkpoint]:
        earlier = checkpoint_to_resume(self.folder, resume=self.resume, overwrite=self.overwrite)
        streams = prepare(earlier and earlier.fingerprints)
        if self.same_as is not None and any(each.record["train"] != self.same_as["train"] for each in streams.values()):
            raise HaltwiseError("a baseline needs the data that the model was trained on. Give that as --data.")
        fingerprints = {name: each.fingerprint for name, each in streams.items()}
        if earlier is None:
            return streams, Checkpoint(uuid.uuid4().hex, fingerprints)
        return streams, replace(earlier, fingerprints=fingerprints)

    def _open(self, streams: Mapping[str, Prepared], checkpoint: Checkpoint, stack: ExitStack) -> "Tracker":
        from haltwise.tracking.tracker import Tracker

        stack.enter_context(claiming(self.folder))
        if not self.resume:  # Another run may have come while the data was checked.
            checkpoint_to_resume(self.folder, resume=False, overwrite=self.overwrite)
        options = next(iter(streams.values())).loaded.config.tracking
        name = "-".join(each.absolute().name for each in (self.parent, self.folder) if each)
        tracker = Tracker(options, name, self.folder, checkpoint.run)
        stack.enter_context(tracker.running())
        if self.parent:
            tracker.log_parent(self.parent.absolute())
        say(opening(streams))
        if checkpoint.parts:
            say(f"Resuming after update {checkpoint.position.updates:,}.")
        say(f"Follow it in MLflow:\n  {tracker.how_to_view}")
        tracker.log_params(_params(streams, self.data))
        return tracker

    def _finish(
        self, streams: Mapping[str, Prepared], checkpoint: Checkpoint, tracker: "Tracker"
    ) -> dict[str, LoadedModel]:
        from haltwise.training.finishing import choose_and_write, report

        if came_from(self.folder, checkpoint.mark):  # It may have been calibrated since.
            say("This run had already finished. To train for longer, raise its limits.")
            models = read_folder(self.folder, self.registry, {})
            for name, loaded in models.items():
                loaded.network.to(streams[name].loaded.device)
        else:
            models = choose_and_write(self.folder, streams, checkpoint.mark)
        report(self.folder, models, streams, tracker, checkpoint.position.updates)
        return models


def _params(streams: Mapping[str, Prepared], data: DataSource) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, source in data_by_stream(streams, data).items():
        prepared, needed = streams[name], plugins_needed(streams[name].loaded)
        digests = {
            kind: " ".join(e["digest"] or "" for e in needed if e["kind"] == kind)
            for kind in (e["kind"] for e in needed)
        }
        own = {
            **prepared.loaded.config.model_dump(mode="json"),
            "source": Path(source).absolute() if isinstance(source, str | os.PathLike) else type(source).__name__,
            "examples": {"train": len(prepared.train), "validation": len(prepared.validation)},
            "plugins": {each["kind"]: f"{each['package']} {each['version'] or ''}" for each in needed},
            "digests": {"data": prepared.fingerprint.data, "plugins": digests},
        }
        params |= {name: own} if name else own
    return params
