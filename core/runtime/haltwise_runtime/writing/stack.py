"""The decoder's shape, what it remembers of an input, and one pass through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.indexing import Indices

Floats = NDArray[np.float32]


@final
@dataclass(frozen=True, kw_only=True)
class DecoderShape:
    dim: int
    layers: int
    heads: int
    hidden: int
    vocabulary: int
    positions: int
    aligned: Sequence[Sequence[int]]
    """The layer and the number of each head whose cross-attention follows the input as it is written out."""

    @property
    def weights(self) -> int:
        return self.dim * (self.layers * (8 * self.dim + 2 * self.hidden) + self.vocabulary)

    def flops(self, keys: int, tokens: int) -> int:
        """To write so many tokens about one input."""
        a_token = self.layers * (6 * self.dim + 2 * self.hidden + 2 * keys + tokens) + self.vocabulary
        return 2 * self.dim * (2 * self.layers * self.dim * keys + a_token * tokens)


class Memory(NamedTuple):
    """Of one input, or with a leading axis for several."""

    rows: Any  # By token: its key and its value for each layer's cross-attention, side by side.
    counts: Any  # How many tokens each stands for; 0 for padding.


class Target(NamedTuple):
    """What a decoder is to learn."""

    ids: Sequence[int]  # From the start to the end.
    choices: Sequence[int] = ()  # If any, the second is whichever of these the decoder would choose.


class Stack(Protocol):
    """In torch, or in ONNX Runtime. The stores are arrays of its own kind, so they never leave a GPU."""

    shape: DecoderShape

    def zeros(self, *shape: int, like: Any) -> Any: ...

    def run(
        self, ids: Indices, positions: Indices, past_bias: Floats, key_bias: Floats, stores: Sequence[Any]
    ) -> tuple[Floats, Floats, Any]:
        """What `Decoder.forward` in haltwise gives: log-probabilities, alignment, and the new keys and values."""
