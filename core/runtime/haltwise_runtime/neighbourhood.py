"""Which segments lie near which. A `group` is one input, or one part of a fused input: no other is ever near."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.architecture import Architecture
from haltwise_runtime.indexing import Flags, Indices

_NOWHERE = -1


def pooled_tokens(positions: NDArray[Any], columns: Indices, options: Architecture) -> Flags:
    """Those that stand for a whole input: they lie nowhere in it, as a class token does, or are pooled one by one."""
    is_pooled: Flags = (positions < 0).any(axis=1) | (columns < options.leading_tokens)
    return is_pooled


def corners_of(segments: Indices, positions: NDArray[Any], count: int) -> NDArray[np.float32]:
    """By segment and axis: the least position of its tokens, or infinity if it lies nowhere."""
    corners, is_placed = np.full((count, positions.shape[1]), np.inf, np.float32), (positions >= 0).all(axis=1)
    np.minimum.at(corners, segments[is_placed], positions[is_placed])
    return corners


def ranks_of(groups: Indices, corners: NDArray[np.float32]) -> Indices:
    """By segment and axis. Within a group, two differ by how many segments apart they lie."""
    ranks = np.empty(corners.shape, np.int64)
    for axis, places in enumerate(corners.T):
        order = np.lexsort((places, groups))
        ranks[order, axis] = np.append(0, places[order[1:]] != places[order[:-1]]).cumsum()
    return np.where(np.isfinite(corners), ranks, _NOWHERE)


def agreed(groups: Indices, ranks: Indices, is_sure: Flags, window: int) -> Flags:
    """The sure segments that have no unsure one within the window."""
    _, firsts, ends = _within(groups, ranks, ~is_sure, window)
    is_agreed: Flags = is_sure & (firsts == ends).all(axis=1)
    return is_agreed


def wholly_sure(inputs: Indices, is_sure: Flags) -> Flags:
    """The segments whose inputs have no unsure one."""
    is_agreed: Flags = np.bincount(inputs, ~is_sure)[inputs] == 0
    return is_agreed


def neighbours_of(groups: Indices, ranks: Indices, window: int) -> Indices:
    """For each segment, the others within the window, in order, and then -1."""
    order, firsts, ends = _within(groups, ranks, np.ones(len(groups), np.bool_), window)
    places, count = firsts[..., None] + np.arange((ends - firsts).max()), len(groups)
    found = np.append(order, count)[np.where(places < ends[..., None], places, -1)].reshape(count, -1)
    found = np.sort(np.where(found == np.arange(count)[:, None], count, found), axis=1)
    return np.where(found < count, found, -1)[:, : (found < count).sum(axis=1).max()]


def _within(groups: Indices, ranks: Indices, is_sought: Flags, window: int) -> tuple[Indices, Indices, Indices]:
    """The sought segments in reading order, and for each segment and line of its window, the run of those in it."""
    units, is_placed = np.cumprod([1, *(ranks.max(axis=0) + 2 * window + 2)[::-1]])[::-1], ranks[:, 0] != _NOWHERE
    keys, sought = groups * units[0] + ranks @ units[1:], (is_sought & is_placed).nonzero()[0]
    order = sought[keys[sought].argsort(kind="stable")]
    lines = np.array([*product(range(-window, window + 1), repeat=ranks.shape[1] - 1)], np.int64) @ units[1:-1]
    known, middles = keys[order], keys[:, None] + lines
    firsts = known.searchsorted(middles - window)
    return order, firsts, np.where(is_placed[:, None], known.searchsorted(middles + window, "right"), firsts)
