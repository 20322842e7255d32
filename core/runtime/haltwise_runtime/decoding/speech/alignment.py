"""When each written token was said, by dynamic time warping over cross-attention (Radford et al., 2022)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.indexing import Indices

_SMOOTHED = np.array([1, 2, 3, 2, 1], np.float32) / 9


def token_starts(alignment: NDArray[np.float32], counts: Indices, frames: int) -> Indices:
    """The first of so many `frames` for each token. `alignment` is by token, head and key, and keys have `counts`."""
    keys = np.arange(len(counts)).repeat(counts)[:frames]
    weights = alignment[:, :, : keys[-1] + 1]
    centred = weights - weights.mean(axis=0)
    scores = (centred / np.sqrt(np.square(centred).mean(axis=0) + 1e-12)).mean(axis=1)[:, keys]
    padded = np.pad(scores, ((0, 0), (len(_SMOOTHED) // 2,) * 2), "edge")
    return best_path(sum(weight * padded[:, at : at + len(keys)] for at, weight in enumerate(_SMOOTHED)))


def best_path(scores: Any) -> Indices:
    """The column at which each row begins, on the path of the highest sum. A row may begin where the last ended."""
    sums = np.cumsum(scores, axis=1, dtype=np.float64)
    best, entries = sums[0], []
    for own, row in zip(scores[1:], sums[1:], strict=True):
        diagonal = np.append(-np.inf, best[:-1])
        gains = np.maximum(best, diagonal) + own - row  # Of beginning at each column.
        entries.append((gains, diagonal > best))
        best = np.maximum.accumulate(gains) + row
    starts, end = np.zeros(len(scores), np.int64), scores.shape[1] - 1
    for index, (gains, is_diagonal) in reversed(list(enumerate(entries, start=1))):
        starts[index] = start = gains[: end + 1].argmax()
        end = start - is_diagonal[start]
    return starts
