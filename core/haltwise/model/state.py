"""A batch between two steps. Inputs can leave it and join it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from haltwise.model.accumulator import Accumulator
from haltwise.model.indexing import stacked, take, to_device
from haltwise.model.kv import KVStore
from haltwise.model.layout import ActiveSegments, Layout
from haltwise.model.stopping import Scores
from haltwise_runtime.architecture import Execution, Window
from haltwise_runtime.indexing import Flags, Indices, starts_of


class State(NamedTuple):
    """`Core.step` may reuse its memory, so step each state once. Only `step` and `is_done` are public."""

    active: ActiveSegments
    rows: Tensor  # The hidden states of the running tokens.
    store: KVStore
    execution: Execution
    step_embeddings: Tensor
    caps: Indices  # By input, as are the next two.
    thresholds: NDArray[np.float64]
    steps: Indices
    depths: Indices  # By input and segment id, and 0 until that segment halts.
    rotations: Tensor | None  # By token, as is the next.
    injected: Tensor | None
    window: Window
    is_pooled_only: bool  # Whether nothing but the leading tokens will be read at the end.
    step: int = 0  # The most steps that a running input has taken,
    is_mixed: bool = False  # and whether some have taken fewer.
    halted: tuple[tuple[Indices, Tensor], ...] = ()  # Tokens and their final states. Later pairs override earlier.
    memory: Tensor | None = None  # The stop rule's own, by running segment.
    accumulator: Accumulator = Accumulator()

    @property
    def layout(self) -> Layout:
        return self.active.layout

    @property
    def is_done(self) -> bool:
        return len(self.active.tokens) == 0

    def counted(self) -> "State":
        """With one more step for each running input."""
        steps = self.steps + (self.active.counts > 0)
        theirs = steps[self.active.running].tolist()
        return self._replace(steps=steps, step=max(theirs), is_mixed=min(theirs) < max(theirs))

    def needed_rows(self) -> Indices | None:
        """Those whose next state anyone will read, if not all are. At its cap, an input needs only the pooled ones."""
        if not (self.is_pooled_only and np.count_nonzero(is_last := self.steps >= self.caps)):
            return None
        layout, tokens = self.layout, self.active.tokens
        is_read = layout.is_leading if self.store.hosts is None else np.zeros_like(layout.is_leading)
        if self.store.hosts is not None:
            is_read[self.store.hosts[layout.is_leading]] = True
        is_needed = is_read[tokens] | ~is_last[layout.inputs[tokens]]
        starts = starts_of(self.active.index.lengths)
        is_needed[starts] |= ~np.logical_or.reduceat(is_needed, starts)  # Attention takes no input without a query.
        return None if is_needed.all() else is_needed.nonzero()[0]

    def embedded(self, hidden: Float[Tensor, "row dim"], tokens: Indices) -> Float[Tensor, "row dim"]:
        """What goes into the block: these tokens' states, their step's embedding, and their input if it is injected."""
        if self.is_mixed:
            steps = self.steps[self.layout.inputs[tokens]]
            added = take(self.step_embeddings, steps - 1)
            if self.injected is not None:
                added = added + take(self.injected, tokens) * to_device(steps[:, None] > 1, added)
        else:
            added = self.step_embeddings[self.step - 1]
            added = added if self.injected is None or self.step == 1 else added + take(self.injected, tokens)
        return hidden + added

    def rotation(self, tokens: Indices) -> Tensor | None:
        every = self.rotations
        return every if every is None or len(tokens) == every.shape[0] else take(every, tokens)

    def hidden(self, tokens: Indices | None = None) -> Float[Tensor, "token dim"]:
        """The latest states of these tokens, or of all."""
        if not self.halted:
            return self.rows if tokens is None else take(self.rows, tokens)
        parts = self.halted if self.is_done else (*self.halted, (self.active.tokens, self.rows))
        if len(parts) == 1 and tokens is None:
            return parts[0][1]
        known, sources = np.concatenate([each for each, _ in parts]), np.empty(len(self.layout.cells), np.int64)
        sources[known] = np.arange(len(known))
        return take(torch.cat([each for _, each in parts]), sources if tokens is None else sources[tokens])

    def depths_now(self, segments: Flags | slice = slice(None)) -> Indices:
        """Were these running segments to halt."""
        inputs, depths = self.active.inputs[segments], self.depths.copy()
        depths[inputs, self.active.ids[segments]] = self.steps[inputs]
        return depths

    def retire(self, halts: Flags, reads: Tensor | None = None, scores: Scores | None = None) -> "State":
        """Set aside the segments that halt. If a stop rule was asked, it gave `scores` for the read-outs `reads`."""
        accumulator, memory = self.accumulator, self.memory if scores is None else scores.memory
        if reads is not None and scores is not None and scores.shares is not None:
            # An input that may not halt is plain full depth, and mixes nothing.
            goes_on = to_device(~halts & np.isfinite(self.thresholds)[self.active.inputs], reads)
            accumulator = accumulator.with_shares(self.active, reads, scores.shares * goes_on)
        if not np.count_nonzero(halts):
            return self._replace(memory=memory, accumulator=accumulator)
        active, stays = self.active.keep(~halts)
        rows, gone, store = self.rows, (self.active.tokens, self.rows), self.store
        if len(active.tokens):
            leaving = (~stays).nonzero()[0]
            if 2 * len(leaving) < len(stays):  # Or else it is cheaper to set all aside, and override some later.
                gone = self.active.tokens[leaving], take(rows, leaving)
            if reads is not None:  # Or else whole inputs have halted, at their caps.
                rows, store = store.merge(self.active, stays, rows, reads)
                accumulator = accumulator.with_halted(self.active, reads, leaving, store.hosts)
            rows, store = take(rows, stays.nonzero()[0]), store.retire(active)
            memory = None if memory is None else take(memory, (~halts).nonzero()[0])
        return self._replace(
            active=active,
            rows=rows,
            store=store,
            depths=self.depths_now(halts),
            halted=(*self.halted, gone),
            memory=memory,
            accumulator=accumulator,
        )

    def select(self, chosen: Flags) -> "State":
        """Some of the inputs, running or not, as a batch of their own."""
        if chosen.all():
            return self
        layout, is_chosen = self.layout.select(chosen), chosen[self.layout.inputs]
        tokens, depths = is_chosen.nonzero()[0], self.depths[chosen, : layout.sizes.shape[1]]
        active, hidden = ActiveSegments.of(layout, (layout.sizes > 0) & (depths == 0)), self.hidden(tokens)
        is_whole = len(active.tokens) == len(tokens)
        return self._replace(
            active=active,
            rows=hidden if is_whole else take(hidden, active.tokens),
            store=self.store.select(is_chosen),
            caps=self.caps[chosen],
            thresholds=self.thresholds[chosen],
            steps=self.steps[chosen],
            depths=depths,
            rotations=None if self.rotations is None else take(self.rotations, tokens),
            injected=None if self.injected is None else take(self.injected, tokens),
            halted=() if is_whole else ((np.arange(len(tokens)), hidden),),
            memory=None if self.memory is None else take(self.memory, chosen[self.active.inputs].nonzero()[0]),
            accumulator=self.accumulator.select(chosen, is_chosen),
        )

    @staticmethod
    def concat(states: Sequence["State"]) -> "State":
        """One batch of several that are not done. Its inputs may be at different steps, if they share a block."""
        if len(states) == 1:
            return states[0]
        layouts = [each.layout for each in states]
        layout, lengths = Layout.concat(layouts), [len(each.cells) for each in layouts]
        firsts, depths, row = [0, *accumulate(lengths[:-1])], np.zeros_like(layout.sizes), 0
        for each in states:
            depths[row : (row := row + each.layout.batch), : each.depths.shape[1]] = each.depths
        return states[0]._replace(
            active=ActiveSegments.of(layout, (layout.sizes > 0) & (depths == 0)),
            rows=torch.cat([each.rows for each in states]),
            store=states[0].store.concat([each.store for each in states], lengths),
            step_embeddings=max((each.step_embeddings for each in states), key=len),
            caps=np.concatenate([each.caps for each in states]),
            thresholds=np.concatenate([each.thresholds for each in states]),
            steps=np.concatenate([each.steps for each in states]),
            depths=depths,
            rotations=stacked([each.rotations for each in states], lengths),
            injected=stacked([each.injected for each in states], lengths),
            halted=tuple(
                (tokens + first, rows)
                for each, first in zip(states, firsts, strict=True)
                for tokens, rows in each.halted
            ),
            memory=stacked([each.memory for each in states], [len(each.active.ids) for each in states]),
            accumulator=Accumulator.concat([each.accumulator for each in states], layouts),
        )
