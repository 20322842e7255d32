"""The one LightningModule, which every task and every objective share."""

import time
from collections.abc import Sequence
from typing import Any, final

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from haltwise.data.samples import Batch
from haltwise.deploy.inference import Depth, Outcome, infer
from haltwise.errors import HaltwiseError
from haltwise.training.optimizer import make_optimizer
from haltwise.training.preparation import Prepared
from haltwise.training.schedule import learning_rate_factor, training_progress

_WATCHED_THRESHOLD = 0.9  # For the validation curves only: the threshold that ships is chosen afterwards.


@final
class HaltingModule(LightningModule):
    """Minimises task loss + weight * termination loss. It knows no modality, no task and no objective."""

    def __init__(self, prepared: Prepared) -> None:
        super().__init__()
        self.bundle, self.objective, self.validation = prepared.bundle, prepared.objective, prepared.validation
        self.network, self.halts = prepared.bundle.network, prepared.halts
        self.progress = 0.0
        self._outcomes: dict[int, Outcome] = {}

    def training_step(self, labelled: tuple[Batch, list[Any]]) -> dict[str, Tensor]:
        batch, targets = labelled
        losses = self.objective.losses(self.network, self.network.encoder(batch), targets, self.progress)
        loss = losses.task + self.bundle.config.halting.weight * losses.termination
        if not loss.isfinite():
            raise HaltwiseError(
                f"the loss is {loss.item()} at update {self.global_step + 1}, so training stopped. "
                "Lower optimizer.lr and optimizer.matrix_lr, or use trainer.precision=32."
            )
        return {
            "loss": loss,
            "task_loss": losses.task.detach(),
            "termination_loss": losses.termination.detach(),
            "mean_steps": losses.readout.token_depths().float().mean(),
        }

    def on_train_start(self) -> None:
        has_update_limit = (self.trainer.max_epochs, self.trainer.max_steps) != (-1, -1)
        self._total_updates = self.trainer.estimated_stepping_batches if has_update_limit else float("inf")
        self._started = time.monotonic()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        config, seconds = self.bundle.config, time.monotonic() - self._started
        self.progress = training_progress(self.global_step, self._total_updates, seconds, config.trainer.max_time)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * learning_rate_factor(self.progress, config.optimizer.warmup)

    def validation_step(self, indices: Sequence[int]) -> None:
        """Validation halts, on the same path as prediction."""
        config, store = self.bundle.config, self.validation
        threshold = _WATCHED_THRESHOLD if config.halting.threshold is None else config.halting.threshold
        depth = Depth(config.core.max_steps, threshold if self.halts else None)
        samples, targets = [store[index] for index in indices], [store.targets[index] for index in indices]
        outcomes = infer(self.bundle, samples, depth, config.data.batch_size, targets)
        self._outcomes.update(zip(indices, outcomes, strict=True))

    def take_validation_outcomes(self) -> dict[int, Outcome]:
        """By the index of their example."""
        outcomes, self._outcomes = self._outcomes, {}
        return outcomes

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
        is_fused = self.device.type in ("cpu", "cuda") and self.trainer.precision == "32-true"
        return make_optimizer(self.network, self.bundle.config.optimizer, is_fused=is_fused)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return (batch[0].to(device), batch[1]) if isinstance(batch, tuple) else batch
