"""Keeps the run's position and clock, saves it now and then, and saves it before a signal ends it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, final

from lightning.pytorch import Callback, LightningModule, Trainer

from haltwise.progress import say
from haltwise.training.module import HaltingModule

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
        self._save()
        if self._module.group.sums([self._signal])[0]:
            self._stop()

    def _save(self) -> None:
        self._module.group.on_rank_zero(self._write)
        self._saved_at = self._module.position.seconds

    def _stop(self) -> None:
        say(f"Stopped and saved after update {self._module.position.updates:,}. Continue with --resume.")
        raise Stopped(max(self._module.group.gather(self._signal)))
