"""The halting loop over an export's graphs. It computes what `haltwise.Core` does, in NumPy."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import compress
from typing import ClassVar, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.engine.admission import Admission
from haltwise_runtime.engine.batch import RunningBatch, zeros
from haltwise_runtime.engine.feeds import GateFeed, HeadFeed, picked
from haltwise_runtime.engine.manifest import NONE, OUTPUT, Route
from haltwise_runtime.engine.merging import merge
from haltwise_runtime.engine.sessions import Array, Arrays, Sessions
from haltwise_runtime.engine.stack import GraphStack
from haltwise_runtime.engine.stepping import BlockPass
from haltwise_runtime.indexing import Flags, Indices, starts_of
from haltwise_runtime.neighbourhood import agreed, wholly_sure
from haltwise_runtime.policy import Finished, Request, count_pinned_tokens
from haltwise_runtime.ranking import trailing
from haltwise_runtime.samples import scaled

_ROWS_A_CALL = 1024


@final
class Driver:
    """A `Stepper`, whose outputs are the head's tensors in a list."""

    holds_lock: ClassVar[bool] = False

    def __init__(self, sessions: Sessions, options: CoreOptions, step_weights: NDArray[np.float32] | None) -> None:
        self.sessions, self.manifest = sessions, sessions.manifest
        self._block, self._routes = BlockPass(options, self.manifest, step_weights), self.manifest.routes
        self._reads = "states" if self._routes[0].read == NONE else "reads"
        self._scores = "logits" if self.manifest.has_logits else "scores"
        self._gate_inputs = {*sessions.inputs("gate")} if any(e.gate != NONE for e in self._routes) else set()
        self._head_inputs = {*sessions.inputs("head")}
        self._admission = Admission(options, self.manifest, self._gate_inputs | self._head_inputs)
        self.stack = self.manifest.decoder and GraphStack(sessions, self.manifest.decoder)

    def _route(self, step: int) -> Route:
        """Steps beyond the cap go as the cap does."""
        return self._routes[min(step, len(self._routes)) - 1]

    def queue_of(self, step: int) -> Hashable:
        return self._route(step).step

    def run(self, requests: Sequence[Request]) -> Iterator[Finished]:
        """One batch, to its end."""
        batches = [self.start(requests)]
        while batches:
            finished, left = self.advance(batches)
            batches = [each for _, each in left]
            yield from finished

    def start(self, requests: Sequence[Request]) -> RunningBatch:
        samples = [
            each.sample if each.policy.scale == 1 else scaled(each.sample, each.policy.scale) for each in requests
        ]
        return self._admission.admit(requests, self.sessions.encode(samples))

    def advance(self, batches: Sequence[RunningBatch]) -> tuple[list[Finished], list[tuple[Hashable, RunningBatch]]]:
        batch = RunningBatch.concat(batches)
        batch.inputs["steps"] += 1
        finished, left = [], []
        stepped = [each for part in _cache_sized(batch) for each in self._step(part)]
        if self.manifest.ranks and (scored := [(e[0], e[2]) for e in stepped if e[1].gate != NONE]):
            _rank(scored, self._scores)
        for part, route, found, is_due in stepped:
            halts = is_due if route.gate == NONE else is_due | self._enough(part, found, is_due)
            if not np.count_nonzero(halts):
                left.append(part)
                continue
            segments, halted = part.segments, part.running[halts]
            segments["depths"][halted] = part.inputs["steps"][part.running_owners[halts]]
            segments["is_running"][halted] = False
            if len(halted) == len(halts):
                finished.append(self._finish(part, route, found, None))
                continue
            is_left = np.logical_or.reduceat(segments["is_running"], starts_of(part.inputs["counts"]))
            finished += [] if is_left.all() else [self._finish(part, route, found, ~is_left)]
            if part.requests[0].policy.store == "merge" and route.gate != NONE:
                merge(part, is_left, found["likeness"])
            left.append(_going_on(part, is_left))
        return finished, [each for part in left for each in self._queued(part)]

    def _queued(self, batch: RunningBatch) -> list[tuple[Hashable, RunningBatch]]:
        steps = batch.inputs["steps"].tolist()
        parts = [batch] if len(set(steps)) == 1 else batch.split(np.array([self.queue_of(n + 1) for n in steps]))
        return [(self.queue_of(each.inputs["steps"].item(0) + 1), each) for each in parts]

    def _step(self, batch: RunningBatch) -> Iterator[tuple[RunningBatch, Route, Arrays, Flags]]:
        """Each part that ends alike: the stages that it took, what they gave, and its segments that must halt."""
        route, *others = set(map(self._route, set(steps := batch.inputs["steps"].tolist())))
        given, asking, fresh = self._block.feed(batch)
        if not others:
            route, is_due = self._ending(batch, route, given)
            self._block.keep(batch, found := self.sessions.step(route, given), asking, fresh)
            yield self._with_reads(batch, route, found, asking), route, found, is_due
            return
        self._block.keep(batch, self.sessions.step(route._replace(read=NONE, gate=NONE), given), asking, fresh)
        for part in batch.split(np.array([self._routes.index(self._route(step)) for step in steps])):
            route, is_due = self._ending(part, self._route(part.inputs["steps"][0]), given := {})
            found = self.sessions.read_and_gate(route, part.tokens["states"].take(part.rows, 0), given)
            yield self._with_reads(part, route, found, part.rows), route, found, is_due

    def _with_reads(self, batch: RunningBatch, route: Route, found: Arrays, rows: Indices) -> RunningBatch:
        if route.read != NONE:
            batch.put("reads", rows, found["read"])
        return batch

    def _ending(self, batch: RunningBatch, route: Route, given: Arrays) -> tuple[Route, Flags]:
        """The route without the stages that nothing needs, and the segments at their limit. It adds to `given`."""
        steps, segments = batch.inputs["steps"], batch.segments
        due = np.count_nonzero(is_due := segments["limits"][batch.running] <= steps[batch.running_owners])
        if route.gate == NONE or due == len(is_due) or not _needs_gate(batch.requests):
            return route._replace(read=route.read if due else NONE, gate=NONE), is_due
        if "gate" not in batch.feeds:
            batch.feeds["gate"] = picked(GateFeed(batch, self.manifest.windows), self._gate_inputs)
        given |= batch.feeds["gate"]
        if "steps" in self._gate_inputs:
            given["steps"] = steps[:, None].astype(np.float32)
        if "memory" in segments:
            given["memory"] = segments["memory"][batch.running]
        if "grid" in given and len(batch.rows) < batch.token_count and batch.requests[0].policy.store != "merge":
            given["settled"] = batch.tokens[self._reads][~batch.is_row]
        return route, is_due

    def _enough(self, batch: RunningBatch, found: Arrays, is_due: Flags) -> Flags:
        """The running segments that the gate and the window let halt. It notes what the rule keeps, and mixes."""
        owners, segments, window = batch.running_owners, batch.segments, batch.requests[0].policy.window
        bars = batch.inputs["bars"][owners]
        is_sure: Flags = found[self._scores] >= bars
        if window and 0 < np.count_nonzero(is_sure) < len(is_sure):
            if window == "input":
                is_sure = wholly_sure(owners, is_sure)
            else:
                is_sure = agreed(owners, segments["ranks"][batch.running], is_sure, window)
        if "remembered" in found:
            segments["memory"] = zeros(found["remembered"], len(segments["sizes"]))
            segments["memory"][batch.running] = found["remembered"]
        if "shares" in found:
            shares, tokens = np.zeros((len(segments["sizes"]), 1), np.float32), batch.tokens
            shares[batch.running, 0] = found["shares"] * ~(is_sure | is_due | np.isnan(bars))
            tokens["mixed"] = tokens.get("mixed", 0) + shares[batch.slots] * tokens[self._reads]
            tokens["shares"] = tokens.get("shares", 0) + shares[batch.slots]
        return is_sure

    def _finish(self, batch: RunningBatch, route: Route, found: Arrays, is_done: Flags | None) -> Finished:
        """A gate may have given the head's tensors beside its scores."""
        if route.gate == NONE or f"{OUTPUT}0" not in found:
            found = picked(HeadFeed(batch, is_done), self._head_inputs) | {"reads": self._final_reads(batch)}
            found = self.sessions.run("head", route.head, found)
        elif is_done is not None:
            found = {name: each[is_done] for name, each in found.items() if name.startswith((OUTPUT, "leads"))}
        counts = batch.inputs["counts"]
        spans = zip(batch.requests, counts.cumsum().tolist(), counts.tolist(), strict=True)
        done = list(spans if is_done is None else compress(spans, is_done))
        columns = (batch.segments[name].tolist() for name in ("depths", "sizes"))
        depths, sizes = ([column[end - count : end] for _, end, count in done] for column in columns)
        if "is_pinned" in batch.tokens and len(batch.segments["sizes"]) > len(counts):
            pinned = np.bincount(batch.slots[batch.tokens["is_pinned"]], minlength=counts.sum()).tolist()
            for its_depths, its_sizes, (_, end, count) in zip(depths, sizes, done, strict=True):
                count_pinned_tokens(its_depths, its_sizes, pinned[end - count : end], max(its_depths))
        output = [each for name, each in found.items() if name.startswith(OUTPUT)]
        leads = found["leads"].tolist() if "leads" in found else None
        return Finished([request for request, _, _ in done], output, depths, sizes, None, leads)

    def _final_reads(self, batch: RunningBatch) -> Array:
        tokens = batch.tokens
        reads = tokens[self._reads].take(batch.hosts, 0) if "to_host" in tokens else tokens[self._reads]
        return tokens["mixed"] + (1 - tokens["shares"]) * reads if "mixed" in tokens else reads


