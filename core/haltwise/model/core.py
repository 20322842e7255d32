"""The recurrent core: one block, applied until each segment halts."""

from collections.abc import Sequence
from functools import partial
from typing import Any, final

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from haltwise.model.block import Block, TransformerBlock
from haltwise.model.execution import MaskedStore, masked_pass, packed_pass
from haltwise.model.exits import Exits
from haltwise.model.indexing import take, to_device, upload
from haltwise.model.kv import HideStore, KeepStore, KVStore
from haltwise.model.lab import growing_caps, with_fillers
from haltwise.model.layout import ActiveSegments, Layout
from haltwise.model.matching import Matcher
from haltwise.model.merging import MergeStore
from haltwise.model.positions import StepEmbedding, rotation
from haltwise.model.state import State
from haltwise.model.stopping import Running, Scorer, Scores, Step, as_scores
from haltwise.model.tokens import Readout, Tokens
from haltwise_runtime.architecture import CoreOptions, Execution, Halting, Unsupported
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Flags, Indices

_PASSES = {"packed": packed_pass, "masked": masked_pass}
_STORES: dict[str, type[KVStore]] = {each.kind: each for each in (KeepStore, HideStore, MergeStore)}


@final
class Core(nn.Module):
    """A Universal Transformer that halts segment by segment.

    A halted segment keeps its hidden state. By default, running segments attend to the keys of its last step.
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
        has_last_norm = options.norm == "before" and options.final_norm
        self.read_out = nn.LayerNorm(options.dim, options.norm_eps) if has_last_norm else nn.Identity()
        self._has_token_exits = options.exits in ("token", "auto")
        width = options.dim if self._has_token_exits else options.pooled_dim
        count = 0 if options.exits == "none" else options.max_steps - (not options.last_exit)
        self.exits = Exits(count, width, options.exit_ratio)
        self.drift = Exits(max(options.max_steps - 2, 0) * options.drift, options.dim, options.exit_ratio)
        self.salience = nn.Buffer(torch.zeros(options.max_steps - 1, options.dim)) if options.salience else None
        self.matcher = Matcher(options.dim, options.max_steps - 1) if options.matching else None
        for index, letter in enumerate(options.schedule or "") if options.own_norms else ():
            _share_matrices(blocks[index], blocks[(options.schedule or "").index(letter)])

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
        return self.finish(self._to_end(state, rule))

    def _to_end(self, state: State, rule: Scorer | None) -> State:
        while not state.is_done:
            state = self.step(state, rule)
        return state

    def step(self, state: State, rule: Scorer | None = None) -> State:
        """Take the running segments through the block once, and halt those that have had enough."""
        if state.is_done:
            return state
        state = self._through_block(state.counted())
        inputs = state.active.inputs
        steps = state.steps[inputs]
        halts, may_halt = steps >= state.caps[inputs], steps >= self.options.min_steps
        if rule is None or np.count_nonzero(halts) == len(halts) or not np.count_nonzero(halts | may_halt):
            return state.retire(halts)
        reads, scores = self._ask(rule, state, may_halt)
        is_enough = state.active.agreed(scores._reach(state.thresholds[inputs]), state.window)
        return state.retire(halts | (is_enough & may_halt), reads, scores)

    def _through_block(self, state: State) -> State:
        options, changes = self.options, None
        if options.schedule:
            changes = np.array([options.changes_block(step) for step in state.steps.tolist()])
            changes = changes if state.is_mixed else np.full_like(changes, options.changes_block(state.step))
            if len({options.block_at(step) for step in state.steps[state.active.running].tolist()}) > 1:
                raise HaltwiseError("these inputs need different blocks next, so they cannot take a step together.")
        work = partial(_PASSES[state.execution], self._block_at(state.step), self.drift, state, changes)
        if not torch.is_grad_enabled():
            rows, store = work()
        elif options.backprop_steps is not None and state.step <= state.caps.max() - options.backprop_steps:
            with torch.no_grad():
                rows, store = work()
            rows = rows + (state.rows - state.rows.detach())  # The gradient passes this step unchanged.
        else:  # The reentrant kind gives wrong gradients for shared weights across processes.
            rows, store = checkpoint(work, use_reentrant=False) if options.checkpointing else work()
        return state._replace(rows=rows, store=store)

    def _ask(self, rule: Scorer, state: State, may_halt: Flags) -> tuple[Tensor, Scores]:
        """The read-outs of the running tokens, and the rule's scores. A hard decision has no gradient."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self._ask(rule, state, may_halt)
        active, layout = state.active, state.layout
        steps = state.steps if state.is_mixed else np.array([state.step])
        reads = self.read_out(state.rows)
        if self._has_token_exits:
            reads = self.exits(reads, steps[layout.inputs[active.tokens]] if state.is_mixed else steps)
        reads, asked = reads.float(), np.count_nonzero(may_halt)
        if not asked:
            return reads, Scores(reads.new_zeros(len(may_halt)))
        if layout.tokens.written:
            pooled = reads.new_zeros(layout.batch, self.options.pooled_dim)
        else:
            pooled = state.accumulator.pooled(active, reads, np.arange(len(active.tokens)), state.store.hosts)
            pooled = self._pooled_exit(pooled, steps)
        own, (inputs, ids, sizes) = active.own_rows(reads), upload(reads, active.inputs, active.ids, active.sizes)
        mixed = to_device(steps[:, None].astype(np.float32), reads) if state.is_mixed else None
        given = inputs, ids, active.means(own), pooled, state.step, own, active.means, sizes, state.memory
        scores = as_scores(rule(Running(*given, mixed, Step(active, reads, state.store))))
        return reads, scores if asked == len(may_halt) else scores._only_for(to_device(may_halt, reads))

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
        batch, options = tokens.values.shape[0], self.options
        caps = _for_each(options.max_steps if max_steps is None else max_steps, batch)
        return self._start(tokens, _for_each(threshold, batch), caps, options, execution)

    def _start(
        self,
        tokens: Tokens,
        thresholds: NDArray[Any],
        caps: NDArray[Any],
        halting: Halting,
        execution: Execution = "packed",
        *,
        is_pooled_only: bool = False,
    ) -> State:
        """If the read-out `is_pooled_only`, the last step may pass over the tokens that are not pooled."""
        options, dim = self.options, tokens.values.shape[2]
        if dim != options.dim:
            raise HaltwiseError(f"the tokens have {dim} channels, but the core's dim is {options.dim}.")
        options.check_steps(int(caps.max()))
        if execution not in _PASSES:
            raise HaltwiseError(f"execution is {execution!r}; it must be 'packed' or 'masked'.")
        if tokens.written and (halting.store != "keep" or halting.window):
            raise Unsupported(
                "written tokens attend to all before them and know nothing of those after them, "
                "so core.store must be keep, and core.window 0."
            )
        caps, thresholds = growing_caps(tokens, caps.astype(np.int64), options), thresholds.astype(np.float64)
        thresholds[thresholds >= 1] = np.inf
        tokens = with_fillers(tokens, self.fillers) if options.fillers and self.fillers is not None else tokens
        layout = Layout(tokens, options, pinned=halting.pinned)
        if not (layout.sizes.any(axis=1) & (caps >= 1)).all():
            raise HaltwiseError("every input needs at least one real token and at least one step.")
        steps = int(caps.max())
        embeddings = self.step_embedding(steps) if options.step_embedding else self.zeros(steps, dim)
        is_pooled_only &= not (options.pools_mean or tokens.written)
        return self._state(layout, thresholds, caps, embeddings, halting, execution, is_pooled_only)

    def _state(
        self,
        layout: Layout,
        thresholds: NDArray[np.float64],
        caps: Indices,
        embeddings: Tensor,
        halting: Halting,
        execution: Execution = "packed",
        is_pooled_only: bool = False,
    ) -> State:
        options, active, tokens = self.options, ActiveSegments.of(layout), layout.tokens
        rows = layout.flatten(tokens.values).to(self._weight.dtype)  # Under autocast, the residual stays float32.
        kind = halting.store
        store = MaskedStore(active.tokens, kind) if execution == "masked" else _STORES[kind](active.tokens)
        turn = rotation(layout.flatten(tokens.positions), options.dim // options.heads) if options.rotary else None
        by_input = caps, thresholds, np.zeros_like(caps), np.zeros_like(layout.sizes)
        injected, window = rows if options.injection else None, halting.window
        return State(active, rows, store, execution, embeddings, *by_input, turn, injected, window, is_pooled_only)

    def finish(self, state: State) -> Readout:
        """The result if everything stopped now. It may be taken after any step."""
        layout, depths = state.layout, state.depths if state.is_done else state.depths_now()
        reads, tokens = self.read_out(state.hidden()), layout.tokens
        if self._has_token_exits:
            reads = self.exits(reads, layout.token_depths(depths))
        reads = reads if state.store.hosts is None else take(reads, state.store.hosts)
        values, pinned = layout.pad(state.accumulator.final(reads)), None
        if layout.is_pinned is not None:
            pinned = layout.pad(to_device((layout.token_depths(depths) * layout.is_pinned)[:, None], values))[..., 0]
        is_padding, segment, positions = tokens.is_padding, tokens.segment.long(), tokens.positions
        if tokens._unread:
            is_padding, segment, positions = (each[:, tokens._unread :] for each in (is_padding, segment, positions))
        segment = segment if layout.is_dense else segment.masked_fill(is_padding, 0)
        sizes, pool = to_device(layout.sizes, values), partial(self._pool, tokens, state.steps)
        placing = is_padding, segment, positions, sizes, to_device(depths, values), tokens.stride
        return Readout(values, *placing, pool, tokens.written, pinned, tokens._counts)

    def _pool(self, tokens: Tokens, depths: Indices, values: Tensor, mean: Tensor) -> Tensor:
        options = self.options
        if tokens.written:
            return mean.new_zeros(len(mean), options.pooled_dim)
        if options.unpooled:
            counts = (~tokens.is_padding[:, tokens._unread + options.unpooled :]).sum(dim=1, keepdim=True)
            mean = values[:, options.unpooled :].sum(dim=1) / counts.clamp(min=1)
        if options.leading_tokens:
            leading = values[:, : options.leading_tokens].flatten(1)
            mean = torch.cat([leading, mean], dim=1) if options.pools_mean else leading
        return self._pooled_exit(mean, depths)

    def _pooled_exit(self, pooled: Tensor, depths: Indices) -> Tensor:
        return self.exits(pooled.to(self._weight.dtype), depths) if self.options.exits == "pooled" else pooled

    def trajectory(self, tokens: Tokens, starts: Sequence[Tensor] = ()) -> list[Float[Tensor, "row dim"]]:
        """The real tokens' states after each step, at full depth. With `starts`, steps 2 and on begin from those."""
        state, states = self.start(tokens), list[Tensor]()
        for step in range(1, self.options.max_steps + 1):
            state = state._replace(rows=starts[step - 2]) if starts and step > 1 else state
            states.append((state := self._through_block(state.counted())).rows)
        return states

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.block, *self.other_blocks]

    def zeros(self, *shape: int) -> Tensor:
        """On the core's device, and in its precision."""
        return self._weight.new_zeros(shape)

    @property
    def _weight(self) -> Tensor:
        return self.step_embedding.project.weight

    def _block_at(self, step: int) -> Any:
        index = self.options.block_at(step)
        return self.other_blocks[index - 1] if index else self.block


def _share_matrices(block: nn.Module, first: nn.Module) -> None:
    for layer, its_first in zip(block.modules(), first.modules(), strict=True):
        for name, weight in list(its_first.named_parameters(recurse=False)):
            if weight.dim() > 1:
                setattr(layer, name, weight)


def _for_each(setting: float | Tensor, batch: int) -> NDArray[Any]:
    return np.full(batch, setting.numpy(force=True) if isinstance(setting, Tensor) else setting)
