"""Drives the stages. It computes what `Core` does, for inputs that may each be at a different step."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, cycle, islice
from types import SimpleNamespace
from typing import Any, NamedTuple, final

import numpy as np
import torch

from haltwise.engine.alone import run_alone
from haltwise.engine.backend import Array, Backend
from haltwise.engine.cohort import Cohort, Job, Lines, on_host, starts, take, zeros
from haltwise.engine.feeds import GateFeed, HeadFeed, step_feed
from haltwise.engine.stages import NONE, Route
from haltwise.model.core import Core
from haltwise.model.roster import Flags, Indices


class Finished(NamedTuple):
    """Inputs that halted together: the head's output for them, and the depth and the size of each one's segments."""

    jobs: Sequence[Job]
    output: Any
    depths: list[list[int]]
    sizes: list[list[int]]


@final
class Driver:
    def __init__(self, backend: Backend, core: Core) -> None:
        """Of the core it uses only the options and the step embedding."""
        self.backend, self._core, self._options = backend, core, core.options
        self._has_reads = backend.routes[0].read != NONE
        self._lay_out(core.options.max_steps)

    @torch.no_grad()
    def _lay_out(self, cap: int) -> None:
        """Tables by step, from 0: its route, its block, whether that is new, and the first step that ends alike."""
        options, routes = self._options, self.backend.routes
        self._routes = [routes[0], *routes, *[routes[-1]] * (cap - len(routes))]
        self.blocks = np.array([each.step for each in self._routes])
        self._changes = np.diff(self.blocks, prepend=self.blocks[0]) != 0
        self._endings = np.array([[each[1:] for each in self._routes].index(route[1:]) for route in self._routes])
        self._embeddings = self.backend.own(self._core.step_embedding(cap)) if options.step_embedding else None

    def run(self, jobs: Sequence[Job]) -> Iterator[Finished]:
        """One batch, to its end."""
        job, *others = jobs
        if not (others or job.forced or self._options.injection) and job.sample.segments.places.shape[0] == 1:
            encoded, threshold = self.backend.encode([job.sample]), 1 if job.threshold is None else job.threshold
            (cap,) = self._caps(jobs, encoded.lengths)
            output, depth = run_alone(self.backend, self._routes[1 : cap + 1], self._embeddings, encoded, threshold)
            yield Finished(jobs, output, [[depth]], [[len(encoded.states)]])
            return
        cohorts = [self.start(jobs)]
        while cohorts:
            finished, cohorts = self.advance(Cohort.joined(cohorts))
            yield from finished

    def _caps(self, jobs: Sequence[Job], lengths: Indices) -> list[int]:
        options, caps = self._options, [job.cap for job in jobs]
        if options.cap != "constant":
            caps = [min(cap, options.cap_for(n)) for cap, n in zip(caps, lengths.tolist(), strict=True)]
        if max(caps) >= len(self._routes):
            options.check_steps(max(caps))
            self._lay_out(max(caps))
        return caps

    def start(self, jobs: Sequence[Job]) -> Cohort:
        options, encoded = self._options, self.backend.encode([job.sample for job in jobs])
        counts = np.array([job.sample.segments.places.shape[0] for job in jobs])
        thresholds = np.array([math.inf if job.threshold is None else job.threshold for job in jobs], np.float32)
        inputs = {
            "steps": np.zeros_like(counts),
            "thresholds": thresholds,
            "lengths": encoded.lengths,
            "counts": counts,
        }
        tokens = {"segment": encoded.segment, "positions": encoded.positions, "states": encoded.states}
        cohort = Cohort(jobs, inputs, {}, tokens | ({"injected": encoded.states + 0} if options.injection else {}))
        limits = np.array(self._caps(jobs, encoded.lengths)).repeat(counts)
        if any(job.forced for job in jobs):
            forced = (islice(cycle(job.forced or [job.cap]), count) for job, count in zip(jobs, counts, strict=True))
            limits = np.minimum(limits, [max(depth, options.min_steps) for each in forced for depth in each])
        sizes = np.bincount(cohort.slots, minlength=len(limits))
        cohort.segments = {"sizes": sizes, "limits": limits, "depths": np.zeros_like(sizes), "is_running": sizes > 0}
        return cohort

    def advance(self, cohort: Cohort) -> tuple[list[Finished], list[Cohort]]:
        """One step for inputs that all need the same block next. Returns those that ended, and those that go on."""
        cohort.inputs["steps"] += 1
        self._step(cohort)
        finished, left = [], []
        for part in cohort.split(self._endings[cohort.inputs["steps"]]):
            route = self._routes[part.inputs["steps"][0]]
            if not self._halt(part, route):
                left.append(_going_on(part, np.ones(len(part.jobs), np.bool_)))
            elif not np.count_nonzero(is_running := part.segments["is_running"]):
                finished.append(self._finish(part, route, None))
            else:
                is_left = np.logical_or.reduceat(is_running, starts(part.inputs["counts"]))
                finished += [] if is_left.all() else [self._finish(part, route, ~is_left)]
                left.append(_going_on(part, is_left))
        return finished, left

    def _step(self, cohort: Cohort) -> None:
        tokens, lines, steps = cohort.tokens, cohort.lines, cohort.inputs["steps"]
        block, running = self._routes[steps[0]].step, _running_tokens(cohort)
        if running is None:
            rows = self._with_added(cohort, tokens["states"], slice(None))
            feed = step_feed(rows, tokens["positions"], self.backend.nothing_kept, lines.grid, lines, lines)
            found = self.backend.run("step", block, feed)
            tokens["states"], tokens["offers"] = found["states"], found["offered"]
            return
        is_halted, is_new = ~cohort.segments["is_running"][cohort.slots], self._changes[steps][cohort.owners]
        fresh = np.concatenate([running, (is_halted & is_new).nonzero()[0]])
        (kept,), places = (is_halted & ~is_new).nonzero(), np.empty_like(cohort.owners)
        places[np.concatenate([fresh, kept])] = np.arange(len(places))
        rows = self._with_added(cohort, take(tokens["states"], fresh), fresh)
        offers, queries = take(tokens["offers"], kept), Lines(np.bincount(cohort.owners[running]))
        feed = step_feed(rows, tokens["positions"][fresh], offers, places[lines.grid], lines, queries)
        found = self.backend.run("step", block, feed)
        tokens["states"][running], tokens["offers"][fresh] = found["states"], found["offered"]

    def _with_added(self, cohort: Cohort, rows: Array, chosen: Indices | slice) -> Array:
        """In place."""
        steps = cohort.inputs["steps"]
        if self._embeddings is not None and len(set(steps.tolist())) == 1:
            rows += self._embeddings[steps[0] - 1]
        elif self._embeddings is not None:
            rows += take(self._embeddings, steps[cohort.owners[chosen]] - 1)
        if "injected" in cohort.tokens:
            rows += cohort.tokens["injected"][chosen] * self.backend.own(steps[cohort.owners[chosen], None] > 1)
        return rows

    def _halt(self, cohort: Cohort, route: Route) -> bool:
        """Stop the segments that have had enough. Whether there were any."""
        segments, (running,) = cohort.segments, cohort.segments["is_running"].nonzero()
        owners = cohort.segment_owners[running]
        steps, thresholds = cohort.inputs["steps"][owners], cohort.inputs["thresholds"][owners]
        halts = segments["limits"][running] <= steps
        is_asked = route.gate != NONE and np.count_nonzero(is_open := ~halts & (thresholds < 1))
        if self._has_reads and (is_asked or np.count_nonzero(halts)):
            self._read(cohort, route)
        if is_asked:
            found = self.backend.run("gate", route.gate, GateFeed(cohort, self._reads(cohort), running))
            halts |= is_open & (on_host(found["scores"]) >= thresholds)
            if (remembered := found.get("remembered")) is not None:
                segments["memory"] = zeros(remembered, len(segments["sizes"]))
                segments["memory"][running] = remembered
            if "shares" in found:
                self._mix(cohort, running, on_host(found["shares"]) * (is_open & ~halts))
        halted = running[halts]
        segments["depths"][halted], segments["is_running"][halted] = steps[halts], False
        return len(halted) > 0

    def _read(self, cohort: Cohort, route: Route) -> None:
        tokens, running = cohort.tokens, _running_tokens(cohort)
        feed = SimpleNamespace(states=tokens["states"] if running is None else take(tokens["states"], running))
        read = self.backend.run("read", route.read, feed)["read"]
        if running is None:
            tokens["reads"] = read
        else:
            tokens["reads"][running] = read

    def _reads(self, cohort: Cohort) -> Array:
        return cohort.tokens["reads" if self._has_reads else "states"]

    def _mix(self, cohort: Cohort, running: Indices, shares: Array) -> None:
        by_segment, tokens = np.zeros(len(cohort.segments["sizes"]), np.float32), cohort.tokens
        by_segment[running] = shares
        by_token = self.backend.own(by_segment[cohort.slots, None])
        tokens["mixed"] = tokens.get("mixed", 0) + by_token * self._reads(cohort)
        tokens["shares"] = tokens.get("shares", 0) + by_token

    def _finish(self, cohort: Cohort, route: Route, is_done: Flags | None) -> Finished:
        reads, tokens, counts = self._reads(cohort), cohort.tokens, cohort.inputs["counts"]
        reads = tokens["mixed"] + (1 - tokens["shares"]) * reads if "mixed" in tokens else reads
        output = self.backend.answer(route.head, HeadFeed(cohort, reads, is_done))
        spans = zip(cohort.jobs, counts.cumsum().tolist(), counts.tolist(), strict=True)
        done = list(spans if is_done is None else compress(spans, is_done))
        columns = (cohort.segments[name].tolist() for name in ("depths", "sizes"))
        depths, sizes = ([column[end - count : end] for _, end, count in done] for column in columns)
        return Finished([job for job, _, _ in done], output, depths, sizes)


def _running_tokens(cohort: Cohort) -> Indices | None:
    """`None` if all are."""
    if not np.count_nonzero(cohort.segments["depths"]):
        return None
    running: Indices = cohort.segments["is_running"][cohort.slots].nonzero()[0]
    return running


def _going_on(cohort: Cohort, is_left: Flags) -> Cohort:
    """If none of their segments has halted, the next step replaces every offer and read-out, so those are dropped."""
    if not np.count_nonzero(cohort.segments["depths"][is_left[cohort.segment_owners]]):
        cohort.tokens = {name: column for name, column in cohort.tokens.items() if name not in ("offers", "reads")}
    return cohort if is_left.all() else cohort.part(is_left)
