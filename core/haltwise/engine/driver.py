"""The halting loop over an export's graphs. It computes what `Core` does, in NumPy."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, cycle, islice
from types import SimpleNamespace
from typing import Any, final

import numpy as np

from haltwise.engine.batch import GateFeed, HeadFeed, RunningBatch, mean_weights, step_feed, zeros
from haltwise.engine.sessions import NONE, Array, Encoded, Route, Sessions
from haltwise.interfaces.policy import Finished, Request
from haltwise.model.core import Core
from haltwise.model.indexing import Flags, Indices, PaddedIndex, as_bias, starts_of
from haltwise.model.layout import pooled_tokens
from haltwise.model.tokens import count_pinned_tokens


@final
class Driver:
    def __init__(self, sessions: Sessions, core: Core) -> None:
        """Of the core it uses only the options and the step embedding."""
        self.sessions, self._core, self._options = sessions, core, core.options
        self._has_reads = sessions.routes[0].read != NONE
        self._lay_out(core.options.max_steps)

    def _lay_out(self, cap: int) -> None:
        """Tables by step, from 0: its route, its block, whether that is new, and the first step that ends alike."""
        options, routes = self._options, self.sessions.routes
        self._routes = [routes[0], *routes, *[routes[-1]] * (cap - len(routes))]
        self._blocks = np.array([each.step for each in self._routes])
        self._changes = np.diff(self._blocks, prepend=self._blocks[0]) != 0
        self._endings = np.array([[each[1:] for each in self._routes].index(route[1:]) for route in self._routes])
        self._embeddings = self._core.step_embedding(cap).numpy(force=True) if options.step_embedding else None

    def run(self, requests: Sequence[Request]) -> Iterator[Finished]:
        """One batch, to its end."""
        request, *others = requests
        if not (others or request.forced or self._options.injection) and request.sample.segments.places.shape[0] == 1:
            encoded, threshold = self.sessions.encode([request.sample]), request.threshold
            (cap,) = self._caps(requests, encoded.lengths)
            output, depth = _run_alone(self.sessions, self._routes[1 : cap + 1], self._embeddings, encoded, threshold)
            yield Finished(requests, output, [[depth]], [[len(encoded.states)]])
            return
        batches = [self.start(requests)]
        while batches:
            finished, left = self.advance(batches)
            batches = [each for _, each in left]
            yield from finished

    def _caps(self, requests: Sequence[Request], lengths: Indices) -> list[int]:
        options, caps = self._options, [request.policy.max_steps for request in requests]
        if options.cap != "constant":
            caps = [min(cap, options.cap_for(n)) for cap, n in zip(caps, lengths.tolist(), strict=True)]
        if max(caps) >= len(self._routes):
            options.check_steps(max(caps))
            self._lay_out(max(caps))
        return caps

    def start(self, requests: Sequence[Request]) -> RunningBatch:
        options, encoded = self._options, self.sessions.encode([request.sample for request in requests])
        counts = np.array([request.sample.segments.places.shape[0] for request in requests])
        thresholds, lengths = np.array([each.threshold for each in requests], np.float32), encoded.lengths
        inputs = {"steps": np.zeros_like(counts), "thresholds": thresholds, "lengths": lengths, "counts": counts}
        tokens = {"segment": encoded.segment, "positions": encoded.positions, "states": encoded.states}
        tokens |= {"injected": encoded.states.copy()} if options.injection else {}
        if requests[0].policy.pinned:
            columns = np.arange(len(encoded.segment)) - starts_of(lengths).repeat(lengths)
            tokens["is_pinned"] = pooled_tokens(encoded.positions, columns, options)
        batch, limits = RunningBatch(requests, inputs, {}, tokens), np.repeat(self._caps(requests, lengths), counts)
        if requests[0].forced is not None:
            forced = (islice(cycle(each.forced or ()), count) for each, count in zip(requests, counts, strict=True))
            limits = np.minimum(limits, [max(depth, options.min_steps) for each in forced for depth in each])
        sizes = np.bincount(batch.slots, minlength=len(limits))
        batch.segments = {"sizes": sizes, "limits": limits, "depths": np.zeros_like(sizes), "is_running": sizes > 0}
        return batch

    def queue_of(self, step: int) -> Hashable:
        """Inputs take a step together if they need one block."""
        return int(self._blocks[step])

    def advance(self, batches: Sequence[RunningBatch]) -> tuple[list[Finished], list[tuple[Hashable, RunningBatch]]]:
        """One step for batches of one queue. Returns the requests that ended, and the others with their next queue."""
        batch = RunningBatch.concat(batches)
        batch.inputs["steps"] += 1
        self._step(batch)
        finished, left = [], []
        for part in batch.split(self._endings[batch.inputs["steps"]]):
            route = self._routes[part.inputs["steps"][0]]
            if not self._halt(part, route):
                left.append(_going_on(part, np.ones(len(part.requests), np.bool_)))
            elif not np.count_nonzero(is_running := part.segments["is_running"]):
                finished.append(self._finish(part, route, None))
            else:
                is_left = np.logical_or.reduceat(is_running, starts_of(part.inputs["counts"]))
                finished += [] if is_left.all() else [self._finish(part, route, ~is_left)]
                left.append(_going_on(part, is_left))
        if self._options.schedule:
            left = [part for each in left for part in each.split(self._blocks[each.inputs["steps"] + 1])]
        return finished, [(self.queue_of(each.inputs["steps"][0] + 1), each) for each in left]

    def _step(self, batch: RunningBatch) -> None:
        tokens, index, steps = batch.tokens, batch.index, batch.inputs["steps"]
        block, running = self._routes[steps[0]].step, _running_tokens(batch)
        if running is None:
            rows = self._with_added(batch, tokens["states"], slice(None))
            feed = step_feed(rows, tokens["positions"], self.sessions.nothing_kept, index.rows, index, index)
            found = self.sessions.run("step", block, feed)
            tokens["states"], tokens["kv"] = found["states"], found["offered"]
            return
        queries = PaddedIndex(np.bincount(batch.owners[running]))
        if batch.requests[0].policy.store == "hide":
            rows, nothing = self._with_added(batch, tokens["states"][running], running), self.sessions.nothing_kept
            feed = step_feed(rows, tokens["positions"][running], nothing, queries.rows, queries, queries)
            tokens["states"][running] = self.sessions.run("step", block, feed)["states"]
            return
        is_halted, is_new = np.ones(batch.token_count, np.bool_), self._changes[steps][batch.owners]
        is_halted[running] = False
        fresh = np.concatenate([running, (is_halted & is_new).nonzero()[0]])
        (kept,), places = (is_halted & ~is_new).nonzero(), np.empty_like(batch.owners)
        places[np.concatenate([fresh, kept])] = np.arange(len(places))
        rows = self._with_added(batch, tokens["states"].take(fresh, 0), fresh)
        kv = tokens["kv"].take(kept, 0)
        feed = step_feed(rows, tokens["positions"][fresh], kv, places[index.rows], index, queries)
        found = self.sessions.run("step", block, feed)
        tokens["states"][running], tokens["kv"][fresh] = found["states"], found["offered"]

    def _with_added(self, batch: RunningBatch, rows: Array, chosen: Indices | slice) -> Array:
        """In place."""
        steps = batch.inputs["steps"]
        if self._embeddings is not None and len(set(steps.tolist())) == 1:
            rows += self._embeddings[steps[0] - 1]
        elif self._embeddings is not None:
            rows += self._embeddings.take(steps[batch.owners[chosen]] - 1, 0)
        if "injected" in batch.tokens:
            rows += batch.tokens["injected"][chosen] * (steps[batch.owners[chosen], None] > 1)
        return rows

    def _halt(self, batch: RunningBatch, route: Route) -> bool:
        """Stop the segments that have had enough. Whether there were any."""
        segments, (running,) = batch.segments, batch.segments["is_running"].nonzero()
        owners = batch.segment_owners[running]
        steps, thresholds = batch.inputs["steps"][owners], batch.inputs["thresholds"][owners]
        halts = segments["limits"][running] <= steps
        is_asked = route.gate != NONE and np.count_nonzero(is_open := ~halts & (thresholds < 1))
        if self._has_reads and (is_asked or np.count_nonzero(halts)):
            self._read(batch, route)
        if is_asked:
            found = self.sessions.run("gate", route.gate, GateFeed(batch, self._reads(batch), running))
            halts |= is_open & (found["scores"] >= thresholds)
            if (remembered := found.get("remembered")) is not None:
                segments["memory"] = zeros(remembered, len(segments["sizes"]))
                segments["memory"][running] = remembered
            if "shares" in found:
                self._mix(batch, running, found["shares"] * (is_open & ~halts))
        halted = running[halts]
        segments["depths"][halted], segments["is_running"][halted] = steps[halts], False
        return len(halted) > 0

    def _read(self, batch: RunningBatch, route: Route) -> None:
        tokens, running = batch.tokens, _running_tokens(batch)
        feed = SimpleNamespace(states=tokens["states"] if running is None else tokens["states"].take(running, 0))
        read = self.sessions.run("read", route.read, feed)["read"]
        if running is None:
            tokens["reads"] = read
        else:
            tokens["reads"][running] = read

    def _reads(self, batch: RunningBatch) -> Array:
        return batch.tokens["reads" if self._has_reads else "states"]

    def _mix(self, batch: RunningBatch, running: Indices, shares: Array) -> None:
        by_segment, tokens = np.zeros(len(batch.segments["sizes"]), np.float32), batch.tokens
        by_segment[running] = shares
        by_token = by_segment[batch.slots, None]
        tokens["mixed"] = tokens.get("mixed", 0) + by_token * self._reads(batch)
        tokens["shares"] = tokens.get("shares", 0) + by_token

    def _finish(self, batch: RunningBatch, route: Route, is_done: Flags | None) -> Finished:
        reads, tokens, counts = self._reads(batch), batch.tokens, batch.inputs["counts"]
        reads = tokens["mixed"] + (1 - tokens["shares"]) * reads if "mixed" in tokens else reads
        output = self.sessions.answer(route.head, HeadFeed(batch, reads, is_done))
        spans = zip(batch.requests, counts.cumsum().tolist(), counts.tolist(), strict=True)
        done = list(spans if is_done is None else compress(spans, is_done))
        columns = (batch.segments[name].tolist() for name in ("depths", "sizes"))
        depths, sizes = ([column[end - count : end] for _, end, count in done] for column in columns)
        if "is_pinned" in tokens:
            pinned = np.bincount(batch.slots[tokens["is_pinned"]], minlength=counts.sum()).tolist()
            for its_depths, its_sizes, (_, end, count) in zip(depths, sizes, done, strict=True):
                count_pinned_tokens(its_depths, its_sizes, pinned[end - count : end], max(its_depths))
        return Finished([request for request, _, _ in done], output, depths, sizes)


def _running_tokens(batch: RunningBatch) -> Indices | None:
    """`None` if all are."""
    if not np.count_nonzero(batch.segments["depths"]):
        return None
    running: Indices = (batch.segments["is_running"][batch.slots] | batch.tokens.get("is_pinned", False)).nonzero()[0]
    return running


def _going_on(batch: RunningBatch, is_left: Flags) -> RunningBatch:
    """If none of their segments has halted, the next step replaces every key and read-out, so those are dropped."""
    if not np.count_nonzero(batch.segments["depths"][is_left[batch.segment_owners]]):
        batch.tokens = {name: column for name, column in batch.tokens.items() if name not in ("kv", "reads")}
    return batch if is_left.all() else batch.select(is_left)


def _run_alone(
    sessions: Sessions, routes: Sequence[Route], embeddings: Array | None, encoded: Encoded, threshold: float
) -> tuple[Any, int]:
    """The head's output and the depth, for one input of one segment. `routes` go from its first step to its cap.

    A batch's bookkeeping would take it nearly as long as a step.
    """
    states, places = encoded.states, encoded.positions
    feed = SimpleNamespace(**_indices(len(states)), positions=places, kept=sessions.nothing_kept, memory=None)
    mixed, shares, least = 0.0, 0.0, float(np.float32(threshold))
    for step, route in enumerate(routes, start=1):
        feed.rows = states if embeddings is None else states + embeddings[step - 1]
        feed.reads = feed.states = states = sessions.run("step", route.step, feed)["states"]
        is_asked = least < 1 and step < len(routes) and route.gate != NONE
        if route.read != NONE and (is_asked or step == len(routes)):
            feed.reads = sessions.run("read", route.read, feed)["read"]
        if is_asked:
            feed.steps = _step_number(step)
            found = sessions.run("gate", route.gate, feed)
            if found["scores"].item() >= least:
                if (output := sessions.answer_in(found)) is not None:
                    return output, step
                break
            feed.memory = found.get("remembered")
            if "shares" in found:
                mixed, shares = mixed + (share := found["shares"].item()) * feed.reads, shares + share
    feed.reads = mixed + (1 - shares) * feed.reads if shares else feed.reads
    feed.places, feed.depths = places[None], np.array([[step]])
    return sessions.answer(route.head, feed), step


@lru_cache(maxsize=128)
def _indices(length: int) -> dict[str, Any]:
    index, zero = PaddedIndex(sizes := np.array([length])), np.zeros(1, np.int64)
    return {
        **dict.fromkeys(("keys", "queries", "grid", "members"), index.rows),
        **dict.fromkeys(("grid_weights", "member_weights"), mean_weights(index)),
        **dict.fromkeys(("back", "order"), index.cells),
        **dict.fromkeys(("inputs", "segments"), zero),
        "key_bias": as_bias(index.is_real),
        "running_sizes": sizes,
        "sizes": sizes[None],
        "is_padding": ~index.is_real,
        "segment": np.zeros_like(index.rows),
    }


@lru_cache(maxsize=128)
def _step_number(step: int) -> Any:
    return np.full((1, 1), step, np.float32)
