"""Read-outs that differ by step, for a stack whose early layers were never meant to be read."""

from collections.abc import Callable, Iterable
from typing import cast, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from haltwise.model.indexing import to_device
from haltwise_runtime.indexing import Indices


@final
class Exits(nn.Module):
    """A residual network for each step before the cap, into the space of the cap's read-out. Each starts as none.

    The same serves for drift, where each leads into the space of a later step.
    """

    def __init__(self, count: int, width: int, ratio: float) -> None:
        super().__init__()
        self.steps = nn.ModuleList(Exit(width, round(width * ratio)) for _ in range(count))

    @property
    def are_untrained(self) -> bool:
        return len(self.steps) > 0 and not any(each.narrow.weight.any() for each in self.layers)

    @property
    def layers(self) -> list["Exit"]:
        return cast("list[Exit]", list(self.steps))

    def standardise(self, inputs: Iterable[Float[Tensor, "row width"]]) -> None:
        """On a sample of what each will be given."""
        for each, rows in zip(self.layers, inputs, strict=False):
            each.standardise(rows)

    def at(self, step: int) -> Callable[[Tensor], Tensor]:
        return self.steps[step - 1] if 0 < step <= len(self.steps) else _unchanged

    def forward(self, rows: Float[Tensor, "row width"], depths: Indices) -> Float[Tensor, "row width"]:
        """Each row through the exit of its own depth."""
        steps = sorted(set(depths.tolist()))
        if len(steps) == 1:
            return self.at(steps[0])(rows)
        for step in (step for step in steps if 0 < step <= len(self.steps)):
            chosen = to_device((depths == step).nonzero()[0], rows)
            rows = rows.index_copy(0, chosen, self.at(step)(rows.index_select(0, chosen)).to(rows.dtype))
        return rows


@final
class Exit(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)
        nn.init.zeros_(self.narrow.weight)
        nn.init.zeros_(self.narrow.bias)
        self.centre, self.spread = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def standardise(self, rows: Tensor) -> None:
        """Early layers give every input much the same read-out, in which what tells inputs apart would be lost."""
        self.centre.copy_(rows.mean(dim=0))
        self.spread.copy_(floored(rows.std(dim=0, correction=0)))

    def forward(self, rows: Tensor) -> Tensor:
        plain = F.layer_norm((rows - self.centre) / self.spread, rows.shape[-1:])
        change: Tensor = self.narrow(F.gelu(self.widen(plain)))
        return change.addcmul(rows, self.gain)


def floored(spread: Float[Tensor, " width"]) -> Float[Tensor, " width"]:
    """The channels' deviations, to divide by: one that barely varies is not blown up."""
    return spread + spread.median() / 4 + 1e-3


def _unchanged(rows: Tensor) -> Tensor:
    return rows
