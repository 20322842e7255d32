"""Sets Lightning's Trainer up, and runs the module in it."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Trainer

from haltwise.config import schema
from haltwise.data.loading import Feed, training_loader
from haltwise.deploy.inference import chunks
from haltwise.errors import HaltwiseError, notice, suggest
from haltwise.training.module import HaltingModule
from haltwise.training.preparation import Prepared
from haltwise.training.reporting import Reporter
from haltwise.training.tracking import Tracker

_OURS: dict[str, Any] = {
    "logger": False,
    "callbacks": None,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def make_trainer(options: schema.Trainer, device: torch.device | None) -> Trainer:
    """`device`, where the user named one, takes the place of `accelerator` and `devices`."""
    arguments = options.model_dump()
    known = inspect.signature(Trainer).parameters.keys() - _OURS.keys() - {"plugins"}
    for key in arguments.keys() - known:
        raise HaltwiseError(f"unknown config key 'trainer.{key}'. {suggest(key, known)}")
    if not (options.max_epochs or options.max_steps or options.max_time):
        raise HaltwiseError("training would never end. Set trainer.max_epochs, trainer.max_steps or trainer.max_time.")
    if (options.devices if isinstance(options.devices, int) else len(options.devices)) != 1:
        raise HaltwiseError(f"trainer.devices is {options.devices}, but haltwise trains on one device.")
    if arguments.get("num_nodes", 1) != 1:
        raise HaltwiseError(f"trainer.num_nodes is {arguments['num_nodes']}, but haltwise trains on one device.")
    if device is not None:
        has_index = device.type != "cpu" and device.index is not None
        arguments.update(accelerator=device.type, devices=[device.index] if has_index else 1)
    arguments.update(
        max_epochs=options.max_epochs or -1,
        max_steps=options.max_steps or -1,
        max_time=None if options.max_time is None else timedelta(seconds=options.max_time),
    )
    try:
        with _quiet_lightning():
            # Named, so that Lightning does not probe for a cluster that one process has no use for.
            return Trainer(**arguments, **_OURS, plugins=[LightningEnvironment()])
    except Exception as error:
        raise HaltwiseError(f"Lightning refuses the trainer settings: {error}") from error


def fit(trainer: Trainer, streams: Mapping[str, Prepared], tracker: Tracker) -> None:
    module = HaltingModule(streams)
    config, feeds = (
        module.config,
        [Feed(each.train, each.bundle.config.data, each.places_a_token) for each in module.streams],
    )
    trainer.callbacks.append(Reporter(tracker, module))  # type: ignore[attr-defined]
    batches = training_loader(feeds, seed=config.seed)
    validation = _Stretches(
        [
            (index, indices)
            for index, each in enumerate(module.streams)
            for indices in chunks(range(len(each.validation)), each.bundle.config.data.batch_size)
        ]
    )
    try:
        with _quiet_lightning():
            trainer.fit(module, batches, validation)
    except SystemExit as error:
        if trainer.interrupted:  # Lightning turns Ctrl-C into an exit, which would also end a caller's program.
            raise KeyboardInterrupt from error
        raise
    module.to(trainer.strategy.root_device).eval()
    if trainer.should_stop and config.trainer.max_epochs and trainer.current_epoch < config.trainer.max_epochs:
        notice(
            f"trainer.max_time ended training in epoch {trainer.current_epoch} of {config.trainer.max_epochs}. "
            "The schedule was fitted to that time; raise it to train for longer."
        )


class _Stretches:
    """One loader of index ranges. Lightning would take a plain list for several loaders."""

    def __init__(self, stretches: list[Any]) -> None:
        self._stretches = stretches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stretches)

    def __len__(self) -> int:
        return len(self._stretches)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Lightning's tips and hints are about settings that are ours, not the user's."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", message=".*(does not have many workers|LeafSpec|but not used|in eval mode).*"
            )
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
