"""For each token, a logit that the answer starts there, and one that it ends there."""

from collections.abc import Sequence
from typing import NamedTuple, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor, nn

import haltwise

_NEVER = -1e4
_LOGIT_SCALE = 6  # A fine-tuned model's logits lie within about twice this of 0.


class SpanTarget(NamedTuple):
    first: int
    last: int
    allowed: NDArray[np.int64]  # The tokens of the context, and the first of all, which stands for no answer.


@final
class SpanHead(haltwise.Head):
    doubt_count = 2

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.project = nn.Dropout(dropout), nn.Linear(dim, 2)

    def forward(self, readout: haltwise.Readout) -> Float[Tensor, "batch token 2"]:
        logits: Tensor = self.project(self.dropout(readout.values))
        return logits.float()

    def loss(self, output: Float[Tensor, "batch token 2"], targets: Sequence[SpanTarget]) -> Float[Tensor, " batch"]:
        is_barred = np.ones(output.shape[:2], np.bool_)
        for row, target in zip(is_barred, targets, strict=True):
            row[target.allowed] = False
        logits = output.masked_fill(torch.from_numpy(is_barred).to(output.device)[..., None], _NEVER)
        ends = torch.tensor([each[:2] for each in targets], device=output.device)
        return F.cross_entropy(logits, ends, reduction="none").mean(dim=1)

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token 2"]:
        return torch.sigmoid(self.project(tokens).float() / _LOGIT_SCALE)

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """A segment is adequate as far as the answer lies elsewhere, both now and in the end."""
        now, last = (self._chances(each) for each in (early, final))
        held = final.segment_sums(torch.maximum(now, last)).amax(dim=2).clamp(max=1)
        return haltwise.Adequacy(1 - held, torch.minimum(now, last).sum(dim=1).amin(dim=1))

    def _chances(self, readout: haltwise.Readout) -> Float[Tensor, "batch token 2"]:
        logits: Tensor = self.project(readout.values)
        return logits.float().masked_fill(readout.is_padding[..., None], _NEVER).softmax(dim=1)
