"""The one LightningModule, which every task and every objective share."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, final

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from haltwise.data.loading import Course, Feed, Share
from haltwise.data.seeding import derive_seed, reseed
from haltwise.deploy.depths import Outcome, mean_steps
from haltwise.deploy.inference import chunks, infer
from haltwise.errors import HaltwiseError
from haltwise.halting.fixed import at_depths
from haltwise.halting.steering import Steering
from haltwise.training.checkpoint import Position
from haltwise.training.divergence import check_gradients, check_loss
from haltwise.training.optimizer import make_optimizer
from haltwise.training.preparation import Prepared
from haltwise.training.schedule import learning_rate_factor, training_progress
from haltwise.training.team import Team

_UPDATES_A_LOOK, _EXAMPLES_A_LOOK = 5, 32  # At the executed depth, where there is a target for it.


@final
class HaltingModule(LightningModule):
    """Minimises task loss + weight * termination loss. It knows no modality, no task and no objective."""

    def __init__(self, streams: Mapping[str, Prepared], team: Team, position: Position) -> None:
        super().__init__()
        self.names, self.streams, self.team, self.position = list(streams), list(streams.values()), team, position
        self.config = self.streams[0].bundle.config  # For the settings that all streams share.
        self.networks = nn.ModuleList(each.bundle.network for each in self.streams)
        feeds = [Feed(each.train, each.bundle.config.data, each.places_a_token) for each in self.streams]
        self.course = Course(feeds, seed=self.config.seed, limit=self.config.trainer.limit_train_batches)
        self.is_stopping = False  # Once a signal has come.
        targets = [each.bundle.config.halting.target_steps for each in self.streams]
        self._steering = {index: Steering(target) for index, target in enumerate(targets) if target is not None}
        self._outcomes: dict[int, dict[int, Outcome]] = defaultdict(dict)
        self._restored: Mapping[str, Any] = {}

    @property
    def progress(self) -> float:
        """From 0 to 1, and the same in every process."""
        limits, position = self.config.trainer, self.position
        by_epochs = (limits.max_epochs or math.inf) * math.ceil(len(self.course) / limits.accumulate_grad_batches)
        total = min(by_epochs, limits.max_steps or math.inf)
        return training_progress(position.updates, total, position.seconds, limits.max_time)

    def train_dataloader(self) -> Any:
        """What is left of the epoch."""
        position, team = self.position, self.team
        return self.course.loader(position.epoch, skip=position.batch, rank=team.rank, ranks=team.size)

    def val_dataloader(self) -> Any:
        """Ranges of indices, the same in every process."""
        stretches = [
            (index, indices)
            for index, each in enumerate(self.streams)
            for indices in chunks(range(len(each.validation)), each.bundle.config.data.batch_size * self.team.size)
        ]
        return dict.fromkeys(stretches).keys()  # Lightning would take a sequence for several loaders.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        config, position, progress = self.config, self.position, self.progress
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * learning_rate_factor(progress, config.optimizer.warmup)
        for index, steering in self._steering.items() if position.updates % _UPDATES_A_LOOK == 0 else ():
            stream = self.streams[index]
            steering.observe(self.team.from_leader(self._executed_steps(stream)), progress, stream.bundle.network.gate)
        # So there is no random state to save.
        reseed(*(place := (config.seed, "batch", position.epoch, position.batch, self.team.rank)))
        if self.device.type != "cpu":
            torch.manual_seed(derive_seed(*place))

    def training_step(self, share: Share) -> dict[str, Tensor]:
        self._share, figures = share, self._losses(share)
        check_loss(figures["loss"], self.streams[share.stream], share, self.team, self.position)
        loss = figures["loss"] * share.weight
        if not loss.requires_grad:  # Only the gate may be unfrozen. Without a gradient, the others would wait forever.
            loss = loss + 0 * next(each for each in self.parameters() if each.requires_grad).sum()
        return {**figures, "loss": loss}

    def _losses(self, share: Share) -> dict[str, Tensor]:
        stream, batch, targets = self.streams[share.stream], share.batch, share.targets
        network, steering = stream.bundle.network, self._steering.get(share.stream)
        for part in set(stream.bundle.config.freeze) - {"exits"}:  # No dropout, and no statistics that move.
            network.get_submodule(part).eval()
        if stream.folding is not None and self.progress < stream.folding.options.fit_share:
            return {"loss": stream.folding.fit_loss(network.core, batch)}
        tokens, core, halting = network.tokens(batch, targets), self.config.core, stream.bundle.config.halting
        if halting.sampled_depth and torch.rand(()) < halting.sampled_depth:
            depths = torch.randint(core.min_steps, core.max_steps + 1, (len(targets),))
            losses = at_depths(network, tokens, targets, depths)
        else:
            losses = stream.objective.losses(network, tokens, targets, self.progress)
        weight = (halting.weight or 0) * (steering.factor if steering else 1)
        loss = losses.task + weight * losses.termination
        return {
            **({"halting_weight": torch.tensor(weight)} if steering else {}),
            "loss": loss if stream.folding is None else loss + stream.folding.chain_loss(losses.readout, batch),
            "task_loss": losses.task.detach(),
            "termination_loss": losses.termination.detach(),
            "mean_steps": losses.readout.token_depths().float().mean(),
        }

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.trainer.precision != "16-mixed":  # There, overflow is how the loss scale is found.
            check_gradients(self, self.streams[self._share.stream], self._share, self.team, self.position)

    def _executed_steps(self, stream: Prepared) -> float:
        """On a few validation examples, as prediction would run them."""
        store, generator = stream.validation, random.Random(self.position.updates)
        samples = [store[index] for index in generator.sample(range(len(store)), min(len(store), _EXAMPLES_A_LOOK))]
        stream.bundle.network.eval()
        outcomes = infer(stream.bundle, samples, stream.watched_depth, _EXAMPLES_A_LOOK)
        stream.bundle.network.train()
        return mean_steps(outcomes)

    def validation_step(self, stretch: tuple[int, Sequence[int]]) -> None:
        """Validation halts, on the same path as prediction. Each example goes to one process."""
        stream, indices = self.streams[stretch[0]], stretch[1][self.team.rank :: self.team.size]
        if self.is_stopping:
            return
        config, store = stream.bundle.config, stream.validation
        samples, targets = [store[index] for index in indices], [store.targets[index] for index in indices]
        outcomes = infer(stream.bundle, samples, stream.watched_depth, config.data.batch_size, targets)
        self._outcomes[stretch[0]].update(zip(indices, outcomes, strict=True))

    def take_validation_outcomes(self) -> dict[int, dict[int, Outcome]]:
        """Of all processes, by the index of their stream and of their example. None if a signal cut it short."""
        everyones = self.team.gather(None if self.is_stopping else self._outcomes)
        self._outcomes, parts = defaultdict(dict), [each for each in everyones if each is not None]
        if len(parts) < len(everyones):
            return {}
        return {stream: dict(sorted(pair for each in parts for pair in each[stream].items())) for stream in parts[0]}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
        is_fused = self.device.type in ("cpu", "cuda") and self.trainer.precision == "32-true"
        networks, pretrained = (
            [each.bundle.network for each in self.streams],
            [each.pretrained for each in self.streams],
        )
        made = make_optimizer(networks, self.config.optimizer, is_fused=is_fused, pretrained=set().union(*pretrained))
        if self._restored:
            names = {weight: name for name, weight in self.named_parameters()}
            made.restore({weight: self._restored["optimizer"].get(name) for weight, name in names.items()})
            if self._restored["precision"]:
                self.trainer.precision_plugin.load_state_dict(self._restored["precision"])
        self._restored = {}
        return made

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return replace(batch, batch=batch.batch.to(device)) if isinstance(batch, Share) else batch

    def snapshot(self) -> dict[str, Any]:
        """All that the next update depends on, but for the position."""
        state = self.trainer.optimizers[0].state
        return {
            "weights": dict(self.state_dict()),
            "optimizer": {name: state[weight] for name, weight in self.named_parameters() if state.get(weight)},
            "precision": self.trainer.precision_plugin.state_dict(),
            "steering": {index: each.state for index, each in self._steering.items()},
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        try:
            self.load_state_dict(snapshot["weights"])
        except RuntimeError as error:
            raise HaltwiseError(
                "the checkpoint's weights do not fit this model. Use the plugins' versions that the run began with."
            ) from error
        for index, steering in self._steering.items():
            steering.state = snapshot["steering"][index]
        self._restored = snapshot
