"""Tells the user and MLflow how training is going."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, final

from lightning.pytorch import Callback, LightningModule, Trainer

from haltwise.data.store import SampleStore
from haltwise.evaluation.scoring import score
from haltwise.progress import progress_bar, say
from haltwise.report.style import depths_in_training
from haltwise.tracking.tracker import Tracker, safe_name
from haltwise.training.module import HaltingModule
from haltwise_runtime.errors import optional
from haltwise_runtime.policy import Outcome

_LINES = 12  # At most about this many epochs get a line of their own.
_SAMPLES = 10
_SECONDS_A_FIGURE = 15


def flat_scores(scores: Mapping[str, Any], prefix: str, max_steps: int) -> dict[str, float]:
    """Metrics, executed depth and its histogram, under names for MLflow."""
    shares = dict(enumerate(scores["depth_shares"], start=1))
    histogram = {f"depth_share/{depth}": shares.get(depth, 0.0) for depth in range(1, max_steps + 1)}
    metrics = {_metric_name(name): value for name, value in scores["metrics"].items()}
    flat = {**metrics, "mean_steps": scores["mean_steps"], **histogram}
    return {f"{prefix}/{name}": value for name, value in flat.items()}


def under(stream: str, name: str) -> str:
    """A joint model's metrics and artifacts lie under their stream's name."""
    return f"{stream}/{name}" if stream else name


def _metric_name(name: str) -> str:
    metric, slash, label = name.partition("/")
    return safe_name(metric, keep=". ") + slash + safe_name(label)


@final
class Reporter(Callback):
    """Every process takes part, and rank 0, which alone has a tracker, reports for all."""

    def __init__(self, tracker: Tracker | None, module: HaltingModule) -> None:
        self.tracker, self.module = tracker, module
        self.bar = progress_bar()
        self.bar_task = self.bar.add_task("Training", total=1.0)
        self.recent: dict[str, list[float]] = defaultdict(list)
        self.next_line = self.next_figure = 0.0
        self.batches = 0
        self.shares: dict[str, dict[int, list[float]]] = defaultdict(dict)  # Of each depth, by stream and update.
        self.qualities: dict[str, list[list[float]]] = defaultdict(list)  # By stream: the updates and the metric.

    def state_dict(self) -> dict[str, Any]:
        histories = {"shares": json.dumps(self.shares), "qualities": dict(self.qualities)}
        return {"recent": dict(self.recent), "batches": self.batches, **histories}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.batches = state_dict["batches"]
        self.recent.update(state_dict["recent"])
        self.qualities.update(state_dict.get("qualities", {}))
        for name, history in json.loads(state_dict["shares"]).items():
            self.shares[name] = {int(update): shares for update, shares in history.items()}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        group, own = self.module.group, {name: each.item() * batch.weight for name, each in outputs.items()}
        own["loss"] = outputs["loss"].item() * trainer.accumulate_grad_batches  # As it was differentiated.
        for name, total in zip(own, group.sums(list(own.values())), strict=True):
            self.recent[under(self.module.names[batch.stream], f"train/{name}")].append(total / group.size)
        self.batches += 1
        description = f"Epoch {trainer.current_epoch + 1}, loss {own['loss']:.3f}"
        self.bar.update(self.bar_task, completed=self.module.progress, description=description)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.batches % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._log_training()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_training()
        self._log_depths()
        self.bar.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.bar.stop()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, epoch, lines = self.module, trainer.current_epoch + 1, []
        has_line = module.progress >= self.next_line or epoch == trainer.max_epochs
        by_stream = module.take_validation_outcomes()
        updates, seconds = module.position.updates, module.position.seconds
        if self.tracker is None or not by_stream:
            return
        for index, outcomes in by_stream.items():
            name, loaded, store = module.names[index], module.streams[index].loaded, module.streams[index].validation
            scores = score(loaded.task, list(outcomes.values()), [store.targets[each] for each in outcomes])
            metric = loaded.task.metric
            flat = flat_scores(scores, under(name, "validation"), loaded.config.core.max_steps)
            self.tracker.log_metrics({**flat, under(name, "validation/examples"): len(outcomes)}, updates)
            self.shares[name][updates] = scores["depth_shares"]
            self.qualities[name].append([updates, float(scores["metrics"][metric])])
            if has_line:
                self._log_samples(name, store, outcomes, epoch)
            has_loss = metric != "loss" and "loss" in scores["metrics"]  # Inputs in windows have none.
            loss = f"loss {scores['metrics']['loss']:.3f}, " if has_loss else ""
            quality = f"{name or 'validation'} {metric} {scores['metrics'][metric]:.4f}"
            lines.append(f"{quality}, {loss}{scores['mean_steps']:.2f} steps")
        if has_line:
            self.next_line = module.progress + 1 / _LINES
            say(f"epoch {epoch:>3} {module.progress:>4.0%} {seconds:>5.0f} s   " + f"\n{'':25}".join(lines))
        if seconds >= self.next_figure + _SECONDS_A_FIGURE:
            self.next_figure = seconds
            self._log_depths()

    @optional("the figure of depth in training")
    def _log_depths(self) -> None:
        if self.tracker is None:
            return
        for name, history in self.shares.items():
            figure = depths_in_training(history, self.module.config.core.max_steps)
            self.tracker.log_figure(figure, under(name, "depth_in_training.png"))

    @optional("the table of validation samples")
    def _log_samples(self, stream: str, store: SampleStore, outcomes: Mapping[int, Outcome], epoch: int) -> None:
        rows = []
        for index in list(outcomes)[:: math.ceil(len(outcomes) / _SAMPLES)]:
            if row := store.task.sample_row(outcomes[index].answer, store.targets[index]):
                rows.append({"epoch": epoch, "example": store.examples[index].where, **row})
        if rows and self.tracker:
            self.tracker.log_samples(rows, under(stream, "validation_samples.json"))

    @optional("tracking the losses")
    def _log_training(self) -> None:
        if self.recent and self.tracker:
            means = {name: sum(values) / len(values) for name, values in self.recent.items()}
            self.tracker.log_metrics({**means, "train/progress": self.module.progress}, self.module.position.updates)
        self.recent.clear()
