"""Sets Lightning's Trainer up and runs the module in it, with a checkpoint now and then and before a signal."""

import inspect
import logging
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, final

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from haltwise.progress import say
from haltwise.tracking.tracker import Tracker
from haltwise.training.checkpoint import Checkpoint, write_checkpoint
from haltwise.training.launching import listed_devices, own_device
from haltwise.training.module import HaltingModule
from haltwise.training.process_group import ProcessGroup
from haltwise.training.reporting import Reporter
from haltwise.training.summary import warn_if_unconverged
from haltwise_runtime.errors import HaltwiseError, describe, notice, optional, suggest

_OURS: dict[str, Any] = {
    "logger": False,
    "callbacks": None,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,  # It would count some validation examples twice.
    "reload_dataloaders_every_n_epochs": 1,
    "overfit_batches": 0.0,
    "fast_dev_run": False,
    "min_epochs": None,
    "min_steps": None,
}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def make_trainer(module: HaltingModule, device: torch.device | None) -> Trainer:
    """For the part of the run that is left. `device`, where the user named one, takes the place of `accelerator`."""
    options, group, position = module.config.trainer, module.group, module.position
    arguments = options.model_dump()
    known = inspect.signature(Trainer).parameters.keys() - _OURS.keys() - {"plugins"}
    for key in arguments.keys() - known:
        raise HaltwiseError(f"unknown config key 'trainer.{key}'. {suggest(key, known)}")
    if not (options.max_epochs or options.max_steps or options.max_time):
        raise HaltwiseError("training would never end. Set trainer.max_epochs, trainer.max_steps or trainer.max_time.")
    listed = listed_devices(options, group)
    arguments.update(
        devices=listed if listed and (device is None or device.type != "cpu") else group.node_size,
        num_nodes=group.size // group.node_size,
        # Which weights a batch reaches depends on its depths and its stream, and so differs between processes.
        strategy=DDPStrategy(find_unused_parameters=True) if group.size > 1 else "auto",
        max_epochs=options.max_epochs or -1,
        max_steps=max(1, options.max_steps - position.updates) if options.max_steps else -1,
        max_time=None,
        limit_train_batches=None,
    )
    place = own_device(options, device, group)
    if options.accelerator == "auto" and place.type == "cpu":
        arguments["accelerator"] = "cpu"
    if options.precision == "auto":
        arguments["precision"] = "bf16-mixed" if _has_bfloat16(place) else "32-true"
        say(f"Training in {arguments['precision']}, which suits this {place.type}.")
    if device is not None:
        arguments["accelerator"] = device.type
        if device.type != "cpu" and device.index is not None and group.node_size == 1:
            arguments["devices"] = [device.index]
    if isinstance(every := arguments.get("val_check_interval"), int) and arguments.get("check_val_every_n_epoch", 1):
        # As a share, because a resumed epoch is shorter.
        arguments["val_check_interval"] = min(1.0, (every + 0.5) / len(module.batch_sampler))
    try:
        with _quiet_lightning():
            trainer = Trainer(**arguments, **_OURS, plugins=[_LaunchedEnvironment(group)])
    except Exception as error:
        raise HaltwiseError(f"Lightning refuses the trainer settings: {error}") from error
    trainer.fit_loop.epoch_progress.increment_by(position.epoch)
    return trainer


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fit(trainer: Trainer, module: HaltingModule, checkpoint: Checkpoint, folder: Path, tracker: Tracker | None) -> None:
    """From the checkpoint's position to the end. Only rank 0 has a tracker."""
    limits, position, reporter = module.config.trainer, module.position, Reporter(tracker, module)
    if checkpoint.parts:
        module.restore(checkpoint.parts)
        reporter.load_state_dict(checkpoint.parts["reporter"])
        checkpoint.parts = {}

    def save() -> None:
        write_checkpoint(folder, replace(checkpoint, parts={**module.snapshot(), "reporter": reporter.state_dict()}))

    def is_done() -> bool:
        counts = position.epoch, position.updates, position.seconds
        pairs = zip(counts, (limits.max_epochs, limits.max_steps, limits.max_time), strict=True)
        return any(limit is not None and count >= limit for count, limit in pairs)

    if not is_done():
        trainer.callbacks += [reporter, CheckpointCallback(module, save)]  # type: ignore[attr-defined]
        try:
            _run(trainer, module)
        except Exception as error:
            if not is_done() or module.group.size > 1:  # There, the other processes may be waiting in validation.
                raise
            notice(f"the last validation failed, and is left out: {describe(error)}")
            with optional("the last checkpoint"):
                save()
    module.to(trainer.strategy.root_device).eval()
    for buffer in module.buffers() if module.group.size > 1 else ():  # Such as a batch norm's, which each has moved.
        buffer.copy_(module.group.broadcast(buffer.cpu()))
    if trainer.should_stop and limits.max_epochs and position.epoch < limits.max_epochs:
        notice(
            f"trainer.max_time ended training in epoch {position.epoch + (position.batch > 0)} of {limits.max_epochs}. "
            "The schedule was fitted to that time; raise it to train for longer."
        )
    for name, stream in zip(module.names, module.streams, strict=True):
        warn_if_unconverged(name, stream, reporter.qualities[name], is_out_of_time=trainer.should_stop)


