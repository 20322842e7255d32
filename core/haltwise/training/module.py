"""The one LightningModule, which every task and every objective share."""

import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, final

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from haltwise.data.samples import Batch
from haltwise.deploy.inference import Outcome, infer, mean_steps
from haltwise.errors import HaltwiseError
from haltwise.halting.fixed import at_depths
from haltwise.halting.steering import Steering
from haltwise.training.optimizer import make_optimizer
from haltwise.training.preparation import Prepared
from haltwise.training.schedule import learning_rate_factor, training_progress

_UPDATES_A_LOOK, _EXAMPLES_A_LOOK = 5, 32  # At the executed depth, where there is a target for it.


@final
class HaltingModule(LightningModule):
    """Minimises task loss + weight * termination loss. It knows no modality, no task and no objective."""

    def __init__(self, streams: Mapping[str, Prepared]) -> None:
        super().__init__()
        self.names, self.streams = list(streams), list(streams.values())
        self.config = self.streams[0].bundle.config  # For the settings that all streams share.
        self.networks = nn.ModuleList(each.bundle.network for each in self.streams)
        self.progress = 0.0
        targets = [each.bundle.config.halting.target_steps for each in self.streams]
        self._steering = {index: Steering(target) for index, target in enumerate(targets) if target is not None}
        self._outcomes: dict[int, dict[int, Outcome]] = defaultdict(dict)

    def training_step(self, labelled: tuple[int, Batch, list[Any]]) -> dict[str, Tensor]:
        index, batch, targets = labelled
        stream, network = self.streams[index], self.streams[index].bundle.network
        for part in set(stream.bundle.config.freeze) - {"exits"}:  # No dropout, and no statistics that move.
            network.get_submodule(part).eval()
        if stream.folding is not None and self.progress < stream.folding.options.fit_share:
            return {"loss": self._finite(stream.folding.fit_loss(network.core, batch))}
        tokens, core, halting = network.encoder(batch), self.config.core, stream.bundle.config.halting
        if halting.sampled_depth and torch.rand(()) < halting.sampled_depth:
            depths = torch.randint(core.min_steps, core.max_steps + 1, (len(targets),))
            losses = at_depths(network, tokens, targets, depths)
        else:
            losses = stream.objective.losses(network, tokens, targets, self.progress)
        weight = (halting.weight or 0) * (self._steering[index].factor if index in self._steering else 1)
        loss = losses.task + weight * losses.termination
        loss = self._finite(loss if stream.folding is None else loss + stream.folding.chain_loss(losses.readout, batch))
        return {
            **({"halting_weight": torch.tensor(weight)} if index in self._steering else {}),
            "loss": loss if loss.requires_grad else loss.requires_grad_(),  # Only the gate may be unfrozen.
            "task_loss": losses.task.detach(),
            "termination_loss": losses.termination.detach(),
            "mean_steps": losses.readout.token_depths().float().mean(),
        }

    def _finite(self, loss: Tensor) -> Tensor:
        if not loss.isfinite():
            raise HaltwiseError(
                f"the loss is {loss.item()} at update {self.global_step + 1}, so training stopped. "
                "Lower optimizer.lr and optimizer.matrix_lr, or use trainer.precision=32."
            )
        return loss

    def on_train_start(self) -> None:
        has_update_limit = (self.trainer.max_epochs, self.trainer.max_steps) != (-1, -1)
        self._total_updates = self.trainer.estimated_stepping_batches if has_update_limit else float("inf")
        self._started = time.monotonic()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        config, seconds = self.config, time.monotonic() - self._started
        self.progress = training_progress(self.global_step, self._total_updates, seconds, config.trainer.max_time)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * learning_rate_factor(self.progress, config.optimizer.warmup)
        if self.global_step % _UPDATES_A_LOOK == 0:
            for index, steering in self._steering.items():
                stream = self.streams[index]
                steering.observe(self._executed_steps(stream), self.progress, stream.bundle.network.gate)

    def _executed_steps(self, stream: Prepared) -> float:
        """On a few validation examples, as prediction would run them."""
        store, generator = stream.validation, random.Random(self.global_step)
        samples = [store[index] for index in generator.sample(range(len(store)), min(len(store), _EXAMPLES_A_LOOK))]
        stream.bundle.network.eval()
        outcomes = infer(stream.bundle, samples, stream.watched_depth, _EXAMPLES_A_LOOK)
        stream.bundle.network.train()
        return mean_steps(outcomes)

    def validation_step(self, stretch: tuple[int, Sequence[int]]) -> None:
        """Validation halts, on the same path as prediction."""
        stream, indices = self.streams[stretch[0]], stretch[1]
        config, store = stream.bundle.config, stream.validation
        samples, targets = [store[index] for index in indices], [store.targets[index] for index in indices]
        outcomes = infer(stream.bundle, samples, stream.watched_depth, config.data.batch_size, targets)
        self._outcomes[stretch[0]].update(zip(indices, outcomes, strict=True))

    def take_validation_outcomes(self) -> dict[int, dict[int, Outcome]]:
        """By the index of their stream, and of their example."""
        outcomes, self._outcomes = self._outcomes, defaultdict(dict)
        return outcomes

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
        is_fused = self.device.type in ("cpu", "cuda") and self.trainer.precision == "32-true"
        networks, pretrained = (
            [each.bundle.network for each in self.streams],
            [each.pretrained for each in self.streams],
        )
        return make_optimizer(networks, self.config.optimizer, is_fused=is_fused, pretrained=set().union(*pretrained))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return tuple(each.to(device) if isinstance(each, Batch) else each for each in batch)
