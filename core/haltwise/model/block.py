"""What the core repeats: the interface of a block, and the Transformer block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from haltwise.model.lab import attention_weights, rounded
from haltwise.model.linear import Linear
from haltwise.model.positions import rotated
from haltwise_runtime.architecture import CoreOptions

Weigh = Callable[[Tensor], Tensor]
_SMALL_ACTIVATION = 2**16
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "relu": torch.relu_,
}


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

    def _biased(self, by_offset: Float[Tensor, "head offset"]) -> "Context":
        """One whose attention adds to each score the bias for that key's offset from that query."""
        raise NotImplementedError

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

    def _kv(self, rows: Float[Tensor, "row dim"], rotation: Tensor | None) -> Float[Tensor, "row channel"]:
        """For rows that are seen but not updated."""
        return self.project(rows, rotation)[1]


@final
class TransformerBlock(Block):
    """Attention and a feed-forward layer, shaped by the `core` settings."""

    def __init__(self, options: object, core: CoreOptions) -> None:
        super().__init__()
        dim, hidden = core.dim, round(core.dim * core.mlp_ratio)
        self.dim, self.heads, self.dropout, self.rotary = dim, core.heads, core.dropout, core.rotary
        self.is_pre_norm, self.bits, is_hard = core.norm == "before", core.bits, core.attention == "average_hard"
        self._weigh = partial(attention_weights, is_hard=is_hard, bits=core.bits) if is_hard or core.bits else None
        self.attention_norm = nn.LayerNorm(dim, core.norm_eps)
        self.attention_in = Linear(dim, 3 * dim)
        self.attention_out = Linear(dim, dim)
        activation = {"gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh"), "relu": nn.ReLU()}[core.activation]
        self._activation = core.activation
        norm = nn.LayerNorm(dim, core.norm_eps)
        self.feed_forward = nn.Sequential(norm, Linear(dim, hidden), activation, Linear(hidden, dim))
        self.attention_scale, self.feed_forward_scale = (
            nn.Parameter(torch.ones(dim)) if core.layer_scale else None for _ in range(2)
        )
        self.by_offset = nn.Parameter(torch.zeros(core.heads, 2 * core.bias_reach + 1)) if core.bias_reach else None
        if core.locality:
            self._favour_neighbours(core.locality)

    @torch.no_grad()
    def _favour_neighbours(self, strength: float) -> None:
        """Start attention local, at no cost in time: the first head by `strength`, each next one by half as much.

        Under rotary positions, a bias that queries and keys share adds a sum of cosines of their offset to a score.
        That peaks at zero, and falls about as the logarithm of the distance.
        """
        head_dim = self.dim // self.heads
        sizes = (strength * head_dim**0.5 * 0.5 ** torch.arange(self.heads)).sqrt()
        self.attention_in.bias[: 2 * self.dim].view(2, self.heads, -1, 2)[..., 0] = sizes[:, None]
        self.attention_in.weight[: 2 * self.dim] *= 0.5  # Content times that bias would be as loud as the bias.

    def project(
        self, rows: Float[Tensor, "row dim"], rotation: Tensor | None
    ) -> tuple[Float[Tensor, "row dim"], Float[Tensor, "row 2*dim"]]:
        """Each row's query, and its key and value side by side."""
        rows, layer = self.attention_norm(rows) if self.is_pre_norm else rows, self.attention_in
        if torch.compiler.is_exporting():  # In ONNX a slice is a copy, so the weights are cut instead, once.
            parts = zip(*(each.split([self.dim, 2 * self.dim]) for each in (layer.weight, layer.bias)), strict=True)
            found = (F.linear(rows, *each) for each in parts)
            queries, kv = (each if rotation is None else rotated(each, self.dim, rotation) for each in found)
            return queries, kv
        projected = layer(rows)
        projected = rounded(projected if rotation is None else rotated(projected, 2 * self.dim, rotation), self.bits)
        return projected[:, : self.dim], projected[:, self.dim :]

    def _kv(self, rows: Float[Tensor, "row dim"], rotation: Tensor | None) -> Float[Tensor, "row 2*dim"]:
        kv = self.attention_in(self.attention_norm(rows) if self.is_pre_norm else rows, self.dim)
        return rounded(kv if rotation is None else rotated(kv, self.dim, rotation), self.bits)

    def update(
        self, rows: Float[Tensor, "row dim"], queries: Float[Tensor, "row dim"], context: Context
    ) -> Float[Tensor, "row dim"]:
        # Fresh memory costs a CPU more than a sum or an activation does, so a layer's result is written over.
        in_place = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        context = context if self.by_offset is None else context._biased(self.by_offset)
        attended = context.attend(queries, self.heads, is_rotated=self.rotary, weigh=self._weigh)
        rows = self._add(rows, self.attention_out, attended, self.attention_scale, in_place)
        norm, widen, activate, narrow = self.feed_forward
        rows = rows if self.is_pre_norm else self.attention_norm(rows)
        hidden = widen(norm(rows) if self.is_pre_norm else rows)
        hidden = _activated_(hidden, self._activation) if in_place else activate(hidden)
        rows = self._add(rows, narrow, hidden, self.feed_forward_scale, in_place)
        return rows if self.is_pre_norm else rounded(norm(rows), self.bits)

    def _add(self, rows: Tensor, layer: Any, given: Tensor, scale: Tensor | None, in_place: bool) -> Tensor:
        if scale is not None and torch.compiler.is_exporting():  # ONNX Runtime scales the weights once, as it loads.
            return rows + F.linear(given, layer.weight * scale[:, None], layer.bias * scale)
        change = layer(rounded(given, self.bits))
        change = F.dropout(change, self.dropout) if self.training and self.dropout else change
        out = change if in_place and change.dtype == rows.dtype else None
        summed = torch.add(rows, change, out=out) if scale is None else torch.addcmul(rows, change, scale, out=out)
        return rounded(summed, self.bits)


def _activated_(hidden: Tensor, activation: str) -> Tensor:
    """oneDNN compiles its GELU for each new shape, which takes longer than a late step's rows do without it.

    Torch passes it over for a tensor that is not contiguous.
    """
    is_small = activation == "gelu" and hidden.numel() < _SMALL_ACTIVATION and hidden.numel() % 2 == 0
    _IN_PLACE[activation](hidden.view(2, -1).T if is_small else hidden)
    return hidden
