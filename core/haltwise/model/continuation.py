"""Writes after a batch of inputs, a few tokens at a time, with the result of one pass over them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import final

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from haltwise.model.core import Core
from haltwise.model.execution import renewed
from haltwise.model.indexing import to_device, upload
from haltwise.model.kv import CausalStore, KVCache
from haltwise.model.layout import Layout
from haltwise.model.state import State
from haltwise.model.stopping import Running, Scorer, Scores
from haltwise.model.tokens import Readout, Tokens
from haltwise_runtime.indexing import Indices


@final
class Continuation:
    """Each written token halts on its own. `depths` and `sizes` grow with each input's segments, the prefix's first."""

    def __init__(
        self,
        core: Core,
        prefix: Tokens,
        rule: Scorer | None = None,
        *,
        threshold: float | Tensor = 0.5,
        max_steps: int | Tensor | None = None,
    ) -> None:
        self._core, self._prefix, self._rule = core, prefix, rule
        self._threshold, self._max_steps = threshold, max_steps
        self._written = np.zeros(len(prefix.values), np.int64)
        self._first: State | None = None
        self.depths: list[list[int]] = [[] for _ in self._written]
        self.sizes: list[list[int]] = [[] for _ in self._written]

    @torch.no_grad()
    def begin(
        self, values: Float[Tensor, "batch token dim"], lengths: Int[Tensor, " batch"], reach: int | None = None
    ) -> Float[Tensor, "batch dim"]:
        """Run the prefix with the first written tokens, as in `Tokens.followed_by`. Returns each last read-out."""
        tokens, inputs = self._prefix.followed_by(values, lengths, reach), np.arange(len(values))
        self._first = state = self._core.start(tokens, threshold=self._threshold, max_steps=self._max_steps)
        self._cache = KVCache(len(state.step_embeddings), len(values))
        readout, counts = self._run(state, inputs), lengths.numpy(force=True)
        self._starts = tokens.positions[:, -tokens.written, None].numpy(force=True)  # Of the first written tokens.
        self._written += counts
        return readout.values[to_device(inputs, values), to_device(counts - 1 - tokens.written, values)]

    @torch.no_grad()
    def add(self, values: Float[Tensor, "input dim"], inputs: Sequence[int]) -> Float[Tensor, "input dim"]:
        """One more token for each of these `inputs`, which must rise. Returns its read-out."""
        assert self._first is not None, "call begin first"
        first, rows, core = self._first, np.array(inputs, np.int64), self._core
        positions = to_device(self._starts[rows] + self._written[rows, None, None].astype(self._starts.dtype), values)
        segment = torch.zeros(len(rows), 1, dtype=torch.long, device=values.device)
        tokens = Tokens(values[:, None], segment.bool(), segment, positions, written=1, reach=first.layout.tokens.reach)
        layout = Layout(tokens, core.options, pinned=False)
        state = core._state(layout, first.thresholds[rows], first.caps[rows], first.step_embeddings, core.options)
        readout = self._run(state, rows)
        self._written[rows] += 1
        return readout.values[:, 0]

    def _run(self, state: State, inputs: Indices) -> Readout:
        core, store = self._core, CausalStore(self._cache, state.layout, inputs, self._written[inputs])
        state = core._to_end(state._replace(store=store), self._numbered(inputs))
        # A later token may reach a block that none of these did.
        for step in filter(core.options.changes_block, range(state.step + 1, int(state.caps.max()) + 1)):
            renewed(core._block_at(step), core.drift, state._replace(step=step), np.ones(len(inputs), np.bool_))
        readout = core.finish(state)
        for index, depths, sizes in zip(inputs.tolist(), *readout._executed(), strict=True):
            count = len(np.trim_zeros(sizes, "b")) if len(sizes) > 1 else 1
            self.depths[index] += depths[:count]
            self.sizes[index] += sizes[:count]
        return readout

    def _numbered(self, inputs: Indices) -> Scorer | None:
        """The rule, which is told the inputs and the segments as one pass over everything would number them."""
        if (rule := self._rule) is None:
            return None
        pooled = self._core.zeros(len(self._written), self._core.options.pooled_dim).float()
        numbers, firsts = upload(pooled, inputs, np.array([len(self.depths[each]) for each in inputs]))

        def numbered(running: Running) -> Tensor | Scores:
            segments = running.segments + firsts.index_select(0, running.inputs)
            own = numbers.index_select(0, running.inputs)
            return rule(replace(running, inputs=own, segments=segments, pooled=pooled))

        return numbered
