"""What the core repeats."""

from abc import ABC, abstractmethod
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor, nn

from haltwise.model.context import Context


class Block(nn.Module, ABC):
    """One step of the core, in two halves. Subclasses are built as `cls(options, core)`, with the `CoreOptions`.

    `rows` are the running tokens of a whole batch, in no set order. Treat each row alone, and reach other tokens only
    through the `Context`: the core can then leave halted tokens out without changing any result.
    """

    axes: ClassVar[int | None] = None
    """How many axes an input must have, if that matters."""

    @abstractmethod
    def project(
        self, rows: Float[Tensor, "row dim"], rotation: Tensor | None
    ) -> tuple[Float[Tensor, "row query"], Float[Tensor, "row channel"]]:
        """What each row keeps for its own update, and what it offers to the other tokens of its input.

        A halted token goes on offering what it did in its last step. `rotation` is for a wrapped `TransformerBlock`.
        """

    @abstractmethod
    def update(
        self, rows: Float[Tensor, "row dim"], queries: Float[Tensor, "row query"], context: Context
    ) -> Float[Tensor, "row dim"]:
        """The rows' next states. `queries` is what `project` kept."""
