"""The store `merge`: a halted token joins the running one that it is most like."""

import numpy as np

from haltwise_runtime.engine.batch import RunningBatch
from haltwise_runtime.engine.sessions import Array
from haltwise_runtime.indexing import Flags, starts_of

LAST_RESORT = -4.0  # Added to a cosine: a pinned token is a host only where there is no other.


def merge(batch: RunningBatch, is_left: Flags, likeness: Array) -> None:
    """Once segments have halted, and before the batch is refreshed. `is_left` says which inputs go on."""
    tokens, index, peers = batch.tokens, batch.row_index, batch.rows[batch.by_segment][batch.row_index.rows]
    stays = (batch.segments["is_running"][batch.slots] | ~batch.is_free)[peers]
    inputs, places = (~stays & index.is_real & is_left[:, None]).nonzero()
    if not len(inputs):
        return
    penalties = np.where(stays & index.is_real, LAST_RESORT * ~batch.is_free[peers], -np.inf).astype(np.float32)
    hosts = peers[inputs, (likeness[inputs, places] + penalties[inputs]).argmax(axis=1)]
    order, sizes, moves = hosts.argsort(kind="stable"), batch.host_sizes, np.arange(batch.token_count)
    guests, hosts = peers[inputs, places][order], hosts[order]
    moves[guests] = hosts
    tokens["to_host"] = moves[batch.hosts] - np.arange(batch.token_count)
    shares = np.divide(sizes[guests], np.bincount(moves, sizes)[hosts], dtype=np.float32)
    pulls, (distinct, counts) = tokens["states"][guests] - tokens["states"][hosts], np.unique(hosts, return_counts=True)
    tokens["states"][distinct] += np.add.reduceat(pulls * shares[:, None], starts_of(counts))
