"""Indices into flat rows.

They are NumPy on the host. A step needs dozens of tiny operations on them, and in torch those would cost more than a
late step's arithmetic on a CPU, and a kernel launch or a wait each on an accelerator.
"""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltwise_runtime import indexing as base
from haltwise_runtime.indexing import Indices


@final
class PaddedIndex(base.PaddedIndex):
    def pad(self, rows: Tensor, *channels: int) -> Tensor:
        """By sequence and place, and with each row in the shape of `channels`."""
        cells = rows if self.is_even else take(rows, self.rows.ravel())
        return cells.view(-1, self.width, *channels)

    def unpad(self, padded: Tensor) -> Tensor:
        """From a tensor whose first two axes are sequence and place."""
        cells = padded.reshape(len(self.lengths) * self.width, -1)
        return cells if self.is_even else take(cells, self.cells)


def to_device(array: NDArray[Any], like: Tensor) -> Tensor:
    """A copy from pinned memory joins a GPU's queue. Any other would wait until that queue is empty."""
    tensor = torch.from_numpy(array)
    if like.is_cuda:
        return tensor.pin_memory().to(like.device, non_blocking=True)
    return tensor if like.is_cpu else tensor.to(like.device)


def upload(like: Tensor, *indices: Indices) -> Sequence[Tensor]:
    """Several vectors, which go to an accelerator in one buffer."""
    if like.is_cpu:
        return [torch.from_numpy(each) for each in indices]
    return torch.split(to_device(np.concatenate(indices), like), [len(each) for each in indices])


def take(table: Tensor, rows: Indices) -> Tensor:
    return table.index_select(0, to_device(rows, table))


def put(table: Tensor, rows: Indices, values: Tensor) -> Tensor:
    """Along the last axis but one. It writes in place, unless backpropagation needs the table as it was."""
    if torch.is_grad_enabled() or table.requires_grad:
        return table.index_copy(-2, to_device(rows, table), values)
    if table.is_cpu and table.dtype == torch.float32:
        table.numpy()[..., rows, :] = values.detach().numpy()  # Whole rows, where torch goes by element.
    else:
        table[..., to_device(rows, table), :] = values
    return table


def stacked(tables: Sequence[Tensor | None], counts: Sequence[int]) -> Tensor | None:
    """End to end, with `counts` rows of zeros for those that are missing."""
    if (like := next((each for each in tables if each is not None), None)) is None:
        return None
    pairs = zip(tables, counts, strict=True)
    return torch.cat([like.new_zeros(count, *like.shape[1:]) if each is None else each for each, count in pairs])
