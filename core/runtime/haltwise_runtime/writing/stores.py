"""The keys and values of a batch that is being written."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np

from haltwise_runtime.indexing import Indices, as_bias
from haltwise_runtime.writing.stack import Floats, Memory, Stack

_SPARE_COLUMNS = 16


@final
class Stores:
    """Causal ones, with a row for each beam, and static ones, which all beams of an input share.

    Each is by row, head, token and channel, so that the first rows of it can be given to the stack without a copy.
    """

    def __init__(self, stack: Stack, memories: Sequence[Memory]) -> None:
        shape, width = stack.shape, max(len(each.counts) for each in memories)
        self._stack, self._heads, self._channels = stack, shape.heads, shape.dim // shape.heads
        self._like, self.length = memories[0].rows, 0
        self.inputs = np.arange(len(memories))  # Those that go on, in the order of their rows.
        self._static = [self._zeros(len(memories), width) for _ in range(2 * shape.layers)]
        self._causal = [self._zeros(len(memories), _SPARE_COLUMNS) for _ in self._static]
        self._key_bias = as_bias(np.zeros((len(memories), width), np.bool_))
        for row, (rows, counts) in enumerate(memories):
            self._key_bias[row, : len(counts)] = np.log(counts)
            by_store = rows.reshape(len(counts), -1, self._heads, self._channels)
            for index, store in enumerate(self._static):
                store[row, :, : len(counts)] = by_store[:, index].swapaxes(0, 1)

    def _zeros(self, rows: int, width: int) -> Any:
        return self._stack.zeros(rows, self._heads, width, self._channels, like=self._like)

    def add(self, ids: Indices) -> tuple[Floats, Floats]:
        """Take ids by input, beam and place. After the last: the next's log-probabilities, and the alignment."""
        start, self.length = self.length, self.length + ids.shape[2]
        if self.length > self._causal[0].shape[2]:
            self._widen(start)
        positions, width = np.arange(start, self.length), self._causal[0].shape[2]
        is_seen = np.hstack([np.tile(np.arange(width) < start, (len(positions), 1)), positions <= positions[:, None]])
        given = [*self._causal, *self._static]
        logs, alignment, fresh = self._stack.run(ids, positions, as_bias(is_seen), self._key_bias, given)
        for store, new in zip(self._causal, fresh, strict=True):
            store[:, :, start : self.length] = new
        return logs, alignment

    def _widen(self, used: int) -> None:
        for index, old in enumerate(self._causal):
            self._causal[index] = self._zeros(len(old), self.length + _SPARE_COLUMNS)
            self._causal[index][:, :, :used] = old[:, :, :used]

    def keep(self, parents: dict[int, list[int]]) -> None:
        """Only these inputs go on, each with beams that continue the given ones."""
        beams, count = len(self._causal[0]) // len(self.inputs), len(parents)
        goes_on, order = np.array([each in parents for each in self.inputs.tolist()]), np.arange(count)
        holes, last = (~goes_on[:count]).nonzero()[0], count + goes_on[count:].nonzero()[0]
        order[holes] = last
        self.inputs = self.inputs[order]
        rows = beams * order[:, None] + [parents[each] for each in self.inputs.tolist()]
        if count < len(goes_on):  # The last rows fill the holes, because static stores are too large to copy whole.
            for store in self._static:
                store[holes] = store[last]
            self._static, self._key_bias = [store[:count] for store in self._static], self._key_bias[order]
        if rows.ravel().tolist() != list(range(len(self._causal[0]))):
            self._causal = [store[rows.ravel()] for store in self._causal]
