"""The one LightningModule, which every task and every objective share."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, final

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from haltwise.data.loading import BatchSampler, RankBatch, StreamData
from haltwise.data.seeding import derive_seed, reseed
from haltwise.halting.depth import DepthController
from haltwise.halting.rollouts import at_depths
from haltwise.training.checkpoint import Position
from haltwise.training.divergence import DivergenceCheck
from haltwise.training.optimizer import learning_rate_factor, make_optimizer, training_progress
from haltwise.training.preparation import Prepared
from haltwise.training.process_group import ProcessGroup
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.policy import Outcome, mean_steps
from haltwise_runtime.running import chunks, infer

_CONTROL_INTERVAL, _CONTROL_EXAMPLES = 5, 32  # Updates between measurements of depth, and examples in each.
_CONTROLLERS = "steering"  # Their key in a checkpoint.


@final
class HaltingModule(LightningModule):
    """Minimises task loss + weight * termination loss. It knows no modality, no task and no objective."""

    def __init__(self, streams: Mapping[str, Prepared], group: ProcessGroup, position: Position) -> None:
        super().__init__()
        self.names, self.streams, self.group, self.position = list(streams), list(streams.values()), group, position
        self.config = self.streams[0].loaded.config  # For the settings that all streams share.
        self.networks = nn.ModuleList(each.loaded.network for each in self.streams)
        data = [StreamData(each.train, each.loaded.config.data, each.places_a_token) for each in self.streams]
        self.batch_sampler = BatchSampler(data, seed=self.config.seed, limit=self.config.trainer.limit_train_batches)
        self.is_stopping = False  # Once a signal has come.
        targets = [each.loaded.config.halting.target_steps for each in self.streams]
        self._controllers = {
            index: DepthController(target) for index, target in enumerate(targets) if target is not None
        }
        self._outcomes: dict[int, dict[int, Outcome]] = defaultdict(dict)
        self._restored: Mapping[str, Any] = {}
        self._loader: Any = None

    @property
    def progress(self) -> float:
        """From 0 to 1, and the same in every process."""
        limits, position = self.config.trainer, self.position
        updates_an_epoch = math.ceil(len(self.batch_sampler) / limits.accumulate_grad_batches)
        total = min((limits.max_epochs or math.inf) * updates_an_epoch, limits.max_steps or math.inf)
        return training_progress(position.updates, total, position.seconds, limits.max_time)

    def train_dataloader(self) -> Any:
        """What is left of the epoch. It is the same loader each time, which keeps its workers."""
        position, group = self.position, self.group
        self._loader = self._loader or self.batch_sampler.loader(position.epoch, rank=group.rank, ranks=group.size)
        self._loader.sampler[:] = list(self.batch_sampler.keys(position.epoch))[position.batch :]
        return self._loader

    def val_dataloader(self) -> Any:
        """Ranges of indices, the same in every process."""
        ranges = [
            (index, indices)
            for index, each in enumerate(self.streams)
            for indices in chunks(range(len(each.validation)), each.loaded.config.data.batch_size * self.group.size)
        ]
        return dict.fromkeys(ranges).keys()  # Lightning would take a sequence for several loaders.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        config, position, progress = self.config, self.position, self.progress
        for rates in self.trainer.optimizers[0].param_groups:
            rates["lr"] = rates["peak_lr"] * learning_rate_factor(progress, config.optimizer.warmup)
        for index, controller in self._controllers.items() if position.updates % _CONTROL_INTERVAL == 0 else ():
            stream = self.streams[index]
            controller.observe(self.group.broadcast(self._executed_steps(stream)), progress, stream.loaded.network.gate)
        # So there is no random state to save.
        reseed(*(place := (config.seed, "batch", position.epoch, position.batch, self.group.rank)))
        if self.device.type != "cpu":
            torch.manual_seed(derive_seed(*place))

    def training_step(self, rank_batch: RankBatch) -> dict[str, Tensor]:
        stream, figures = self.streams[rank_batch.stream], self._losses(rank_batch)
        self._check = DivergenceCheck(stream, rank_batch, self.group, self.position.updates + 1)
        self._check.loss(figures["loss"])
        loss = figures["loss"] * rank_batch.weight
        if not loss.requires_grad:  # Only the gate may be unfrozen. Without a gradient, the others would wait forever.
            loss = loss + 0 * next(each for each in self.parameters() if each.requires_grad).sum()
        return {**figures, "loss": loss}

    def _losses(self, rank_batch: RankBatch) -> dict[str, Tensor]:
        stream, batch, targets = self.streams[rank_batch.stream], rank_batch.batch, rank_batch.targets
        network, controller = stream.loaded.network, self._controllers.get(rank_batch.stream)
        for part in set(stream.loaded.config.freeze) - {"exits"}:  # No dropout, and no statistics that move.
            network.get_submodule(part).eval()
        if stream.folding is not None and self.progress < stream.folding.options.fit_share:
            return {"loss": stream.folding.fit_loss(network.core, batch)}
        tokens, core, halting = network.tokens(batch, targets), self.config.core, stream.loaded.config.halting
        if halting.sampled_depth and torch.rand(()) < halting.sampled_depth:
            depths = torch.randint(core.min_steps, core.max_steps + 1, (len(targets),))
            losses = at_depths(network, tokens, targets, depths)
        else:
            losses = stream.objective.losses(network, tokens, targets, self.progress)
        weight = (halting.weight or 0) * (controller.factor if controller else 1)
        loss = losses.task + weight * losses.termination
        return {
            **({"halting_weight": torch.tensor(weight)} if controller else {}),
            "loss": loss if stream.folding is None else loss + stream.folding.chain_loss(losses.readout, batch),
            "task_loss": losses.task.detach(),
            "termination_loss": losses.termination.detach(),
            "mean_steps": losses.readout.token_depths().float().mean(),
        }

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.trainer.precision != "16-mixed":  # There, overflow is how the loss scale is found.
            self._check.gradients(self)

    def _executed_steps(self, stream: Prepared) -> float:
        """On a few validation examples, as prediction would run them."""
        store, generator = stream.validation, random.Random(self.position.updates)
        samples = [store[index] for index in generator.sample(range(len(store)), min(len(store), _CONTROL_EXAMPLES))]
        stream.loaded.network.eval()
        outcomes = infer(stream.loaded, samples, stream.watched_policy, _CONTROL_EXAMPLES)
        stream.loaded.network.train()
        return mean_steps(outcomes)

    def validation_step(self, part: tuple[int, Sequence[int]]) -> None:
        """Validation halts, on the same path as prediction. Each example goes to one process."""
        number, everyones = part
        stream, indices = self.streams[number], everyones[self.group.rank :: self.group.size]
        if self.is_stopping:
            return
        config, store = stream.loaded.config, stream.validation
        samples, targets = [store[index] for index in indices], [store.targets[index] for index in indices]
        outcomes = infer(
            stream.loaded,
            samples,
            stream.watched_policy,
            config.data.batch_size,
            partial(stream.loaded.run, targets=targets),
        )
        self._outcomes[number].update(zip(indices, outcomes, strict=True))

    def take_validation_outcomes(self) -> dict[int, dict[int, Outcome]]:
        """Of all processes, by the index of their stream and of their example. None if a signal cut it short."""
        everyones = self.group.gather(None if self.is_stopping else self._outcomes)
        self._outcomes, parts = defaultdict(dict), [each for each in everyones if each is not None]
        if len(parts) < len(everyones):
            return {}
        return {stream: dict(sorted(pair for each in parts for pair in each[stream].items())) for stream in parts[0]}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        is_fused = self.device.type in ("cpu", "cuda")
        networks = [each.loaded.network for each in self.streams]
        pretrained = {weight for each in self.streams for weight in each.pretrained}
        made = make_optimizer(networks, self.config.optimizer, is_fused=is_fused, pretrained=pretrained)
        if self._restored:
            names = {weight: name for name, weight in self.named_parameters()}
            made.restore({weight: self._restored["optimizer"].get(name) for weight, name in names.items()})
            if self._restored["precision"]:
                self.trainer.precision_plugin.load_state_dict(self._restored["precision"])
        self._restored = {}
        return made

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return replace(batch, batch=batch.batch.to(device)) if isinstance(batch, RankBatch) else batch

    def snapshot(self) -> dict[str, Any]:
        """All that the next update depends on, but for the position."""
        state = self.trainer.optimizers[0].state
        return {
            "weights": dict(self.state_dict()),
            "optimizer": {name: state[weight] for name, weight in self.named_parameters() if state.get(weight)},
            "precision": self.trainer.precision_plugin.state_dict(),
            _CONTROLLERS: {index: each.state for index, each in self._controllers.items()},
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        try:
            self.load_state_dict(snapshot["weights"])
        except RuntimeError as error:
            raise HaltwiseError(
                "the checkpoint's weights do not fit this model. Use the plugins' versions that the run began with."
            ) from error
        for index, controller in self._controllers.items():
            controller.state = snapshot[_CONTROLLERS][index]
        self._restored = snapshot
