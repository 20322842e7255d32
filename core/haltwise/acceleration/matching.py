"""Fits a matcher for each step, to tell early which passages or sentences the last step will find relevant."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from haltwise.acceleration.fitting import Trajectory, descend
from haltwise.halting.relevance import matches_of
from haltwise.interfaces.network import Network
from haltwise.model.exits import floored
from haltwise.model.matching import NEVER, Matcher, Matches
from haltwise.model.stopping import Running
from haltwise.progress import tracked

_UPDATES, _SEGMENTS_AN_UPDATE = 400, 40
_WEIGHTS_PACE, _OPINIONS_PACE, _GAINS_PACE = 0.3, 2.0, 100.0  # Against the usual learning rate.


class _Contest(NamedTuple):
    """Segments that are rivals, and what the last step makes of each: its score, or its share of the answer."""

    matches: Matches
    wanted: Tensor


def fit_matchers(
    network: Network, trajectories: Sequence[Trajectory], contests: Sequence[Sequence[int]], seconds: float
) -> None:
    """`contests` has a number for each input of each trajectory. Inputs that are rivals have the same."""
    deadline, matcher = time.monotonic() + seconds, network.core.matcher
    assert matcher
    wanted = [_wanted(network, each) for each in trajectories]
    for step in tracked(range(1, len(matcher.gains) + 1), "Fitting the match with the query"):
        found = defaultdict[int, list[_Contest]](list)
        for trajectory, numbers, its_wanted in zip(trajectories, contests, wanted, strict=False):
            whole = _Contest(_matches(network, trajectory, step), its_wanted)
            for index, number in enumerate(numbers):
                found[number].append(_of_input(whole, index))
        share = (deadline - time.monotonic()) / (len(matcher.gains) + 1 - step)
        fitted = _fit(matcher, list(map(_joined, found.values())), share, are_scores=network.stop_rule._ranks)
        for name, weight in matcher.state_dict().items():
            weight[step - 1] = fitted[name][0].detach()


@torch.no_grad()
def _wanted(network: Network, trajectory: Trajectory) -> Tensor:
    final = network.core.finish(trajectory.after(network.core.options.max_steps))
    if network.stop_rule._ranks:
        return network.head.signals(final.pooled()).expand_as(final.sizes)[final.sizes > 0]
    return 1 - network.head.adequacy(final, final).segments[final.sizes > 0]


def _matches(network: Network, trajectory: Trajectory, step: int) -> Matches:
    found = list[Matches]()

    def note(running: Running) -> Tensor:
        found.append(matches_of(network, running))
        return running.sizes

    network.core._ask(note, state := trajectory.after(step), np.ones(len(state.active.ids), np.bool_))
    return found[0]


def _of_input(contest: _Contest, index: int) -> _Contest:
    query, is_query, inputs, *by_segment = contest.matches
    own, one = inputs == index, slice(index, index + 1)
    matches = Matches(query[one], is_query[one], inputs[own] - index, *(each[own] for each in by_segment))
    return _Contest(matches, contest.wanted[own])


def _joined(inputs: Sequence[_Contest]) -> _Contest:
    numbered = (each.matches._replace(inputs=each.matches.inputs + index) for index, each in enumerate(inputs))
    return _Contest(Matches(*map(torch.cat, zip(*numbered, strict=True))), torch.cat([e.wanted for e in inputs]))


def _fit(matcher: Matcher, contests: Sequence[_Contest], seconds: float, *, are_scores: bool) -> dict[str, Tensor]:
    """One step's weights. Scores come out in units of their own error, so that one threshold suits every step."""
    rows = torch.cat([each.matches.query[each.matches.is_query] for each in contests[:200]])
    spread = floored(rows.std(dim=0)).nan_to_num(1)[:, None]
    probe, gains = (nn.Parameter(torch.zeros_like(each[:1])) for each in (matcher.probes, matcher.gains))
    centre = rows.mean(dim=0).nan_to_num()

    def weights(unit: float = 1.0) -> dict[str, Tensor]:
        paces = probe.new_tensor([_WEIGHTS_PACE, _OPINIONS_PACE / unit])
        return {"probes": probe * paces / spread, "gains": gains * _GAINS_PACE / unit}

    def loss(contest: _Contest) -> Tensor:
        matches = contest.matches._replace(query=contest.matches.query - centre)  # That moves all rivals alike.
        given: Tensor = functional_call(matcher, weights(), (matches, torch.ones_like(matches.inputs)))
        if are_scores:
            return (given - contest.wanted).var(correction=0)
        return F.cross_entropy(given.masked_fill(~matches.is_free, NEVER), contest.wanted * matches.is_free)

    generator = random.Random(0)
    count = max(2, _SEGMENTS_AN_UPDATE * len(contests) // sum(len(each.wanted) for each in contests))
    losses = (torch.stack([*map(loss, generator.choices(contests, k=count))]).mean() for _ in range(_UPDATES))
    for _ in descend([probe, gains], losses, _UPDATES, seconds):
        pass
    with torch.no_grad():
        return weights(float(torch.stack([*map(loss, contests)]).mean().sqrt()) + 1e-6 if are_scores else 1)
