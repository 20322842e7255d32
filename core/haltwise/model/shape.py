"""The core's settings. Apart from the core, so that a config can be checked without importing torch."""

from dataclasses import dataclass
from typing import final

from haltwise.errors import HaltwiseError


@final
@dataclass(frozen=True, kw_only=True)
class CoreOptions:
    dim: int = 128
    heads: int = 4
    mlp_ratio: float = 2.0
    dropout: float = 0.0
    rotary: bool = True
    locality: float = 0.0
    min_steps: int = 1
    max_steps: int = 4

    def __post_init__(self) -> None:
        for name in ("dim", "heads", "min_steps", "max_steps"):
            if getattr(self, name) < 1:
                raise HaltwiseError(f"core.{name} is {getattr(self, name)}; it must be at least 1.")
        if self.dim % (2 * self.heads):
            raise HaltwiseError(
                f"core.dim is {self.dim}; it must be a multiple of {2 * self.heads}, which is twice core.heads."
            )
        if self.min_steps > self.max_steps:
            raise HaltwiseError(f"core.min_steps is {self.min_steps}, above core.max_steps, which is {self.max_steps}.")
        if not 0 <= self.dropout < 1:
            raise HaltwiseError(f"core.dropout is {self.dropout}; it must be at least 0 and below 1.")
        if not 0 <= self.locality < float("inf") or (self.locality and not self.rotary):
            raise HaltwiseError(f"core.locality is {self.locality}; it must be at least 0, and 0 without core.rotary.")
        if not 1 <= self.dim * self.mlp_ratio < float("inf"):
            raise HaltwiseError(f"core.mlp_ratio is {self.mlp_ratio}; it must give the feed-forward layer a width.")
