"""The recurrent core: one block, applied until each segment halts."""

from dataclasses import dataclass, replace
from typing import Literal, final

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from haltwise.errors import HaltwiseError
from haltwise.model.block import Block
from haltwise.model.masking import Masked
from haltwise.model.packing import Packed
from haltwise.model.positions import StepEmbedding, rotation
from haltwise.model.shape import CoreOptions
from haltwise.model.stopping import Running, StopRule
from haltwise.model.tokens import Readout, Tokens

Execution = Literal["packed", "masked"]
_EXECUTIONS: dict[str, type[Packed] | type[Masked]] = {"packed": Packed, "masked": Masked}


@final
@dataclass(frozen=True)
class State:
    """A batch between two steps. `Core.step` may reuse its memory, so step each state once."""

    tokens: Tokens
    work: Packed | Masked
    step: Int[Tensor, " batch"]
    threshold: Float[Tensor, " batch"]
    cap: Int[Tensor, " batch"]
    sizes: Int[Tensor, "batch segment"]
    depths: Int[Tensor, "batch segment"]
    is_running: Bool[Tensor, "batch segment"]
    settled: Float[Tensor, "batch dim"]  # The summed read-outs of halted tokens.

    @property
    def is_done(self) -> bool:
        return not self.is_running.any()


@final
class Core(nn.Module):
    """A Universal Transformer that halts segment by segment.

    A halted segment keeps its state, and the others go on attending to the keys and values of its last step.
    """

    def __init__(self, options: CoreOptions) -> None:
        super().__init__()
        self.options = options
        dim, hidden = options.dim, round(options.dim * options.mlp_ratio)
        self.block = Block(dim=dim, heads=options.heads, hidden=hidden, dropout=options.dropout)
        self.step_embedding = StepEmbedding(dim)
        self.read_out = nn.LayerNorm(dim)

    def forward(
        self,
        tokens: Tokens,
        rule: StopRule | None = None,
        *,
        threshold: float | Tensor = 0.5,
        max_steps: int | Tensor | None = None,
        execution: Execution = "packed",
    ) -> Readout:
        """Run until every segment has halted. Without a rule, each takes `max_steps` steps and no gate runs."""
        state = self.start(tokens, threshold=threshold, max_steps=max_steps, execution=execution)
        while not state.is_done:
            state = self.step(state, rule)
        return self.finish(state)

    def step(self, state: State, rule: StopRule | None = None) -> State:
        """Take the running segments through the block once, and halt those that have had enough."""
        if state.is_done:
            return state
        step = state.step + state.is_running.any(dim=1)
        state = replace(
            state,
            work=state.work.advance(self.block, self.step_embedding(step)),
            step=step,
            depths=state.depths + state.is_running,
        )
        goes_on = state.is_running & (step < state.cap)[:, None]
        if rule is not None and goes_on.any():
            running = self._observe(state)
            may_halt = (step >= self.options.min_steps)[running.inputs]
            halts = may_halt & (rule(running) >= state.threshold[running.inputs])
            goes_on[running.inputs, running.segments] &= ~halts
            state = replace(state, settled=self._settle(state, running, goes_on))
        if goes_on.any() and not torch.equal(goes_on, state.is_running):
            state = replace(state, work=state.work.keep(goes_on.flatten()))
        return replace(state, is_running=goes_on)

    def start(
        self,
        tokens: Tokens,
        *,
        threshold: float | Tensor = 0.5,
        max_steps: int | Tensor | None = None,
        execution: Execution = "packed",
    ) -> State:
        """The state before the first step. `threshold` and `max_steps` are one value, or one for each input."""
        values = tokens.values.to(self.read_out.weight.dtype)  # Under autocast, the residual stream stays float32.
        batch, _, dim = values.shape
        device, is_real = values.device, ~tokens.is_padding
        cap = torch.as_tensor(self.options.max_steps if max_steps is None else max_steps, device=device).expand(batch)
        if dim != self.options.dim:
            raise HaltwiseError(f"the tokens have {dim} channels, but the core's dim is {self.options.dim}.")
        if execution not in _EXECUTIONS:
            raise HaltwiseError(f"execution is {execution!r}; it must be 'packed' or 'masked'.")
        if not (is_real.any(dim=1) & (cap >= 1)).all():
            raise HaltwiseError("every input needs at least one real token and at least one step.")
        tokens = replace(tokens, segment=tokens.segment.masked_fill(tokens.is_padding, 0).long())
        sizes = tokens.segment_sizes()
        slots = tokens.segment + sizes.shape[1] * torch.arange(batch, device=device)[:, None]
        turn = rotation(tokens.positions.flatten(0, 1), dim // self.options.heads) if self.options.rotary else None
        return State(
            tokens=tokens,
            work=_EXECUTIONS[execution].start(values, slots, is_real, turn),
            step=sizes.new_zeros(batch),
            threshold=torch.as_tensor(threshold, dtype=torch.float32, device=device).expand(batch),
            cap=cap,
            sizes=sizes,
            depths=torch.zeros_like(sizes),
            is_running=sizes > 0,
            settled=torch.zeros(batch, dim, device=device),
        )

    def finish(self, state: State) -> Readout:
        """The result if everything stopped now. It may be taken after any step."""
        tokens = state.tokens
        values = self.read_out(state.work.dense())
        if tokens.is_padding.any():
            values = values * ~tokens.is_padding[..., None]
        return Readout(values, tokens.is_padding, tokens.segment, tokens.positions, state.sizes, state.depths)

    @torch.no_grad()
    def _observe(self, state: State) -> Running:
        """Read out the running segments. A hard decision has no gradient, so none is recorded."""
        inputs, segments = state.is_running.nonzero(as_tuple=True)
        sums = means = self.read_out(state.work.rows).float()
        rank = (state.is_running.flatten().cumsum(dim=0) - 1)[state.work.slots]
        if not torch.equal(rank, torch.arange(len(inputs), device=rank.device)):  # Else each row is a segment.
            sums = sums.new_zeros(len(inputs), sums.shape[1]).index_add_(0, rank, sums)
            means = sums / state.sizes[inputs, segments, None]
        pooled = state.settled.index_add(0, inputs, sums) / state.sizes.sum(dim=1, keepdim=True)
        return Running(inputs, segments, means, pooled, state.step)

    @staticmethod
    def _settle(state: State, running: Running, goes_on: Tensor) -> Tensor:
        """Add the segments that have just halted to `settled`, so that they are never read out again."""
        halted = (~goes_on[running.inputs, running.segments]).nonzero()[:, 0]
        inputs = running.inputs[halted]
        sums = running.means.index_select(0, halted) * state.sizes[inputs, running.segments[halted], None]
        return state.settled.index_add(0, inputs, sums)
