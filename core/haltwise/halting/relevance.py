"""Stop rules for what is plainly irrelevant to a query: a passage among others, or a stretch of one context."""

from typing import final

import torch
from torch import Tensor

from haltwise.interfaces.network import Network, StopRule
from haltwise.model.matching import NEVER, Matches
from haltwise.model.stopping import Running, Scores
from haltwise_runtime.errors import HaltwiseError


@final
class Outranked(StopRule):
    """The chance that a passage stays behind the k-th best of its query, by the scores that they have so far."""

    _takes_mixed_steps = _ranks = True

    def score(self, network: Network, running: Running) -> Tensor:
        """In training, inputs are no rivals."""
        return torch.zeros_like(running.sizes, dtype=torch.float32)

    def _scores(self, network: Network, running: Running) -> Scores:
        if matcher := network.core.matcher:
            scores = matcher(matches_of(network, running), running._own_steps)
        elif network.head.signal_count == 1:
            scores = network.head.signals(running.pooled)[:, 0].index_select(0, running.inputs)
        else:
            raise HaltwiseError("the stop rule 'outranked' is for the task 'ranking'.")
        return Scores(scores, _are_logits=True)


@final
class Elsewhere(StopRule):
    """The chance that the answer lies in the segment that best matches the question, and not in this one.

    That segment never halts. `accelerate` fits the match.
    """

    _takes_mixed_steps = True

    def score(self, network: Network, running: Running) -> Tensor:
        return self._scores(network, running).values.sigmoid()

    def _scores(self, network: Network, running: Running) -> Scores:
        if not (matcher := network.core.matcher):
            raise HaltwiseError("the stop rule 'elsewhere' needs what `haltwise accelerate` fits. Use 'gate'.")
        matches, least = matches_of(network, running), torch.full_like(running.pooled[:, 0], NEVER).float()
        logits = matcher(matches, running._own_steps).masked_fill(~matches.is_free, NEVER)
        gaps = least.scatter_reduce(0, running.inputs, logits, "amax").index_select(0, running.inputs) - logits
        return Scores(gaps.masked_fill(gaps <= 0, NEVER), _are_logits=True)


def matches_of(network: Network, running: Running) -> Matches:
    return Matches.of(running, network.head.doubts(running.tokens))
