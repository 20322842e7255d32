"""Read-outs that differ by step, for a stack whose early layers were never meant to be read."""

from collections.abc import Callable
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from haltwise.model.roster import Indices, beside


@final
class Exits(nn.Module):
    """A residual network for each step before the cap, into the space of the cap's read-out. Each starts as none."""

    def __init__(self, count: int, width: int, ratio: float) -> None:
        super().__init__()
        self.steps = nn.ModuleList(_Exit(width, round(width * ratio)) for _ in range(count))

    def at(self, step: int) -> Callable[[Tensor], Tensor]:
        return self.steps[step - 1] if 0 < step <= len(self.steps) else _unchanged

    def forward(self, rows: Float[Tensor, "row width"], depths: Indices) -> Float[Tensor, "row width"]:
        """Each row through the exit of its own depth."""
        steps = sorted(set(depths.tolist()))
        if len(steps) == 1:
            return self.at(steps[0])(rows)
        for step in (step for step in steps if 0 < step <= len(self.steps)):
            chosen = beside((depths == step).nonzero()[0], rows)
            rows = rows.index_copy(0, chosen, self.at(step)(rows.index_select(0, chosen)).to(rows.dtype))
        return rows


@final
class _Exit(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)
        nn.init.zeros_(self.narrow.weight)
        nn.init.zeros_(self.narrow.bias)

    def forward(self, rows: Tensor) -> Tensor:
        change: Tensor = self.narrow(F.gelu(self.widen(F.layer_norm(rows, rows.shape[-1:]))))
        return change.addcmul(rows, self.gain)


def _unchanged(rows: Tensor) -> Tensor:
    return rows
