"""The learned gate: how adequate it would be to stop now."""

from collections.abc import Callable
from typing import Literal, final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from haltwise.model.stopping import Running, Scorer

_Measure = Callable[[Tensor], Tensor]
Gates = Literal["both", "segment", "input"]
HEAD_LAYERS = ("from_signals", "from_doubts")
_HIDDEN = 32
_LEAST_DOUBT = 1e-4  # With it, doubts from 0 to 1 are read on a log scale from -1 to 1.
_START_BIAS = -3.0  # A gate that starts open traps training at shallow depth.


@final
class Gate(nn.Module):
    """Two small networks: one halts a segment, and one halts all that remains of an input.

    Both see the input's pooled read-out, the step, and `signal_count` numbers from the head, such as its confidence.
    The first also sees the segment's read-out, and the mean of `doubt_count` numbers from the head for each token.
    """

    def __init__(self, dim: int, signal_count: int = 0, doubt_count: int = 0, pooled_dim: int | None = None) -> None:
        super().__init__()
        self.from_input = nn.Linear(pooled_dim or dim, _HIDDEN)
        self.from_signals = nn.Linear(signal_count, _HIDDEN, bias=False) if signal_count else None
        self.from_step = nn.Parameter(torch.randn(_HIDDEN))
        self.from_segment = nn.Linear(dim, _HIDDEN, bias=False)
        self.input_out = nn.Linear(_HIDDEN, 1)
        self.segment_out = nn.Linear(_HIDDEN, 1)
        self.from_doubts = nn.Linear(doubt_count, _HIDDEN, bias=False) if doubt_count else None
        for layer in filter(None, (self.from_signals, self.from_doubts)):
            nn.init.normal_(layer.weight, std=1.0)  # These few say more than the many channels, which would drown them.
        nn.init.constant_(self.input_out.bias, _START_BIAS)
        nn.init.constant_(self.segment_out.bias, _START_BIAS)

    def forward(
        self,
        means: Float[Tensor, "segment dim"],
        inputs: Int[Tensor, " segment"],
        pooled: Float[Tensor, "batch pooled"],
        step: int | Tensor,
        signals: Float[Tensor, "batch signal"] | None = None,
        doubts: Float[Tensor, "segment doubt"] | None = None,
    ) -> tuple[Float[Tensor, " segment"], Float[Tensor, " batch"]]:
        """The logits of the segments, which belong to `inputs`, and those of the inputs."""
        context = self._context(pooled, step, signals)
        return self._of_segments(means, inputs, context, doubts), self._of_inputs(context)

    def _context(self, pooled: Tensor, step: int | Tensor, signals: Tensor | None) -> Tensor:
        layer = self.from_input
        if isinstance(step, int):
            context = F.linear(pooled, layer.weight, layer.bias.add(self.from_step, alpha=1 / step))
        else:
            context = F.linear(pooled, layer.weight, layer.bias) + self.from_step / step
        return context if signals is None else _plus(context, self.from_signals, signals)

    def _of_segments(self, means: Tensor, inputs: Tensor, context: Tensor, doubts: Tensor | None) -> Tensor:
        hidden = _plus(context.index_select(0, inputs), self.from_segment, means)
        if doubts is not None:
            hidden = _plus(hidden, self.from_doubts, (doubts + _LEAST_DOUBT).log10() / 2 + 1)
        return _logit(self.segment_out, hidden.relu_())

    def _of_inputs(self, context: Tensor) -> Tensor:
        return _logit(self.input_out, context.relu())

    def share(self, other: "Gate", *, has_same_head: bool) -> None:
        """Use another gate's weights. What a head tells it means something only to a gate for that kind of head."""
        for name, part in (*other.named_children(), *other.named_parameters(recurse=False)):
            if has_same_head or name not in HEAD_LAYERS:
                setattr(self, name, part)

    def rule(self, signals: _Measure | None = None, doubts: _Measure | None = None, *, gates: Gates = "both") -> Scorer:
        """The stop rule: a segment scores the higher of its own gate and its input's."""
        return lambda running: self.logits(running, signals, doubts, gates).sigmoid()

    def logits(
        self, running: Running, signals: _Measure | None, doubts: _Measure | None, gates: Gates
    ) -> Float[Tensor, " running"]:
        """Only the gates that are named are run."""
        step = running.step if running._steps is None else running._steps
        context, found = self._context(running.pooled, step, None if signals is None else signals(running.pooled)), []
        if gates != "input":
            unsure = None if doubts is None else running.average(doubts(running.tokens))
            found.append(self._of_segments(running.means, running.inputs, context, unsure))
        if gates != "segment":
            found.append(self._of_inputs(context).index_select(0, running.inputs))
        return either(found[0], found[-1], gates)


def either(own: Tensor, of_input: Tensor, gates: Gates) -> Tensor:
    """The logit by which a segment halts."""
    return (torch.maximum(own, of_input) if gates == "both" else own if gates == "segment" else of_input).float()


def _plus(total: Tensor, layer: nn.Linear | None, features: Tensor) -> Tensor:
    """In one operation. A gate's time goes on the number of its operations and module calls, not on their size."""
    return total if layer is None else F.linear(features, layer.weight, total)


def _logit(layer: nn.Linear, hidden: Tensor) -> Tensor:
    return F.linear(hidden, layer.weight, layer.bias).view(-1)
