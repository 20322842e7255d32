"""The recurrent core: one block, applied until each segment halts."""

from dataclasses import dataclass
from typing import Literal, final

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.errors import HaltwiseError
from haltwise.model.block import Block
from haltwise.model.context import Layout
from haltwise.model.masking import Masked
from haltwise.model.packing import Packed
from haltwise.model.positions import StepEmbedding, rotation
from haltwise.model.roster import Flags, Indices, Roster, beside
from haltwise.model.shape import CoreOptions
from haltwise.model.stopping import Running, Scorer, Scores
from haltwise.model.tokens import Readout, Tokens
from haltwise.model.transformer import TransformerBlock

Execution = Literal["packed", "masked"]
_EXECUTIONS: dict[str, type[Packed] | type[Masked]] = {"packed": Packed, "masked": Masked}


@final
@dataclass(frozen=True)
class _Job:
    """What no step changes."""

    tokens: Tokens
    sizes: Int[Tensor, "batch segment"]
    step_embeddings: Float[Tensor, "step dim"]
    thresholds: NDArray[np.float32]
    caps: Indices


@final
@dataclass(frozen=True)
class State:
    """A batch between two steps. `Core.step` may reuse its memory, so step each state once."""

    step: int
    _job: _Job
    _work: Packed | Masked
    _roster: Roster
    _depths: Indices
    _settled: Float[Tensor, "batch dim"]  # What the halted segments add to the pooled read-out.
    _memory: Tensor | None = None  # The stop rule's, with a row for each running segment.

    @property
    def is_done(self) -> bool:
        return len(self._roster.inputs) == 0


@final
class Core(nn.Module):
    """A Universal Transformer that halts segment by segment.

    A halted segment keeps its state, and the others go on attending to the keys and values of its last step.
    """

    def __init__(self, options: CoreOptions, block: Block | None = None) -> None:
        super().__init__()
        self.options = options
        self.block = TransformerBlock(None, options) if block is None else block
        self.step_embedding = StepEmbedding(options.dim)
        self.read_out = nn.LayerNorm(options.dim)

    def forward(
        self,
        tokens: Tokens,
        rule: Scorer | None = None,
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

    def step(self, state: State, rule: Scorer | None = None) -> State:
        """Take the running segments through the block once, and halt those that have had enough."""
        if state.is_done:
            return state
        job, roster, settled, step = state._job, state._roster, state._settled, state.step + 1
        work = state._work.advance(self.block, job.step_embeddings[step - 1])
        depths = state._depths.copy()
        depths[roster.inputs, roster.segments] = step

        halts, memory = job.caps[roster.inputs] <= step, state._memory
        if rule is not None and np.count_nonzero(halts) < len(halts):
            halts, settled, memory = self._ask(rule, state, work.rows, halts)
        if count := np.count_nonzero(halts):
            work = work if count == len(halts) else work.keep((~halts).repeat(roster.sizes))
            roster, memory = roster.keep(~halts), None if memory is None else memory[beside(~halts, memory)]
        return State(step, job, work, roster, depths, settled, memory)

    def _ask(self, rule: Scorer, state: State, rows: Tensor, at_cap: Flags) -> tuple[Flags, Tensor, Tensor | None]:
        """Which segments halt, the settled read-out with them in it, and what the rule will remember."""
        if torch.is_grad_enabled():  # A hard decision has no gradient.
            with torch.no_grad():
                return self._ask(rule, state, rows, at_cap)
        roster, settled, memory, step = state._roster, state._settled, state._memory, state.step + 1
        tokens, halts, batch = self.read_out(rows).float(), at_cap, len(state._depths)
        means = roster.means(tokens)
        if step >= self.options.min_steps:
            pooled = settled + roster.pool(means, np.arange(len(halts)), batch)
            inputs, segments = beside(roster.inputs, rows), beside(roster.segments, rows)
            scores = rule(Running(inputs, segments, means, pooled, step, tokens, roster.means, memory))
            if isinstance(scores, Scores):
                memory, scores = scores.memory, scores.values
            halts = at_cap | (scores.float().numpy(force=True) >= state._job.thresholds[roster.inputs])
        halted = halts.nonzero()[0]
        if 0 < len(halted) < len(halts):
            settled = settled + roster.pool(means, halted, batch)
        return halts, settled, memory

    def start(
        self,
        tokens: Tokens,
        *,
        threshold: float | Tensor = 0.5,
        max_steps: int | Tensor | None = None,
        execution: Execution = "packed",
    ) -> State:
        """The state before the first step. `threshold` and `max_steps` are one value, or one for each input.

        A threshold of 1 never halts early, even where a score rounds to 1.
        """
        values = tokens.values.to(self.read_out.weight.dtype)  # Under autocast, the residual stream stays float32.
        batch, _, dim = values.shape
        caps = _for_each(self.options.max_steps if max_steps is None else max_steps, batch).astype(np.int64)
        thresholds = _for_each(threshold, batch).astype(np.float32)
        thresholds[thresholds >= 1] = np.inf
        if dim != self.options.dim:
            raise HaltwiseError(f"the tokens have {dim} channels, but the core's dim is {self.options.dim}.")
        if execution not in _EXECUTIONS:
            raise HaltwiseError(f"execution is {execution!r}; it must be 'packed' or 'masked'.")
        roster, cells, sizes = Roster.of(tokens)
        if not (sizes.any(axis=1) & (caps >= 1)).all():
            raise HaltwiseError("every input needs at least one real token and at least one step.")
        turn = rotation(tokens.positions.flatten(0, 1), dim // self.options.heads) if self.options.rotary else None
        job = _Job(tokens, beside(sizes, values), self.step_embedding(int(caps.max())), thresholds, caps)
        work = _EXECUTIONS[execution].start(values, Layout.of(cells, tokens), turn)
        return State(0, job, work, roster, np.zeros_like(sizes), torch.zeros(batch, dim, device=values.device))

    def finish(self, state: State) -> Readout:
        """The result if everything stopped now. It may be taken after any step."""
        tokens, values = state._job.tokens, self.read_out(state._work.dense())
        segment = tokens.segment.long()
        if tokens.is_padding.any():
            values, segment = values * ~tokens.is_padding[..., None], segment * ~tokens.is_padding
        depths = beside(state._depths, values)
        return Readout(values, tokens.is_padding, segment, tokens.positions, state._job.sizes, depths, tokens.stride)


def _for_each(setting: float | Tensor, batch: int) -> NDArray[np.generic]:
    return np.full(batch, setting.numpy(force=True) if isinstance(setting, Tensor) else setting)
