"""A query's passages as rivals: one halts when it lies far enough behind the best few."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.indexing import Indices

MOST_RIVALS = 128
"""So many passages run together, whatever the batch size. Longer lists go in groups, of which each keeps its best."""


def trailing(scores: NDArray[Any], inputs: Indices, top_k: int | None) -> NDArray[Any]:
    """For each running segment, how far its input's score lies below the k-th best; for the best k, minus infinity.

    Without a `top_k` the inputs are no rivals, and none trails.
    """
    own = scores[np.diff(inputs, prepend=-1) != 0]
    if top_k is None or len(own) <= top_k:
        return np.full_like(scores, -np.inf)
    gaps = np.partition(own, -top_k)[-top_k] - scores
    return np.where(gaps > 0, gaps, -np.inf)
