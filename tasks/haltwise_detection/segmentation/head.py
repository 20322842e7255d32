"""A dense head: every token is a square of cells, and every cell has a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

import haltwise

UNKNOWN = -1


@final
@dataclass(frozen=True)
class Cells:
    logits: Float[Tensor, "batch token row column label"]
    positions: Float[Tensor, "batch token 2"]
    is_real: Bool[Tensor, "batch token"]
    stride: int


@final
class MaskHead(haltwise.Head):
    doubt_count = 1

    def __init__(self, dim: int, classes: int, *, cells: int, background: int = 0) -> None:
        super().__init__()
        self.cells, self.classes, self.background = cells, classes, background
        self.project = nn.Linear(dim, cells**2 * classes)

    def forward(self, readout: haltwise.Readout) -> Cells:
        logits = self.project(readout.values).float().unflatten(2, (self.cells, self.cells, self.classes))
        is_real = ~readout.is_padding & (readout.positions >= 0).all(dim=2)
        return Cells(logits, readout.positions, is_real, readout.stride)

    def loss(self, output: Cells, targets: Sequence[Tensor]) -> Float[Tensor, " batch"]:
        """Cross-entropy, and 1 less the soft IoU of an image's classes, in which a small one counts as a large one."""
        wanted = self._wanted(output, targets).flatten(1)
        is_known, logs = wanted != UNKNOWN, output.logits.flatten(1, 3).log_softmax(dim=2)
        truth = F.one_hot(wanted.clamp(min=0), self.classes) * is_known[..., None]
        nats = -(logs * truth).sum(dim=(1, 2)) / is_known.sum(dim=1).clamp(min=1)
        chances, sizes = logs.exp() * is_known[..., None], truth.sum(dim=1)
        shared = (chances * truth).sum(dim=1)
        missed = (1 - shared / (chances.sum(dim=1) + sizes - shared).clamp(min=1)) * (sizes > 0)
        return nats + missed.sum(dim=1) / (sizes > 0).sum(dim=1).clamp(min=1)

    def _wanted(self, output: Cells, targets: Sequence[Tensor]) -> Int[Tensor, "batch token row column"]:
        """The class at the middle of each cell."""
        within = (torch.arange(self.cells, device=output.logits.device) + 0.5) / self.cells
        places = ((output.positions.clamp(min=0)[..., None] + within) * output.stride).long()
        found = []
        for mask, (rows, columns) in zip(targets, places.transpose(1, 2), strict=True):
            edged = F.pad(mask.to(places.device), (0, 1, 0, 1), value=UNKNOWN)
            found.append(edged[rows.clamp(max=mask.shape[0])[:, :, None], columns.clamp(max=mask.shape[1])[:, None]])
        return torch.stack(found).long().masked_fill(~output.is_real[..., None, None], UNKNOWN)

    def marked_tokens(self, readout: haltwise.Readout, targets: Sequence[Tensor]) -> Bool[Tensor, "batch token"]:
        """Those with a cell of any class but the background."""
        with torch.no_grad():
            wanted = self._wanted(self.forward(readout), targets).flatten(2)
        return ((wanted != UNKNOWN) & (wanted != self.background)).any(dim=2)

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token doubt"]:
        """The chance that the least sure cell is wrong."""
        return 1 - self.beliefs(tokens).amax(dim=-1).amin(dim=-1, keepdim=True)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        return torch.softmax(self.project(values).float().unflatten(-1, (self.cells**2, self.classes)), dim=-1)

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """Halves with each token whose cells will, between them, move their chances by one whole class."""
        moved = (self.beliefs(early.values) - self.beliefs(final.values)).abs().sum(dim=(2, 3)) / 2
        segments = 0.5 ** (final.segment_sums(moved[..., None])[..., 0] / final.sizes.clamp(min=1))
        return haltwise.Adequacy(segments, segments.amin(dim=1))
