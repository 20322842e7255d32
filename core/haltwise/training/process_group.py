"""The processes of one run, and what they tell one another. Each must make these calls in the same order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, final

import torch
import torch.distributed as dist

from haltwise_runtime.errors import HaltwiseError, describe

_Value = TypeVar("_Value")


@final
class SharedError(HaltwiseError):
    """One that every process raises, so that only rank 0 need show it."""


@final
@dataclass(frozen=True)
class ProcessGroup:
    """Rank 0 alone writes, tracks and speaks."""

    rank: int = 0
    size: int = 1
    node_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def local_rank(self) -> int:
        return self.rank % self.node_size

    def gather(self, value: _Value) -> list[_Value]:
        """Everyone's, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: _Value) -> _Value:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return value if self.is_rank_zero else values[0]

    def sums(self, values: Sequence[float]) -> list[float]:
        """Cheap enough for every batch."""
        if self.size == 1:
            return list(values)
        dist.all_reduce(summed := torch.tensor(values, dtype=torch.float64))
        return summed.tolist()

    def each(self, work: Callable[[], _Value]) -> _Value:
        """If the work fails in any process, it fails in all, and none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather(describe(error))
            if self.is_rank_zero:
                raise
            raise SharedError(describe(error)) from error
        for rank, cause in enumerate(self.gather(None)):
            if cause is not None:
                raise SharedError(f"process {rank}: {cause}" if rank else cause)
        return result

    def on_rank_zero(self, work: Callable[[], _Value]) -> _Value | None:
        """The others wait, and get `None`."""
        return self.each(work if self.is_rank_zero else lambda: None)
