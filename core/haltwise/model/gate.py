"""The learned gate: how likely it is that stopping now is adequate."""

from collections.abc import Callable
from typing import Literal, final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from haltwise.model.stopping import Running, StopRule

Gates = Literal["both", "segment", "input"]
_HIGHEST_SCORE = 1 - 1e-6  # A sigmoid rounds to 1, and a threshold of 1 must mean full depth.


class _Scorer(nn.Module):
    """A small network over a read-out and its context, beside a straight path from the context alone."""

    _HIDDEN = 32
    _START_BIAS = -3.0  # A gate that starts open traps training at shallow depth.

    def __init__(self, dim: int, context: int) -> None:
        super().__init__()
        self.from_state = nn.Linear(dim, self._HIDDEN)
        self.from_context = nn.Linear(context, self._HIDDEN + 1)
        self.out = nn.Linear(self._HIDDEN, 1)
        nn.init.constant_(self.out.bias, self._START_BIAS)

    def forward(self, state: Tensor, context: Tensor) -> Tensor:
        dtype = self.out.weight.dtype
        hidden, straight = self.from_context(context.to(dtype)).split([self._HIDDEN, 1], dim=-1)
        logits: Tensor = self.out(F.relu(self.from_state(state.to(dtype)) + hidden)) + straight
        return logits[..., 0].float()


@final
class Gate(nn.Module):
    """Two scorers: one halts a segment, and one halts all that remains of an input.

    Both also see the step and `signal_count` numbers from the head, such as its confidence.
    """

    def __init__(self, dim: int, signal_count: int = 0) -> None:
        super().__init__()
        self.segment = _Scorer(dim, signal_count + 1)
        self.input = _Scorer(dim, signal_count + 1)

    def forward(
        self,
        means: Float[Tensor, "batch segment dim"],
        pooled: Float[Tensor, "batch dim"],
        step: Int[Tensor, " batch"],
        signals: Float[Tensor, "batch signal"] | None = None,
    ) -> tuple[Float[Tensor, "batch segment"], Float[Tensor, " batch"]]:
        """The logits of every segment and of every input, for training."""
        context = _context(step, signals)
        return self.segment(means, context[:, None]), self.input(pooled, context)

    def rule(self, signals: Callable[[Tensor], Tensor] | None = None, *, gates: Gates = "both") -> StopRule:
        """The stop rule: a segment scores the higher of its own gate and its input's."""

        @torch.no_grad()
        def score(running: Running) -> Tensor:
            context = _context(running.step, None if signals is None else signals(running.pooled))
            if gates == "segment":
                logits = self.segment(running.means, context[running.inputs])
            else:
                logits = self.input(running.pooled, context)[running.inputs]
                if gates == "both":
                    logits = torch.maximum(logits, self.segment(running.means, context[running.inputs]))
            return torch.sigmoid(logits).clamp(max=_HIGHEST_SCORE)

        return score


def _context(step: Tensor, signals: Tensor | None) -> Tensor:
    earliness = 1 / step[:, None]
    return earliness if signals is None else torch.cat([earliness, signals], dim=1)
