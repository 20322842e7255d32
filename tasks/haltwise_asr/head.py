"""A CTC head: a unit, or a blank, from every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

import haltwise
from haltwise_runtime.decoding.speech.vocabulary import BLANK


@final
@dataclass(frozen=True)
class Emissions:
    log_probabilities: Float[Tensor, "batch frame unit"]
    lengths: Int[Tensor, " batch"]
    stride: int


def frames_needed(ids: Sequence[int]) -> int:
    """A frame for each unit, and a blank between two that are alike."""
    return len(ids) + sum(first == second for first, second in pairwise(ids))


@final
class CtcHead(haltwise.Head):
    doubt_count = 2

    def __init__(self, dim: int, units: int, *, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Linear(dim, units)

    def forward(self, readout: haltwise.Readout) -> Emissions:
        frames, lengths = _along_last_axis(readout)
        return Emissions(self.project(self.dropout(frames)).float().log_softmax(dim=2), lengths, readout.stride)

    def loss(self, output: Emissions, targets: Sequence[Sequence[int]]) -> Float[Tensor, " batch"]:
        """Nats a unit. Clips that are too short were listed before training; here only a faster tempo makes one so."""
        logs = output.log_probabilities.transpose(0, 1)
        logs = logs.cpu() if logs.is_mps else logs  # MPS has no CTC in torch 2.11.
        ids = torch.tensor(list(chain.from_iterable(targets)), dtype=torch.long, device=logs.device)
        counts = torch.tensor([len(each) for each in targets], device=logs.device)
        lengths = output.lengths.to(logs.device)
        nats = F.ctc_loss(logs, ids, lengths, counts, BLANK, reduction="none", zero_infinity=self.training)
        return (nats / counts.clamp(min=1)).to(output.log_probabilities.device)

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token doubt"]:
        """The chance that the best symbol is wrong, and that the frame is no blank."""
        probabilities = self.project(tokens).float().softmax(dim=-1)
        return 1 - torch.stack([probabilities.amax(dim=-1), probabilities[..., BLANK]], dim=-1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        return torch.softmax(self.project(values).float(), dim=-1)[..., None, :]

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """The chance that every frame already says what it will after the last step."""
        now, last = (self.project(each.values).float().softmax(dim=2) for each in (early, final))
        agreement = torch.minimum(now, last).sum(dim=2) * (now.argmax(dim=2) == last.argmax(dim=2))
        logs = final.segment_sums(agreement.clamp(1e-6, 1).log()[..., None])[..., 0]
        return haltwise.Adequacy(logs.exp(), logs.sum(dim=1).exp())


def _along_last_axis(readout: haltwise.Readout) -> tuple[Float[Tensor, "batch frame dim"], Int[Tensor, " batch"]]:
    """A sequence as it is. A grid, such as a line of print, is read from left to right, a column a frame."""
    is_real = ~readout.is_padding
    if readout.positions.shape[2] == 1:
        return readout.values, is_real.sum(dim=1)
    in_column = F.one_hot(readout.positions[..., -1].long()).transpose(1, 2) * is_real[:, None]  # batch, frame, token
    heights = in_column.sum(dim=2, keepdim=True)
    return (in_column / heights.clamp(min=1)) @ readout.values, heights.count_nonzero(dim=(1, 2))
