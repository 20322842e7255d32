"""Idle segments, such as Whisper's padding, halt before the first step: a few of their tokens stand in for the rest.

A stand-in's key counts once for each token that it stands for. It is one of those tokens, and not their mean:
averaging blurs their positions, which changed Whisper's answers ten times as much.
"""

from dataclasses import replace

import numpy as np

from haltwise_runtime.indexing import Indices
from haltwise_runtime.policy import Outcome
from haltwise_runtime.samples import Segments

PADDING_ALONE = 0.99
"""A threshold that only what holds nothing at all reaches."""
IDLEST_PAUSE = 0.9
"""Nothing else scores more."""


def token_counts(segments: Segments, ids: Indices, threshold: float, most: int) -> Indices:
    """How many tokens each of an input's stands for, or 0 if another stands for it. Their segments' `ids` rise."""
    if threshold >= 1 or segments.idle is None:
        return np.ones_like(ids)
    is_idle, places = (segments.idle >= threshold)[ids], np.arange(len(ids))
    starts = (~is_idle | ((places - ids.searchsorted(ids)) % most == 0)).nonzero()[0]
    lengths, counts = np.diff(starts, append=len(ids)), np.zeros_like(ids)
    counts[starts + lengths // 2] = lengths
    return counts


def with_shared_depths(outcome: Outcome, counts: Indices) -> Outcome:
    """From that of the stand-ins alone. The tokens of a segment share its stand-ins' steps, rounded up."""
    depths, rows = np.array(outcome.depths), np.array(outcome.sizes)
    sizes = np.diff(np.append(0, counts.cumsum())[rows.cumsum()], prepend=0)
    shares = -(-depths * rows // sizes.clip(min=1))
    return replace(outcome, depths=shares.tolist(), sizes=sizes.tolist(), stand_ins=(outcome.depths, outcome.sizes))
