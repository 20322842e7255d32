"""What goes into a block at one step, and where what comes out of it is kept."""

from typing import final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.engine.batch import RunningBatch
from haltwise_runtime.engine.feeds import attention_feed
from haltwise_runtime.engine.manifest import Manifest
from haltwise_runtime.engine.sessions import Array, Arrays
from haltwise_runtime.indexing import Indices, starts_of

_LONGEST_WAVE = 1000.0
_NOBODY = np.zeros(0, np.int64)


@final
class BlockPass:
    def __init__(self, options: CoreOptions, manifest: Manifest, step_weights: NDArray[np.float32] | None) -> None:
        """`step_weights` are those of the core's step embedding, if it has one."""
        self._options, self._manifest, self._step_weights = options, manifest, step_weights
        self._changes = np.array([options.changes_block(step) for step in range(options.max_steps + 1)])
        self._reuses_keys = options.schedule is None or not self._changes[2:].all()
        self._nothing_kept = np.zeros((0, manifest.offered), np.float32)
        self._embeddings = np.zeros((0, options.dim), np.float32)

    def feed(self, batch: RunningBatch) -> tuple[Arrays, Indices, Indices]:
        """The graph's inputs, the tokens that get new states, and those that give new keys."""
        tokens, asking, given = batch.tokens, batch.rows, {"kept": self._nothing_kept}
        if not self._is_last(batch) and (len(asking) == batch.token_count or batch.requests[0].policy.store != "keep"):
            if "step" not in batch.feeds:
                batch.feeds["step"] = attention_feed(batch, asking, ())
            given, fresh, stale = given | batch.feeds["step"], asking, _NOBODY
        else:
            asking, renewed, stale, kept = self._roles(batch)
            given |= attention_feed(batch, asking, (renewed, stale, kept))
            given |= {"kept": tokens["kv"].take(kept, 0)} if len(kept) else {}
            fresh = np.concatenate([asking, renewed])
        is_whole = fresh is batch.rows and len(fresh) == batch.token_count
        given["rows"] = rows = tokens["states"] if is_whole else tokens["states"].take(fresh, 0)
        if (added := self._added(batch, fresh)) is not None:
            rows += added
        if len(stale):
            given["stale"], added = tokens["states"].take(stale, 0), self._added(batch, stale)
            given, fresh = given if added is None else given | {"added": added}, np.concatenate([fresh, stale])
        given["positions"] = tokens["positions"] if is_whole else tokens["positions"].take(fresh, 0)
        return given, asking, fresh

    def keep(self, batch: RunningBatch, found: Arrays, asking: Indices, fresh: Indices) -> None:
        batch.put("states", asking, found["states"])
        if self._reuses_keys and batch.requests[0].policy.store == "keep":
            order = slice(None) if fresh is asking else fresh.argsort()
            batch.put("kv", fresh[order], found["offered"][order])

    def _is_last(self, batch: RunningBatch) -> bool:
        """And so needs only the tokens that the head reads."""
        return self._manifest.trims and not np.count_nonzero(batch.inputs["steps"] < batch.inputs["caps"])

    def _roles(self, batch: RunningBatch) -> tuple[Indices, Indices, Indices, Indices]:
        """Those that are updated; that only give keys; that give them after drifting; and whose old keys serve."""
        asking, is_renewed = batch.rows, np.zeros(batch.token_count, np.bool_)
        if self._is_last(batch):
            is_read = np.zeros_like(is_renewed)
            is_read[batch.hosts[batch.columns < self._options.leading_tokens]] = True
            is_needed, starts = is_read[asking], starts_of(batch.row_index.lengths)
            is_needed[starts] |= ~np.logical_or.reduceat(is_needed, starts)  # Attention takes no input without a query.
            asking, is_renewed[batch.rows[~is_needed]] = asking[is_needed], True
        if len(batch.rows) == batch.token_count or batch.requests[0].policy.store != "keep":
            return asking, is_renewed.nonzero()[0], _NOBODY, _NOBODY
        steps, is_halted = batch.inputs["steps"][batch.owners], ~batch.is_row
        is_new = is_halted & self._changes.take(steps, mode="clip")
        is_stale = is_new & (batch.segments["depths"][batch.slots] < steps - 1) & self._options.drift
        renewed, stale, kept = (
            e.nonzero()[0] for e in (is_renewed | is_new & ~is_stale, is_stale, is_halted & ~is_new)
        )
        return asking, renewed, stale, kept

    def _added(self, batch: RunningBatch, chosen: Indices) -> Array:
        """To these tokens' states: their step's embedding, and their input if it is injected. `None` for nothing."""
        steps, added = batch.inputs["steps"], None
        if self._step_weights is not None:
            if (most := max(distinct := set(steps.tolist()))) > len(table := self._embeddings):
                table = self._embeddings = _step_embeddings(self._step_weights, max(most, self._options.max_steps))
            rows = [most - 1] if len(distinct) == 1 else steps[batch.owners[chosen]] - 1
            added = table.take(rows, 0)
        if "injected" in batch.tokens:
            injected = batch.tokens["injected"][chosen] * (steps[batch.owners[chosen], None] > 1)
            added = injected if added is None else added + injected
        return added


def frequencies(count: int) -> NDArray[np.float32]:
    """Of a position's or a step's angles."""
    return np.asarray(_LONGEST_WAVE ** (-np.arange(count) / count), np.float32)


def _step_embeddings(weights: NDArray[np.float32], steps: int) -> NDArray[np.float32]:
    angles = np.arange(1, steps + 1, dtype=np.float32)[:, None] * frequencies(weights.shape[1] // 2)
    return np.asarray(np.einsum("sw,dw->sd", np.concatenate([np.sin(angles), np.cos(angles)], axis=1), weights))
