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

    def __init__(self, dim: int, classes: int, *, smoothing: float, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Linear(dim, classes)
        self.smoothing = smoothing

    def forward(self, readout: haltwise.Readout) -> Float[Tensor, "batch label"]:
        logits: Tensor = self.project(self.dropout(readout.pooled()))
        return logits

    def loss(self, output: Float[Tensor, "batch label"], targets: Sequence[int]) -> Float[Tensor, " batch"]:
        ids = torch.tensor(targets, device=output.device)
        return F.cross_entropy(output.float(), ids, reduction="none", label_smoothing=self.smoothing * self.training)

    def signals(self, pooled: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch signal"]:
        """The best probability, its lead over the second as a difference and as a log ratio, and the entropy."""
        logs = self.project(pooled).float().log_softmax(dim=1)
        first, second = logs.topk(2, dim=1).values.unbind(dim=1)
        entropy = -(logs.exp() * logs).sum(dim=1) / math.log(logs.shape[1])
        return torch.stack([first.exp(), first.exp() - second.exp(), first - second, entropy], dim=1)

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """An input is adequate if its answer is already the last step's.

        A segment is adequate if that answer would stand were every segment as far from its last read-out as this
        one is. Swapping in the one segment alone would pass them all in a long input, where each weighs little.
        """
        last = self.project(final.pooled())
        answer = last.argmax(dim=1)
        moved = last[:, None] + F.linear(early.segment_means() - final.segment_means(), self.project.weight)
        return haltwise.Adequacy(
            segments=(moved.argmax(dim=2) == answer[:, None]).float(),
            inputs=(self.project(early.pooled()).argmax(dim=1) == answer).float(),
        )
