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
    schedule: str | None = None
    """The block that each step uses, as letters: "ABCD" shares nothing. By default one block serves every step."""
    checkpointing: bool = False
    """In training, compute each step again in the backward pass, rather than keep what lies inside it."""
    backprop_steps: int | None = None
    """In training, differentiate only this many steps before the cap. The gradient passes the others unchanged."""

    def __post_init__(self) -> None:
        for name in ("dim", "heads", "min_steps", "max_steps"):
            if getattr(self, name) < 1:
                raise HaltwiseError(f"core.{name} is {getattr(self, name)}; it must be at least 1.")
        if self.backprop_steps is not None and self.backprop_steps < 1:
            raise HaltwiseError(f"core.backprop_steps is {self.backprop_steps}; it must be at least 1.")
        if self.schedule is not None and len(self.schedule) != self.max_steps:
            raise HaltwiseError(
                f"core.schedule is {self.schedule!r}; it must have a letter for each of the {self.max_steps} steps."
            )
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

    @property
    def block_count(self) -> int:
        return len(set(self.schedule or "A"))

    def block_at(self, step: int) -> int:
        """The index of the block that takes a step, in order of first use. Steps count from 1."""
        if self.schedule is None:
            return 0
        return list(dict.fromkeys(self.schedule)).index(self.schedule[step - 1])
