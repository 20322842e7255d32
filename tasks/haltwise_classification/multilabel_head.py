"""A yes or no for each label, from the pooled read-out."""

from collections.abc import Sequence
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise_classification.pooled_head import PooledHead


@final
class MultiLabelHead(PooledHead):
    signal_count = 3

    def __init__(
        self,
        dim: int,
        shares: Sequence[float],
        *,
        dropout: float,
        weights: Sequence[float] | None,
        hidden: bool | str = False,
        norm_eps: float | None = None,
    ) -> None:
        """`shares` are how often each label applies in training, which is where its probability starts."""
        super().__init__(dim, len(shares), dropout, hidden, weights, norm_eps)
        self.project.bias.data = torch.tensor(shares).logit(1e-4)

    def loss(self, output: Float[Tensor, "batch label"], targets: Sequence[Tensor]) -> Float[Tensor, " batch"]:
        """The nats of the whole set of labels."""
        flags, weights = torch.stack(list(targets)).to(output.device), self.weights if self.training else None
        return F.binary_cross_entropy_with_logits(output.float(), flags, reduction="none", pos_weight=weights).sum(
            dim=1
        )

    def signals(self, pooled: Float[Tensor, "batch dim"]) -> Float[Tensor, "batch signal"]:
        """The least sure label's margin and chance of being wrong, and the chance that no label is."""
        margins = self._logits(pooled).float().abs()
        least = margins.amin(dim=1)
        return torch.stack([least, (-least).sigmoid(), F.logsigmoid(margins).sum(dim=1).exp()], dim=1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        yes = self._logits(values).float().sigmoid()
        return torch.stack([1 - yes, yes], dim=-1)

    def _agreement(self, logits: Tensor, reference: Tensor) -> Tensor:
        """Every label must already agree with the last step."""
        overlap = 1 - (logits.float().sigmoid() - reference.float().sigmoid()).abs()
        return (overlap * ((logits > 0) == (reference > 0))).amin(dim=-1)
