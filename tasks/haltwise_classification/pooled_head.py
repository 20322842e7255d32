"""What the heads for one label, for several and for numbers have in common."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

import haltwise


class PooledHead(haltwise.Head):
    """A logit for each label, from the pooled read-out."""

    is_pooled = reads_pooled_only = True

    def __init__(
        self,
        dim: int,
        labels: int,
        dropout: float,
        hidden: bool | str,
        weights: Sequence[float] | None,
        norm_eps: float | None,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(dim, norm_eps) if norm_eps else nn.Identity()
        activation = nn.ReLU() if hidden == "relu" else nn.Tanh()
        self.hidden = nn.Sequential(nn.Linear(dim, dim), activation) if hidden else nn.Identity()
        self.project = nn.Linear(dim, labels)
        self.weights: Tensor | None
        self.register_buffer("weights", None if weights is None else torch.tensor(weights), persistent=False)

    def forward(self, readout: haltwise.Readout) -> Float[Tensor, "batch label"]:
        return self._logits(self.dropout(readout.pooled()))

    def _logits(self, pooled: Tensor) -> Tensor:
        logits: Tensor = self.project(self.hidden(self.norm(pooled)))
        return logits

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """An input is adequate as far as its answer is already the last step's.

        A segment is adequate as far as that answer would stand were every segment as far from its last read-out as
        this one is. Swapping in the one segment alone would pass them all in a long input, where each weighs little.
        """
        last = self._logits(pooled := final.pooled())
        whole = self._agreement(self._logits(early.pooled()), last)
        if final.sizes.shape[1] == 1:
            return haltwise.Adequacy(whole[:, None], whole)
        drift = early.segment_means() - final.segment_means()
        moved = self._logits(pooled[:, None] + drift.tile(pooled.shape[1] // drift.shape[2]))
        return haltwise.Adequacy(self._agreement(moved, last[:, None]), whole)

    @abstractmethod
    def _agreement(self, logits: Tensor, reference: Tensor) -> Tensor: ...
