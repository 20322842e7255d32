"""A label from every segment, or from every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import haltwise
from haltwise_classification.head import agreement


@final
@dataclass(frozen=True)
class Tags:
    """A unit is a segment, or a token, which answers for the `stride` places that it covers."""

    logits: Float[Tensor, "batch unit label"]
    is_real: Bool[Tensor, "batch unit"]
    stride: int

    def spread(self, count: int) -> tuple[Tensor, Tensor]:
        """The logits and the mask of the first `count` tagged things."""
        units = torch.arange(count, device=self.logits.device) // self.stride
        kept = units.clamp(max=self.logits.shape[1] - 1)
        return self.logits[:, kept], self.is_real[:, kept] & (units == kept)


@final
class TagHead(haltwise.Head):
    doubt_count = 1

    def __init__(
        self,
        dim: int,
        classes: int,
        *,
        by_segment: bool,
        dropout: float,
        weights: Sequence[float] | None,
        first_token: bool = False,
        by_piece: bool = False,
    ) -> None:
        """If it answers `by_piece`, it gives logits for every token, and the task picks those that count."""
        super().__init__()
        self.by_segment, self.first_token, self.by_piece = by_segment, first_token, by_piece
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Linear(dim, classes)
        self.weights: Tensor | None
        self.register_buffer("weights", None if weights is None else torch.tensor(weights), persistent=False)

    def forward(self, readout: haltwise.Readout) -> Tags:
        if self.by_segment and not self.by_piece:
            return Tags(self.project(self.dropout(self._segments(readout))).float(), readout.sizes > 0, 1)
        return Tags(self.project(self.dropout(readout.values)).float(), ~readout.is_padding, readout.stride)

    def _segments(self, readout: haltwise.Readout) -> Float[Tensor, "batch segment dim"]:
        if not self.first_token:
            return readout.segment_means()
        is_passed = readout.is_padding | (readout.positions < 0).any(dim=2)
        columns = torch.ones_like(readout.segment).cumsum(dim=1) - 1
        last = columns[:, -1:]  # A tensor, since a graph would fix a number.
        places = torch.where(is_passed, last, columns)
        firsts = last.expand_as(readout.sizes).scatter_reduce(1, readout.segment, places, "amin")
        return readout.values.gather(1, firsts[..., None].expand(-1, -1, readout.values.shape[2]))

    def loss(self, output: Tags, targets: Sequence[Tensor]) -> Float[Tensor, " batch"]:
        """Nats a tag. A word that augmentation has dropped counts for nothing."""
        ids = pad_sequence(list(targets), batch_first=True, padding_value=-1).to(output.logits.device)
        logits, is_real = output.spread(ids.shape[1])
        ids, weights = ids.masked_fill(~is_real, -1), self.weights if self.training else None
        nats: Tensor = F.cross_entropy(logits.transpose(1, 2), ids, weights, ignore_index=-1, reduction="none")
        return nats.sum(dim=1) / ids.ge(0).sum(dim=1).clamp(min=1)

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token doubt"]:
        return 1 - self.beliefs(tokens).amax(dim=-1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        return torch.softmax(self.project(values).float(), dim=-1)[..., None, :]

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """The chance that every tag is already what it will be after the last step."""
        now, last = (self.project(self._segments(each) if self.by_segment else each.values) for each in (early, final))
        logs = agreement(now, last).clamp(1e-6, 1).log()
        logs = logs * (final.sizes > 0) if self.by_segment else final.segment_sums(logs[..., None])[..., 0]
        return haltwise.Adequacy(logs.exp(), logs.sum(dim=1).exp())