def _cache_sized(batch: RunningBatch) -> list[RunningBatch]:
    """A graph passes over its rows many times, and pads their attention to the longest input."""
    if len(batch.rows) <= _ROWS_A_CALL:
        return [batch]
    return batch.split(starts_of(batch.row_index.lengths) // _ROWS_A_CALL)


def _rank(scored: Sequence[tuple[RunningBatch, Arrays]], name: str) -> None:
    """Turns each part's scores into how far they trail the best of all parts."""
    firsts = starts_of(np.array([len(part.requests) for part, _ in scored]))
    owners = [part.running_owners + first for (part, _), first in zip(scored, firsts, strict=True)]
    scores = np.concatenate([found[name] for _, found in scored])
    gaps = trailing(scores, np.concatenate(owners), scored[0][0].requests[0].policy.top_k)
    cuts = starts_of(np.array([len(each) for each in owners]))[1:]
    for (_, found), own in zip(scored, np.split(gaps, cuts), strict=True):
        found[name] = own


def _needs_gate(requests: Sequence[Request]) -> bool:
    """Forced depths need no scores, but merging needs the likeness that comes with them."""
    policy = requests[0].policy
    return any(each.policy.is_gated for each in requests) or (policy.forced is not None and policy.store == "merge")


def _going_on(batch: RunningBatch, is_left: Flags) -> RunningBatch:
    """If none of their segments has halted, the next step replaces every key and read-out, so those are dropped."""
    if not np.count_nonzero(batch.segments["depths"][is_left[batch.segment_owners]]):
        batch.tokens = {name: column for name, column in batch.tokens.items() if name not in ("kv", "reads")}
    return batch.refreshed() if is_left.all() else batch.select(is_left)
