"""A linear classifier on the pooled read-out."""

import math
from collections.abc import Sequence
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

import haltwise


@final
class ClassHead(haltwise.Head):
    signal_count = 4
    is_pooled = True

    def __init__(
        self,
        dim: int,
        classes: int,
        *,
        smoothing: float,
        dropout: float,
        hidden: bool = False,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.hidden, self.project = hidden_layer(dim, hidden), nn.Linear(dim, classes)
        self.smoothing = smoothing
        self.weights: Tensor | None
        self.register_buffer("weights", None if weights is None else torch.tensor(weights), persistent=False)

    def forward(self, readout: haltwise.Readout) -> Float[Tensor, "batch label"]:
        return self._logits(self.dropout(readout.pooled()))

    def _logits(self, pooled: Tensor) -> Tensor:
        logits: Tensor = self.project(self.hidden(pooled))
        return logits

    def loss(self, output: Float[Tensor, "batch label"], targets: Sequence[int]) -> Float[Tensor, " batch"]:
        ids = torch.tensor(targets, device=output.device)
        nats = F.cross_entropy(output.float(), ids, reduction="none", label_smoothing=self.smoothing * self.training)
        return nats * self.weights[ids] if self.training and self.weights is not None else nats

    def signals(self, pooled: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch signal"]:
        """The best probability, its lead over the second as a difference and as a log ratio, and the entropy."""
        logs = self._logits(pooled).float().log_softmax(dim=1)
        first, second = logs.topk(2, dim=1).values.unbind(dim=1)
        entropy = -(logs.exp() * logs).sum(dim=1) / math.log(logs.shape[1])
        return torch.stack([first.exp(), first.exp() - second.exp(), first - second, entropy], dim=1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        return torch.softmax(self._logits(values).float(), dim=-1)[..., None, :]

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """An input is adequate as far as its answer is already the last step's.

        A segment is adequate as far as that answer would stand were every segment as far from its last read-out as
        this one is. Swapping in the one segment alone would pass them all in a long input, where each weighs little.
        """
        last, moved = self._logits(final.pooled()), self._logits(moved_by_segment(early, final))
        return haltwise.Adequacy(agreement(moved, last[:, None]), agreement(self._logits(early.pooled()), last))


def hidden_layer(dim: int, is_wanted: bool) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, dim), nn.Tanh()) if is_wanted else nn.Identity()


def moved_by_segment(early: haltwise.Readout, final: haltwise.Readout) -> Float[Tensor, "batch segment pooled"]:
    """The last pooled read-out, were every token as far from its own as each segment is."""
    if final.sizes.shape[1] == 1:
        return early.pooled()[:, None]
    pooled, drift = final.pooled(), early.segment_means() - final.segment_means()
    return pooled[:, None] + drift.tile(pooled.shape[1] // drift.shape[2])


def agreement(logits: Tensor, reference: Tensor) -> Tensor:
    """0 where the best labels differ; else the probability that the two distributions have in common.

    Labels alone nearly always agree on data that the model has fitted, and would leave the gate nothing to rank by.
    """
    overlap = torch.minimum(logits.float().softmax(dim=-1), reference.float().softmax(dim=-1)).sum(dim=-1)
    return overlap * (logits.argmax(dim=-1) == reference.argmax(dim=-1))
