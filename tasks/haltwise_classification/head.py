"""A linear classifier on the pooled read-out."""

import math
from collections.abc import Sequence
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise_classification.pooled_head import PooledHead


@final
class ClassHead(PooledHead):
    signal_count = 4

    def __init__(
        self,
        dim: int,
        classes: int,
        *,
        smoothing: float,
        dropout: float,
        hidden: bool | str = False,
        norm_eps: float | None = None,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(dim, classes, dropout, hidden, weights, norm_eps)
        self.smoothing = smoothing

    def loss(self, output: Float[Tensor, "batch label"], targets: Sequence[int]) -> Float[Tensor, " batch"]:
        ids = torch.tensor(targets, device=output.device)
        nats = F.cross_entropy(output.float(), ids, reduction="none", label_smoothing=self.smoothing * self.training)
        return nats * self.weights[ids] if self.training and self.weights is not None else nats

    def signals(self, pooled: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch signal"]:
        """The best probability, its lead over the second as a difference and as a log ratio, and the entropy."""
        logs = self._logits(pooled).float().log_softmax(dim=1)
        first, second = logs.topk(2, dim=1).values.unbind(dim=1)
        entropy = (logs.exp() * logs).sum(dim=1) / -math.log(logs.shape[1])
        return torch.stack([best := first.exp(), best - second.exp(), first - second, entropy], dim=1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        return torch.softmax(self._logits(values).float(), dim=-1)[..., None, :]

    def _agreement(self, logits: Tensor, reference: Tensor) -> Tensor:
        return agreement(logits, reference)


def agreement(logits: Tensor, reference: Tensor) -> Tensor:
    """0 where the best labels differ; else the probability that the two distributions have in common.

    Labels alone nearly always agree on data that the model has fitted, and would leave the gate nothing to rank by.
    """
    overlap = torch.minimum(logits.float().softmax(dim=-1), reference.float().softmax(dim=-1)).sum(dim=-1)
    return overlap * (logits.argmax(dim=-1) == reference.argmax(dim=-1))
