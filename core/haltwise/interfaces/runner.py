"""Takes a batch of requests through a network: encoder, core and head. `Task.infer` is given one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, final

import numpy as np
import torch

from haltwise.interfaces.head import least_leads
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, scaled
from haltwise.model.continuation import Continuation
from haltwise.model.state import State
from haltwise.model.stopping import Running, Scorer, Scores, Step, forced_depths
from haltwise.model.tokens import Tokens
from haltwise_runtime.policy import Finished, Outcome, Request
from haltwise_runtime.ranking import trailing
from haltwise_runtime.writing.stack import Stack

Targets = Mapping[Request, Any]
"""As `Task.encode` gives them."""


@final
@dataclass(frozen=True)
class Runner:
    network: Network
    device: torch.device
    autocast: torch.dtype | None = None
    graphs: Callable[[Sequence[Request]], Iterable[Finished]] | None = None  # An export's, in place of the network.
    stack: Stack | None = None  # And its decoder, if it has one.

    def run(self, requests: Sequence[Request]) -> list[Finished]:
        if self.graphs is not None:
            return list(self.graphs(requests))  # All before any is decoded, which would wake torch's threads.
        return [self.run_tokens(requests, *self.encode(requests))]

    def encode(self, requests: Sequence[Request]) -> tuple[Batch, Tokens]:
        batch = Batch.of([scaled(each.sample, each.policy.scale) for each in requests])
        with self.precision():
            tokens = self.network.encoder(batch.to(self.device))
        if self.network.core.options.merged:
            tokens = batch._stand_ins(tokens, [(each.threshold, each.policy.merged) for each in requests])
        return batch, tokens

    def run_tokens(self, requests: Sequence[Request], batch: Batch, tokens: Tokens) -> Finished:
        with self.precision():
            state = self.network.core._to_end(self.start(requests, tokens), self.rule(requests))
            return self.finish(requests, state, batch)

    def start(self, requests: Sequence[Request], tokens: Tokens) -> State:
        core, head = self.network.core, self.network.head
        return core._start(tokens, *_limits(requests), requests[0].policy, is_pooled_only=head.reads_pooled_only)

    def rule(self, requests: Sequence[Request]) -> Scorer | None:
        """`None` if nothing may halt before its cap."""
        if requests[0].forced is not None:
            width = max(len(each.forced or ()) for each in requests)
            depths = [list(islice(cycle(each.forced or ()), width)) for each in requests]
            return forced_depths(torch.tensor(depths, device=self.device))
        gated = next((each.policy for each in requests if each.policy.is_gated), None)
        if gated is None:
            return None
        scorer = partial(gated.rule._scores, self.network)
        return partial(_trailing, scorer, gated.top_k) if gated.rule._ranks else scorer

    def finish(self, requests: Sequence[Request], state: State, batch: Batch | None = None) -> Finished:
        readout = self.network.core.finish(state)
        if readout.written:
            counts = (readout.segment.amax(dim=1) + 1).tolist()
        else:
            counts = [each.sample.segments.places.shape[0] for each in requests]
        depths, sizes = (
            [row[:count] + [0] * (count - len(row)) for row, count in zip(rows, counts, strict=True)]
            for rows in readout._executed()
        )
        head, tokens = self.network.head, state.layout.tokens
        may_retry = not head._is_decoder and any(each.policy.retry is not None for each in requests)
        is_passed = None if tokens.is_read is None or not may_retry else ~tokens.is_read[:, tokens._unread :]
        leads = least_leads(head, readout, is_passed).tolist() if may_retry else None
        return Finished(requests, head(readout), depths, sizes, batch, leads)

    def continuation(self, requests: Sequence[Request], prefix: Tokens) -> Continuation:
        thresholds, caps = map(torch.from_numpy, _limits(requests))
        return Continuation(self.network.core, prefix, self.rule(requests), threshold=thresholds, max_steps=caps)

    def outcomes(
        self, finished: Finished, decode: Callable[[Any, Batch], list[dict[str, Any]]], targets: Targets | None = None
    ) -> list[Outcome]:
        losses = None
        if targets is not None:
            with self.precision():
                losses = self.network.head.loss(finished.output, [targets[e] for e in finished.requests]).tolist()
        return finished.outcomes(decode(finished.output, finished.batch or _batch_view(finished.requests)), losses)

    def precision(self) -> AbstractContextManager[object]:
        return nullcontext() if self.autocast is None else torch.autocast(self.device.type, self.autocast)


def _trailing(scorer: Callable[[Running], Scores], top_k: int | None, running: Running) -> Scores:
    step = running._surroundings
    assert isinstance(step, Step)
    gaps = trailing(scorer(running).values.numpy(force=True), step.active.inputs, top_k)
    return Scores(torch.from_numpy(gaps), _are_logits=True)


def _limits(requests: Sequence[Request]) -> tuple[Any, Any]:
    """Each one's threshold and cap. Forced depths hold under any threshold between 0 and 1."""
    thresholds = [0.5 if each.policy.forced else each.threshold for each in requests]
    return np.array(thresholds), np.array([each.policy.max_steps for each in requests])


def _batch_view(requests: Sequence[Request]) -> Batch:
    """One sample is not copied, which is safe where nothing writes to the batch."""
    if len(requests) > 1 or (sample := requests[0].sample).parts:
        return Batch.of([each.sample for each in requests])
    return Batch(sample.values[None], sample.segments.ids[None], (sample.segments,), (sample.is_blank,))