def _run(trainer: Trainer, module: HaltingModule) -> None:
    try:
        with _quiet_lightning():
            trainer.fit(module)
    except Stopped as stopped:
        raise stopped.as_usual from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning's exit would also end a caller's program.
            raise KeyboardInterrupt from error
        raise
    except RuntimeError as error:
        if "iter(combined_loader)" in str(error) and error.__context__:  # Lightning's clean-up hides the cause.
            cause = describe(error.__context__)
            raise HaltwiseError(f"the data workers could not start: {cause}. Set data.workers=0.") from error
        raise


@final
class _LaunchedEnvironment(LightningEnvironment):
    """Tells Lightning that the processes exist, so that it neither starts any nor probes for a cluster."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__()
        self._group = group

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._group.local_rank

    def node_rank(self) -> int:
        return self._group.rank // self._group.node_size

    def teardown(self) -> None:
        """Lightning's own would take WORLD_SIZE out of the environment."""


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Lightning's tips and hints are about settings that are ours, not the user's."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for hint in ("does not have many workers", "LeafSpec", "but not used", "in eval mode", "logging interval"):
                warnings.filterwarnings("ignore", message=f".*{hint}")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@final
class Stopped(BaseException):
    """The run has saved, and every process now leaves. Lightning lets this through as it is."""

    def __init__(self, number: int) -> None:
        self.as_usual = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """As an exception, so that the MLflow run is closed and the other processes are ended."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    before = {number: signal.getsignal(number) for number in _SIGNALS if _may_handle_signals()}
    if before.get(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None:
                signal.signal(number, handler)


def _may_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@final
class CheckpointCallback(Callback):
    """All processes go by rank 0's clock: by their own, their learning rates and so their weights would differ."""

    def __init__(self, module: HaltingModule, save: Callable[[], None]) -> None:
        self._module, self._write, self._signal = module, save, 0
        self._first_update, self._saved_at = module.position.updates, module.position.seconds
        self._is_between_updates = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for number in _SIGNALS if _may_handle_signals() else ():  # In place of Lightning's, which would not save.
            signal.signal(number, self._note)
        if not self._first_update:
            self._save()
        self._started = time.monotonic() - self._module.position.seconds

    def _note(self, number: int, frame: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal, self._module.is_stopping = number, True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        position, every = self._module.position, self._module.config.checkpoint.every
        is_due = position.updates > self._first_update and position.seconds >= self._saved_at + every
        if is_due and self._is_between_updates:
            self._save()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        module, position, updates = self._module, self._module.position, self._first_update + trainer.global_step
        self._is_between_updates = updates > position.updates
        position.updates, position.batch = updates, position.batch + 1
        if position.batch >= len(module.batch_sampler):
            position.epoch, position.batch = position.epoch + 1, 0
        own = (time.monotonic() - self._started) * module.group.is_rank_zero
        position.seconds, signals = module.group.sums([own, self._signal])
        if self._is_between_updates and signals:
            self._save()
            self._stop()
        if self._is_between_updates and position.seconds >= (module.config.trainer.max_time or float("inf")):
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_stopping = self._module.group.sums([self._signal])[0]
        with nullcontext() if is_stopping else optional("the last checkpoint"):  # The model is smaller, and may fit.
            self._save()
        if self._module.group.sums([self._signal])[0]:
            self._stop()

    def _save(self) -> None:
        self._module.group.on_rank_zero(self._write)
        self._saved_at = self._module.position.seconds

    def _stop(self) -> None:
        say(f"Stopped and saved after update {self._module.position.updates:,}. Continue with --resume.")
        raise Stopped(max(self._module.group.gather(self._signal)))
