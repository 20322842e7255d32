"""Writes after a batch of inputs, a few tokens at a time, with the result of one pass over them all."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import final

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from haltwise.model.cache import Cache, Cached
from haltwise.model.core import Core, State
from haltwise.model.packing import Packed
from haltwise.model.roster import Indices, to_device
from haltwise.model.stopping import Running, Scorer, Scores
from haltwise.model.tokens import Readout, Tokens


@final
class Continuation:
    """Each written token halts on its own. `depths` and `sizes` grow with each input's segments, the prefix's first."""

    def __init__(
        self,
        core: Core,
        prefix: Tokens,
        rule: Scorer | None = None,
        *,
        threshold: float = 0.5,
        max_steps: int | None = None,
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
        self._cache = Cache(len(state._job.step_embeddings), len(values))
        readout, counts = self._run(state, inputs), lengths.numpy(force=True)
        self._written += counts
        return readout.values[to_device(inputs, values), to_device(counts - 1 - tokens.written, values)]

    @torch.no_grad()
    def add(self, values: Float[Tensor, "input dim"], inputs: Sequence[int]) -> Float[Tensor, "input dim"]:
        """One more token for each of these `inputs`, which must rise. Returns its read-out."""
        assert self._first is not None, "call begin first"
        job, lines = self._first._job, np.array(inputs, np.int64)
        starts = job.tokens.positions[to_device(lines, values), -job.tokens.written]
        segment = torch.zeros(len(lines), 1, dtype=torch.long, device=values.device)
        positions = (starts + to_device(self._written[lines, None], values))[:, None]
        tokens = Tokens(values[:, None], segment.bool(), segment, positions, written=1, reach=job.tokens.reach)
        state = self._core._begin(tokens, job.thresholds[lines], job.caps[lines], job.step_embeddings, 0, "packed")
        readout = self._run(state, lines)
        self._written[lines] += 1
        return readout.values[:, 0]

    def _run(self, state: State, lines: Indices) -> Readout:
        core, job, rule = self._core, state._job, self._numbered(lines)
        assert isinstance(state._work, Packed)
        state = replace(state, _work=Cached.start(state._work, self._cache, lines, self._written[lines]))
        while not state.is_done:
            state = core.step(state, rule)
        assert isinstance(state._work, Cached)
        for step in filter(core.options.changes_block, range(state.step + 1, int(job.caps.max()) + 1)):
            state._work.renew(core._block_at(step), partial(job.added, step), step)
        readout = core.finish(state)
        for line, depths, sizes in zip(lines.tolist(), readout.depths.tolist(), readout.sizes.tolist(), strict=True):
            count = len(np.trim_zeros(sizes, "b")) if len(sizes) > 1 else 1
            self.depths[line] += depths[:count]
            self.sizes[line] += sizes[:count]
        return readout

    def _numbered(self, lines: Indices) -> Scorer | None:
        """The rule, which is told the inputs and the segments as one pass over everything would number them."""
        if (rule := self._rule) is None:
            return None
        pooled = self._core.zeros(len(self._written), self._core.options.pooled_dim).float()
        inputs, firsts = (
            to_device(lines, pooled),
            to_device(np.array([len(self.depths[each]) for each in lines]), pooled),
        )

        def numbered(running: Running) -> Tensor | Scores:
            segments = running.segments + firsts[running.inputs]
            return rule(replace(running, inputs=inputs[running.inputs], segments=segments, pooled=pooled))

        return numbered
