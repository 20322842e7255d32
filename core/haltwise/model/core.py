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
from haltwise.model.cache import Cached
from haltwise.model.context import Layout
from haltwise.model.exits import Exits
from haltwise.model.fillers import fillers_staying, with_fillers, without_fillers
from haltwise.model.masking import Masked
from haltwise.model.mixing import Mixture
from haltwise.model.options import CoreOptions
from haltwise.model.packing import Packed
from haltwise.model.positions import StepEmbedding, rotation
from haltwise.model.roster import Flags, Indices, Roster, to_device
from haltwise.model.stopping import Running, Scorer, Scores
from haltwise.model.tokens import Readout, Tokens
from haltwise.model.transformer import TransformerBlock

Execution = Literal["packed", "masked"]
_Work = Any  # A `Packed`, a `Masked` or a `Cached`, which stays what it is.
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
    fillers: int
    injected: Float[Tensor, "cell dim"] | None

    def added(self, step: int, cells: Indices) -> Tensor:
        embedding = self.step_embeddings[step - 1]
        if self.injected is None or step == 1:
            return embedding
        return embedding + self.injected.index_select(0, to_device(cells, embedding))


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
    _work: Packed | Masked | Cached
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
        self.fillers = nn.Parameter(0.1 * torch.randn(options.fillers, options.dim)) if options.fillers else None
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
            if count < len(halts):
                work = work.keep(fillers_staying((~halts).repeat(roster.sizes), work.cells, work.layout, job.fillers))
            roster = roster.keep(~halts)
            if notes.memory is not None:
                notes = notes._replace(memory=notes.memory[to_device(~halts, notes.memory)])
        return State(step, job, work, roster, depths, notes)

    def _block_at(self, step: int) -> Any:
        index = self.options.block_at(step)
        return self.other_blocks[index - 1] if index else self.block

    def _advance(self, work: _Work, job: _Job, step: int) -> _Work:
        options = self.options
        given = (self._block_at(step), partial(job.added, step), options.changes_block(step))
        if not torch.is_grad_enabled():
            return work.advance(*given)
        if options.backprop_steps is not None and step <= job.caps.max() - options.backprop_steps:
            with torch.no_grad():
                moved = work.advance(*given)
            return moved.bypassed(work)
        if options.checkpointing:  # The reentrant kind gives wrong gradients for shared weights across processes.
            return checkpoint(work.advance, *given, use_reentrant=False)
        return work.advance(*given)

    def _ask(self, rule: Scorer, state: State, work: _Work, at_cap: Flags) -> tuple[Flags, _Notes]:
        """Which segments halt."""
        if torch.is_grad_enabled():  # A hard decision has no gradient.
            with torch.no_grad():
                return self._ask(rule, state, work, at_cap)
        roster, step, (settled, memory, mixture, leading) = state._roster, state.step + 1, state._notes
        if step < self.options.min_steps and not at_cap.any():
            return at_cap, state._notes
        given, halts, batch = state._job.tokens, at_cap, len(state._depths)
        rows, cells = without_fillers(work.rows, work.cells, work.layout.width, state._job.fillers)
        tokens = self.read_out(rows)
        tokens = (self.exits.at(step)(tokens) if self._has_token_exits else tokens).float()
        means, leading = roster.means(tokens), self._leading(tokens, cells, given, leading)
        if step >= self.options.min_steps:
            mean = settled if given.written else settled + roster.pool(means, np.arange(len(halts)), batch)
            pooled = self._pool(given, np.array([step]), leading, mean)
            inputs, segments, sizes = (
                to_device(each, tokens) for each in (roster.inputs, roster.segments, roster.sizes)
            )
            scores = rule(Running(inputs, segments, means, pooled, step, tokens, roster.means, sizes, memory))
            scores, thresholds = scores if isinstance(scores, Scores) else Scores(scores), state._job.thresholds
            halts = at_cap | (scores.values.float().numpy(force=True) >= thresholds[roster.inputs])
            memory = scores.memory
            if scores.shares is not None:  # An input that may not halt is plain full depth, and mixes nothing.
                shares = scores.shares * to_device(~halts & np.isfinite(thresholds)[roster.inputs], tokens)
                mixture = (mixture or Mixture.empty(given.values)).added(
                    to_device(cells, tokens), tokens, shares.repeat_interleave(sizes, output_size=len(tokens))
                )
        halted = halts.nonzero()[0]
        if 0 < len(halted) < len(halts) and not given.written:
            settled = settled + roster.pool(means, halted, batch)
        return halts, _Notes(settled, memory, mixture, leading)

    def _leading(self, rows: Tensor, cells: Indices, given: Tokens, earlier: Tensor | None) -> Tensor | None:
        """The latest read-out of each input's leading tokens, whether they still run or not."""
        if not (count := self.options.leading_tokens):
            return None
        inputs, places = np.divmod(cells, given.values.shape[1])
        (chosen,) = (places < count).nonzero()
        leading = rows.new_zeros(len(given.values), count, rows.shape[1]) if earlier is None else earlier.clone()
        leading[to_device(inputs[chosen], rows), to_device(places[chosen], rows)] = rows[to_device(chosen, rows)]
        return leading

    def _pool(self, given: Tokens, depths: Indices, tokens: Tensor | None, mean: Tensor) -> Tensor:
        """`depths` has each input's deepest step, or one for all. `tokens` begins with the leading ones."""
        options, pooled = self.options, mean
        if given.written:
            return mean.new_zeros(len(mean), options.pooled_dim)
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

        A threshold of 1 never halts early, even where a score rounds to 1. A growing cap may lower `max_steps`.
        """
        (batch, _, dim), options = tokens.values.shape, self.options
        caps = _for_each(options.max_steps if max_steps is None else max_steps, batch).astype(np.int64)
        thresholds = _for_each(threshold, batch).astype(np.float32)
        thresholds[thresholds >= 1] = np.inf
        if dim != options.dim:
            raise HaltwiseError(f"the tokens have {dim} channels, but the core's dim is {options.dim}.")
        options.check_steps(int(caps.max()))
        if execution not in _EXECUTIONS:
            raise HaltwiseError(f"execution is {execution!r}; it must be 'packed' or 'masked'.")
        if options.cap != "constant" or options.fillers:
            if not all(lengths := tokens.prefix_lengths.tolist()):
                raise HaltwiseError(
                    "core.cap and core.fillers need an input before the written tokens. Leave them out."
                )
            caps = caps if options.cap == "constant" else np.minimum(caps, list(map(options.cap_for, lengths)))
        steps = max(int(caps.max()), 0)
        embeddings = self.step_embedding(steps) if options.step_embedding else self.zeros(steps, dim)
        return self._begin(tokens, thresholds, caps, embeddings, options.fillers, execution)

    def _begin(
        self, given: Tokens, thresholds: Any, caps: Indices, embeddings: Tensor, fillers: int, execution: Execution
    ) -> State:
        (roster, cells, sizes), tokens = Roster.of(given), given
        if not (sizes.any(axis=1) & (caps >= 1)).all():
            raise HaltwiseError("every input needs at least one real token and at least one step.")
        if fillers and self.fillers is not None:
            _, cells, _ = Roster.of(tokens := with_fillers(given, self.fillers))
        values = tokens.values.to(self.zeros().dtype)  # Under autocast, the residual stream stays float32.
        (batch, _, dim), options = values.shape, self.options
        turn = rotation(tokens.positions.flatten(0, 1), dim // options.heads) if options.rotary else None
        injected = values.masked_fill(tokens.is_padding[..., None], 0).flatten(0, 1) if options.injection else None
        job = _Job(given, to_device(sizes, values), embeddings, thresholds, caps, fillers, injected)
        work = _EXECUTIONS[execution].start(values, Layout.of(cells, tokens), turn)
        return State(0, job, work, roster, np.zeros_like(sizes), _Notes(torch.zeros(batch, dim, device=values.device)))

    def finish(self, state: State) -> Readout:
        """The result if everything stopped now. It may be taken after any step."""
        tokens, values = state._job.tokens, self.read_out(state._work.dense()[:, state._job.fillers :])
        segment, mixture = tokens.segment.long(), state._notes.mixture
        has_padding = bool(tokens.is_padding.any())
        segment = segment * ~tokens.is_padding if has_padding else segment
        if self._has_token_exits:
            by_token = np.take_along_axis(state._depths, segment.numpy(force=True), axis=1)
            values = self.exits(values.flatten(0, 1), by_token.ravel()).view(values.shape)
        values = values if mixture is None else mixture.ended(values)
        values = values * ~tokens.is_padding[..., None] if has_padding else values
        depths, pool = to_device(state._depths, values), partial(self._pool, tokens, state._depths.max(axis=1))
        placing = (tokens.is_padding, segment, tokens.positions, state._job.sizes)
        return Readout(values, *placing, depths, tokens.stride, pool, tokens.written)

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
