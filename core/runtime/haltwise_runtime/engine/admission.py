"""Lays encoded inputs out as a batch, before their first step."""

from collections.abc import Hashable, Sequence, Set
from itertools import cycle, islice
from typing import final

import numpy as np

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.engine.batch import RunningBatch
from haltwise_runtime.engine.manifest import Manifest
from haltwise_runtime.engine.sessions import Arrays
from haltwise_runtime.idling import token_counts
from haltwise_runtime.neighbourhood import corners_of, pooled_tokens, ranks_of
from haltwise_runtime.policy import Request, on_scale

_KEPT_LAYOUTS = 128


@final
class Admission:
    def __init__(self, options: CoreOptions, manifest: Manifest, asked: Set[str]) -> None:
        """`asked` are the inputs of the gate and the head."""
        self._options, self._has_logits = options, manifest.has_logits
        self._needs_is_read = not asked.isdisjoint({"is_read", "is_passed"})
        self._needs_places = not asked.isdisjoint({"corners", "neighbours"})
        self._layouts: dict[Hashable, RunningBatch] = {}

    def admit(self, requests: Sequence[Request], encoded: Arrays) -> RunningBatch:
        """Laying one input out takes half as long as a small model's step, so the next of its shape reuses that."""
        if self._options.merged:
            encoded = _stand_ins(requests, encoded)
        states, (first, *others) = encoded.pop("states"), requests
        if self._needs_is_read and "is_read" not in encoded:
            encoded["is_read"] = np.concatenate([each.sample.segments._is_read for each in requests])
        layout: RunningBatch | None
        if others or first.forced is not None:
            layout = self._laid_out(requests, encoded)
        else:
            shape = first.policy, first.sample.segments.places.shape, *(each.tobytes() for each in encoded.values())
            if (layout := self._layouts.get(shape)) is None:
                self._layouts = {} if len(self._layouts) >= _KEPT_LAYOUTS else self._layouts
                layout = self._layouts[shape] = self._laid_out(requests, encoded)
        injected = {"injected": states.copy()} if self._options.injection else {}
        return layout.begun(requests, {"states": states, **injected})

    def _laid_out(self, requests: Sequence[Request], tokens: Arrays) -> RunningBatch:
        """It holds no request, and no states."""
        options, policy, lengths = self._options, requests[0].policy, tokens.pop("lengths")
        caps = [each.policy.max_steps for each in requests]
        if options.cap != "constant":
            caps = [min(cap, options.cap_for(n)) for cap, n in zip(caps, lengths.tolist(), strict=True)]
        options.check_steps(max(caps))
        counts = np.array([each.sample.segments.places.shape[0] for each in requests])
        thresholds = np.array([each.threshold if each.threshold < 1 else np.nan for each in requests])
        inputs = {"steps": np.zeros_like(counts), "caps": np.array(caps), "lengths": lengths, "counts": counts}
        inputs["bars"] = on_scale(thresholds, are_logits=self._has_logits)  # No score reaches NaN.
        segments: Arrays = {}
        batch, limits = RunningBatch((), inputs, segments, tokens), inputs["caps"].repeat(counts)
        if policy.forced is not None:
            forced = (islice(cycle(each.forced or ()), count) for each, count in zip(requests, counts, strict=True))
            limits = np.minimum(limits, [max(depth, options.min_steps) for each in forced for depth in each])
        sizes = np.bincount(batch.slots, minlength=len(limits))
        segments |= {"sizes": sizes, "limits": limits, "depths": np.zeros_like(sizes), "is_running": sizes > 0}
        if policy.pinned:
            tokens["is_pinned"] = pooled_tokens(tokens["positions"], batch.columns, options)
        if self._needs_places or any(each.policy.window not in (0, "input") for each in requests):
            segments["corners"] = corners_of(batch.slots, tokens["positions"], len(sizes))
            segments["ranks"] = ranks_of(batch.segment_owners, segments["corners"])
        return batch


def _stand_ins(requests: Sequence[Request], tokens: Arrays) -> Arrays:
    ids = np.split(tokens["segment"], tokens.pop("lengths").cumsum()[:-1])
    pairs = zip(requests, ids, strict=True)
    counts = [token_counts(each.sample.segments, own, each.threshold, each.policy.merged) for each, own in pairs]
    tokens["counts"] = np.concatenate(counts)
    kept, lengths = tokens["counts"].nonzero()[0], np.array([np.count_nonzero(each) for each in counts])
    return {name: column.take(kept, 0) for name, column in tokens.items()} | {"lengths": lengths}
