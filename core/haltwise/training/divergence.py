"""Stops a run, in all of its processes, before a number that is not finite reaches the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NoReturn, final

import torch
from torch import Tensor, nn

from haltwise.data.loading import RankBatch
from haltwise.training.preparation import Prepared
from haltwise.training.process_group import ProcessGroup, SharedError

_SHOWN = 8


@final
@dataclass(frozen=True)
class DivergenceCheck:
    """Of one batch. It names the examples that are to blame."""

    stream: Prepared
    rank_batch: RankBatch
    group: ProcessGroup
    update: int

    def loss(self, loss: Tensor) -> None:
        is_finite = bool(loss.isfinite())
        if self.group.sums([not is_finite])[0]:
            value = next(each for each in self.group.gather(None if is_finite else loss.item()) if each is not None)
            self._stop(f"the loss is {value}")

    def gradients(self, model: nn.Module) -> None:
        """They have been averaged, so every process sees the same."""
        if not nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None]).isfinite():
            self._stop("the gradient is not finite")

    def _stop(self, what: str) -> NoReturn:
        everyones = self.group.gather((self.rank_batch.indices, self._culprits()))
        batch, culprits = (sorted({index for each in everyones for index in each[part]}) for part in (0, 1))
        lower = "lower optimizer.lr and optimizer.matrix_lr, or use trainer.precision=32, and pass --resume"
        if 0 < len(culprits) < len(batch):
            who, way_out = f"It comes from {self._named(culprits)}", f"Mend that data and start again; or {lower}"
        else:
            who, way_out = f"The batch held {self._named(batch)}", lower.capitalize()
        raise SharedError(
            f"{what} at update {self.update}, so training stopped. {who}. The last checkpoint is kept. {way_out}."
        )

    @torch.no_grad()
    def _culprits(self) -> list[int]:
        """The examples whose own loss, at full depth, is not finite."""
        network, targets = self.stream.loaded.network, self.rank_batch.targets
        losses = network.head.loss(network.head(network.core(network.tokens(self.rank_batch.batch, targets))), targets)
        return list(compress(self.rank_batch.indices, (~losses.isfinite()).tolist()))

    def _named(self, indices: Sequence[int]) -> str:
        more = f" and {len(indices) - _SHOWN} more" if indices[_SHOWN:] else ""
        return ", ".join(self.stream.train.examples[index].where for index in indices[:_SHOWN]) + more
