"""What the core repeats, and how it sees an input's other tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from jaxtyping import Float, Int
from torch import Tensor, nn

Weigh = Callable[[Tensor], Tensor]


class Context(ABC):
    """The tokens' `kv` at this step, for attention, a convolution or a recurrent layer to read."""

    @abstractmethod
    def attend(
        self, queries: Float[Tensor, "row dim"], heads: int, *, is_rotated: bool = False, weigh: Weigh | None = None
    ) -> Float[Tensor, "row dim"]:
        """Attention over all that each row may see. Each `kv` must begin with a key and a value, side by side.

        If queries and keys are turned by rotary positions, that is undone between the parts of a fused input.
        `weigh` takes softmax's place.
        """

    @abstractmethod
    def neighbours(self, offsets: Sequence[int] | Sequence[Sequence[int]]) -> Float[Tensor, "row offset channel"]:
        """The `kv` at each offset from a row's position, or zero: `[-1, 0, 1]`, or `(y, x)` pairs on a grid."""

    @abstractmethod
    def sequences(self) -> tuple[Float[Tensor, "input token channel"], Int[Tensor, " input"]]:
        """Each running input's `kv`, in order and with zeros after its end, and those inputs' lengths.

        The lengths are on the CPU. Work on these saves time only when a whole input halts.
        """

    @abstractmethod
    def rows(self, sequences: Float[Tensor, "input token channel"]) -> Float[Tensor, "row channel"]:
        """The rows' own entries in a result that is laid out as `sequences()` is."""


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
        """What each row keeps for its own update, and its `kv`: what the other tokens of its input see of it.

        By default a halted token keeps the `kv` of its last step. `rotation` is for a wrapped `TransformerBlock`.
        """

    @abstractmethod
    def update(
        self, rows: Float[Tensor, "row dim"], queries: Float[Tensor, "row query"], context: Context
    ) -> Float[Tensor, "row dim"]:
        """The rows' next states. `queries` is what `project` kept."""
