"""The recurrent core: one block, applied until each segment halts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, final

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from haltwise.errors import HaltwiseError
from haltwise.model.block import Block
from haltwise.model.context import Layout
from haltwise.model.exits import Exits
from haltwise.model.masking import Masked
from haltwise.model.mixing import Mixture
from haltwise.model.packing import Packed
from haltwise.model.positions import StepEmbedding, rotation
from haltwise.model.roster import Flags, Indices, Roster, beside
from haltwise.model.shape import CoreOptions
from haltwise.model.stopping import Running, Scorer, Scores
from haltwise.model.tokens import Readout, Tokens
from haltwise.model.transformer import TransformerBlock

Execution = Literal["packed", "masked"]
_Work = Any  # A `Packed` or a `Masked`, which stays what it is.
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


class _Notes(NamedTuple):
    """What asking the stop rule leaves behind."""

    settled: Tensor  # What the halted segments add to each input's pooled read-out.
    memory: Tensor | None = None  # The rule's own, with a row for each running segment.
    mixture: Mixture | None = None
    leading: Tensor | None = None  # The read-outs of the tokens that are pooled one by one.


@final
@dataclass(frozen=True)
class State:
    """A batch between two steps. `Core.step` may reuse its memory, so step each state once."""

    step: int
    _job: _Job
    _work: Packed | Masked
    _roster: Roster
    _depths: Indices
    _notes: _Notes

    @property
    def is_done(self) -> bool:
        return len(self._roster.inputs) == 0


@final
class Core(nn.Module):
    """A Universal Transformer that halts segment by segment.

    A halted segment keeps its state, and the others go on attending to the keys and values of its last step.
    """

    def __init__(self, options: CoreOptions, blocks: Sequence[Block] = ()) -> None:
        """Give `options.block_count` blocks, or none for Transformer blocks."""
        super().__init__()
        blocks = blocks or [TransformerBlock(None, options) for _ in range(options.block_count)]
        if len(blocks) != options.block_count:
            raise HaltwiseError(f"core.schedule needs {options.block_count} blocks, but {len(blocks)} were given.")
        self.options = options
        self.block, self.other_blocks = blocks[0], nn.ModuleList(blocks[1:])
        self.step_embedding = StepEmbedding(options.dim)
        self.read_out = nn.LayerNorm(options.dim, options.norm_eps) if options.norm == "before" else nn.Identity()
        self._has_token_exits = options.exits in ("token", "auto")
        width = options.dim if self._has_token_exits else options.pooled_dim
        self.exits = Exits(0 if options.exits == "none" else options.max_steps - 1, width, options.exit_ratio)
        for index, letter in enumerate(options.schedule or "") if options.own_norms else ():
            _share_matrices(blocks[index], blocks[(options.schedule or "").index(letter)])

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.block, *self.other_blocks]

    def zeros(self, *shape: int) -> Tensor:
        """On the core's device, and in its precision."""
        return self.step_embedding.project.weight.new_zeros(shape)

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
        job, roster, step = state._job, state._roster, state.step + 1
        work, depths = self._advance(state._work, job, step), state._depths.copy()
        depths[roster.inputs, roster.segments] = step

        halts, notes = job.caps[roster.inputs] <= step, state._notes
        if rule is not None and np.count_nonzero(halts) < len(halts):
            halts, notes = self._ask(rule, state, work, halts)
        if count := np.count_nonzero(halts):
            work = work if count == len(halts) else work.keep((~halts).repeat(roster.sizes))
            roster = roster.keep(~halts)
            if notes.memory is not None:
                notes = notes._replace(memory=notes.memory[beside(~halts, notes.memory)])
        return State(step, job, work, roster, depths, notes)

    def _advance(self, work: _Work, job: _Job, step: int) -> _Work:
        options, index = self.options, self.options.block_at(step)
        block = self.other_blocks[index - 1] if index else self.block
        given = (block, job.step_embeddings[step - 1], step > 1 and index != options.block_at(step - 1))
        if not torch.is_grad_enabled():
            return work.advance(*given)
        if options.backprop_steps is not None and step <= job.caps.max() - options.backprop_steps:
            with torch.no_grad():
                moved = work.advance(*given)
            return moved.bypassed(work)
        if options.checkpointing:  # The reentrant kind gives wrong gradients for shared weights across processes.
            return checkpoint(work.advance, *given, use_reentrant=False)
        return work.advance(*given)

    def _ask(self, rule: Scorer, state: State, work: Packed | Masked, at_cap: Flags) -> tuple[Flags, _Notes]:
        """Which segments halt."""
        if torch.is_grad_enabled():  # A hard decision has no gradient.
            with torch.no_grad():
                return self._ask(rule, state, work, at_cap)
        roster, step, (settled, memory, mixture, leading) = state._roster, state.step + 1, state._notes
        if step < self.options.min_steps and not at_cap.any():
            return at_cap, state._notes
        tokens, halts, batch = self.read_out(work.rows), at_cap, len(state._depths)
        tokens = (self.exits.at(step)(tokens) if self._has_token_exits else tokens).float()
        means, leading = roster.means(tokens), self._leading(tokens, work, leading)
        if step >= self.options.min_steps:
            pooled = self._pool(np.array([step]), leading, settled + roster.pool(means, np.arange(len(halts)), batch))
            inputs, segments, sizes = (beside(each, tokens) for each in (roster.inputs, roster.segments, roster.sizes))
            scores = rule(Running(inputs, segments, means, pooled, step, tokens, roster.means, sizes, memory))
            scores, thresholds = scores if isinstance(scores, Scores) else Scores(scores), state._job.thresholds
            halts = at_cap | (scores.values.float().numpy(force=True) >= thresholds[roster.inputs])
            memory = scores.memory
            if scores.shares is not None:  # An input that may not halt is plain full depth, and mixes nothing.
                shares = scores.shares * beside(~halts & np.isfinite(thresholds)[roster.inputs], tokens)
                mixture = (mixture or Mixture.empty(state._job.tokens.values)).added(
                    beside(work.cells, tokens), tokens, shares.repeat_interleave(sizes, output_size=len(tokens))
                )
        halted = halts.nonzero()[0]
        if 0 < len(halted) < len(halts):
            settled = settled + roster.pool(means, halted, batch)
        return halts, _Notes(settled, memory, mixture, leading)

    def _leading(self, rows: Tensor, work: Packed | Masked, earlier: Tensor | None) -> Tensor | None:
        """The latest read-out of each input's leading tokens, whether they still run or not."""
        if not (count := self.options.leading_tokens):
            return None
        inputs, places = np.divmod(work.cells, work.layout.width)
        (chosen,) = (places < count).nonzero()
        leading = rows.new_zeros(len(work.layout.lengths), count, rows.shape[1]) if earlier is None else earlier.clone()
        leading[beside(inputs[chosen], rows), beside(places[chosen], rows)] = rows[beside(chosen, rows)]
        return leading

    def _pool(self, depths: Indices, tokens: Tensor | None, mean: Tensor) -> Tensor:
        """`depths` has each input's deepest step, or one for all. `tokens` begins with the leading ones."""
        options, pooled = self.options, mean
        if tokens is not None and options.leading_tokens:
            pooled = tokens[:, : options.leading_tokens].flatten(1)
            pooled = torch.cat([pooled, mean], dim=1) if options.pooling.endswith("mean") else pooled
        return self.exits(pooled.to(self.zeros().dtype), depths) if options.exits == "pooled" else pooled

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
        values = tokens.values.to(self.zeros().dtype)  # Under autocast, the residual stream stays float32.
        batch, _, dim = values.shape
        caps = _for_each(self.options.max_steps if max_steps is None else max_steps, batch).astype(np.int64)
        thresholds = _for_each(threshold, batch).astype(np.float32)
        thresholds[thresholds >= 1] = np.inf
        if dim != self.options.dim:
            raise HaltwiseError(f"the tokens have {dim} channels, but the core's dim is {self.options.dim}.")
        if self.options.schedule and caps.max() > self.options.max_steps:
            raise HaltwiseError(
                f"this core has no block for step {caps.max()}: it is a stack of {self.options.max_steps} layers."
            )
        if execution not in _EXECUTIONS:
            raise HaltwiseError(f"execution is {execution!r}; it must be 'packed' or 'masked'.")
        roster, cells, sizes = Roster.of(tokens)
        if not (sizes.any(axis=1) & (caps >= 1)).all():
            raise HaltwiseError("every input needs at least one real token and at least one step.")
        turn = rotation(tokens.positions.flatten(0, 1), dim // self.options.heads) if self.options.rotary else None
        job = _Job(tokens, beside(sizes, values), self.step_embedding(int(caps.max())), thresholds, caps)
        work = _EXECUTIONS[execution].start(values, Layout.of(cells, tokens), turn)
        return State(0, job, work, roster, np.zeros_like(sizes), _Notes(torch.zeros(batch, dim, device=values.device)))

    def finish(self, state: State) -> Readout:
        """The result if everything stopped now. It may be taken after any step."""
        tokens, values = state._job.tokens, self.read_out(state._work.dense())
        segment, mixture = tokens.segment.long(), state._notes.mixture
        has_padding = bool(tokens.is_padding.any())
        segment = segment * ~tokens.is_padding if has_padding else segment
        if self._has_token_exits:
            by_token = np.take_along_axis(state._depths, segment.numpy(force=True), axis=1)
            values = self.exits(values.flatten(0, 1), by_token.ravel()).view(values.shape)
        values = values if mixture is None else mixture.ended(values)
        values = values * ~tokens.is_padding[..., None] if has_padding else values
        depths, pool = beside(state._depths, values), partial(self._pool, state._depths.max(axis=1))
        return Readout(
            values, tokens.is_padding, segment, tokens.positions, state._job.sizes, depths, tokens.stride, pool
        )

    def trajectory(self, tokens: Tokens, starts: Sequence[Tensor] = ()) -> list[Float[Tensor, "row dim"]]:
        """The real tokens' states after each step, at full depth. With `starts`, steps 2 and on begin from those."""
        state, states = self.start(tokens), list[Tensor]()
        work: _Work = state._work
        for step in range(1, self.options.max_steps + 1):
            work = replace(work, rows=starts[step - 2]) if starts and step > 1 else work
            work = self._advance(work, state._job, step)
            states.append(work.rows)
        return states


def _share_matrices(block: nn.Module, first: nn.Module) -> None:
    for layer, its_first in zip(block.modules(), first.modules(), strict=True):
        for name, weight in list(its_first.named_parameters(recurse=False)):
            if weight.dim() > 1:
                setattr(layer, name, weight)


def _for_each(setting: float | Tensor, batch: int) -> NDArray[np.generic]:
    return np.full(batch, setting.numpy(force=True) if isinstance(setting, Tensor) else setting)
