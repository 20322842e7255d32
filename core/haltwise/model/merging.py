"""The store in which a halted token joins a running one, and the likeness by which it chooses."""

from typing import final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from haltwise.model.attention import KV
from haltwise.model.indexing import PaddedIndex, take, to_device
from haltwise.model.kv import KVStore
from haltwise.model.layout import ActiveSegments
from haltwise_runtime.engine.merging import LAST_RESORT
from haltwise_runtime.indexing import Flags, Indices


@final
class MergeStore(KVStore):
    """Like tokens become one, whose state is their mean and whose key counts once for each (Bolya et al., ToMe)."""

    kind = "merge"

    def merge(self, active: ActiveSegments, stays: Flags, rows: Tensor, reads: Tensor) -> tuple[Tensor, KVStore]:
        guests, hosts = choose_hosts(active, stays, reads)
        store = self._rehosted(active, guests, hosts)
        shares = np.divide(self.counts(active)[guests], store.counts(active)[hosts], dtype=np.float32)
        pulls = (take(rows, guests) - take(rows, hosts)) * to_device(shares[:, None], rows).to(rows.dtype)
        return rows.index_add(0, to_device(hosts, rows), pulls), store

    def retire(self, active: ActiveSegments) -> KVStore:
        return self._holding(active.tokens, None)

    def view(self, active: ActiveSegments, step: int) -> KV:
        kv = super().view(active, step)
        return kv if self.hosts is None else kv._replace(log_weight=np.log(self.counts(active), dtype=np.float32))


@torch.no_grad()
def choose_hosts(active: ActiveSegments, stays: Flags, reads: Float[Tensor, "row dim"]) -> tuple[Indices, Indices]:
    """The rows that leave an input that goes on, and for each the most like row of that input that stays."""
    index, inputs = active.index, active.layout.inputs[active.tokens]
    guests = (~stays & (np.bincount(inputs, stays)[inputs] > 0)).nonzero()[0]
    if not len(guests):
        return guests, guests
    penalties = np.where(stays, LAST_RESORT * ~active.is_free, -np.inf)[index.rows]
    penalties[~index.is_real] = -np.inf
    owners = active.running.searchsorted(inputs[guests])
    asking = PaddedIndex(np.bincount(owners, minlength=len(active.running)))
    padded = directions(index.pad(reads, reads.shape[1]), to_device(active.is_free[index.rows] & index.is_real, reads))
    chosen = guests[asking.rows.clip(max=len(guests) - 1)]
    cosines = take(index.unpad(padded), chosen.ravel()).view(*chosen.shape, -1) @ padded.mT
    places = (cosines + to_device(penalties[:, None].astype(np.float32), cosines)).argmax(dim=2).numpy(force=True)
    return guests, index.rows[owners, places[asking.is_real]]


def directions(
    reads: Float[Tensor, "input place dim"], is_free: Bool[Tensor, "input place"]
) -> Float[Tensor, "input place dim"]:
    """Unit vectors from each input's mean read-out. What all of its tokens share would make them all look alike."""
    weights = is_free.float() / is_free.sum(dim=1, keepdim=True).clamp(min=1)
    return F.normalize(reads - weights[:, None] @ reads, dim=2)
