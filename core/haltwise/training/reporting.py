"""Tells the user and MLflow how training is going."""

import hashlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, final

from lightning.pytorch import Callback, LightningModule, Trainer

from haltwise.analysis.scoring import score
from haltwise.deploy.inference import Outcome
from haltwise.progress import progress_bar, say
from haltwise.training.module import HaltingModule
from haltwise.training.tracking import Tracker

_LINES = 12  # At most about this many epochs get a line of their own.
_SAMPLES = 10
_LONGEST_LABEL = 150


def flat_scores(scores: Mapping[str, Any], prefix: str, max_steps: int) -> dict[str, float]:
    """Metrics, executed depth and its histogram, under names for MLflow."""
    shares = dict(enumerate(scores["depth_shares"], start=1))
    histogram = {f"depth_share/{depth}": shares.get(depth, 0.0) for depth in range(1, max_steps + 1)}
    metrics = {_metric_name(name): value for name, value in scores["metrics"].items()}
    flat = {**metrics, "mean_steps": scores["mean_steps"], **histogram}
    return {f"{prefix}/{name}": value for name, value in flat.items()}


def _metric_name(name: str) -> str:
    """MLflow refuses most punctuation. A class whose name must change gets a digest, so that no two fall together."""
    metric, slash, label = name.partition("/")
    safe = re.sub(r"[^\w-]", "_", label)[:_LONGEST_LABEL]
    digest = "" if safe == label else f".{hashlib.sha256(label.encode(errors='replace')).hexdigest()[:8]}"
    return f"{metric}{slash}{safe}{digest}"


@final
class Reporter(Callback):
    def __init__(self, tracker: Tracker, module: HaltingModule) -> None:
        self.tracker, self.module = tracker, module
        self.bar = progress_bar()
        self.job = self.bar.add_task("Training", total=1.0)
        self.started = time.monotonic()
        self.recent: dict[str, list[float]] = defaultdict(list)
        self.next_line = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for name, value in outputs.items():
            self.recent[name].append(value.item())
        description = f"Epoch {trainer.current_epoch + 1}, loss {self.recent['loss'][-1]:.3f}"
        self.bar.update(self.job, completed=self.module.progress, description=description)
        if len(self.recent["loss"]) >= trainer.log_every_n_steps:  # type: ignore[attr-defined]
            self._log_training(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_training(trainer)
        self.bar.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.bar.stop()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        outcomes, bundle, store = self.module.take_validation_outcomes(), self.module.bundle, self.module.validation
        scores = score(bundle.task, list(outcomes.values()), [store.targets[index] for index in outcomes])
        self.tracker.log_metrics(flat_scores(scores, "validation", bundle.config.core.max_steps), trainer.global_step)
        if self.module.progress >= self.next_line or trainer.current_epoch + 1 == trainer.max_epochs:
            self.next_line = self.module.progress + 1 / _LINES
            self._log_samples(outcomes, trainer.current_epoch + 1)
            metric = bundle.task.metric
            say(
                f"epoch {trainer.current_epoch + 1:>3} {self.module.progress:>4.0%} "
                f"{time.monotonic() - self.started:>5.0f} s   validation {metric} {scores['metrics'][metric]:.4f}, "
                f"loss {scores['metrics'].get('loss', math.nan):.3f}, {scores['mean_steps']:.2f} steps"
            )

    def _log_samples(self, outcomes: Mapping[int, Outcome], epoch: int) -> None:
        store, rows = self.module.validation, []
        for index in list(outcomes)[:: math.ceil(len(outcomes) / _SAMPLES)]:
            if row := store.task.sample_row(outcomes[index].answer, store.targets[index]):
                rows.append({"epoch": epoch, "example": store.examples[index].where, **row})
        if rows:
            self.tracker.log_samples(rows)

    def _log_training(self, trainer: Trainer) -> None:
        if self.recent:
            means = {f"train/{name}": sum(values) / len(values) for name, values in self.recent.items()}
            self.tracker.log_metrics({**means, "train/progress": self.module.progress}, trainer.global_step)
            self.recent.clear()
