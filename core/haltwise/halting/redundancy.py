"""The stop rule for the merge store: a segment halts when others can stand for it."""

import math
from typing import final

import torch
from jaxtyping import Float
from torch import Tensor

from haltwise.interfaces.network import Network, StopRule
from haltwise.model.merging import directions
from haltwise.model.stopping import Peers, Running, Scores
from haltwise_runtime import options as base

_EASING = 1.2  # By the last step, e to this power times the harm is borne, since fewer layers can spread it.
_SHARPNESS = 2
_UNLIKE = -1e20  # In place of a cosine. An infinite harm would give NaN in a padded mean.


@final
class Redundancy(StopRule):
    """High where a segment's tokens matter little, and are like others that matter more. For `core.store=merge`."""

    class Options(base.Options):
        ranked: bool = False
        """Halt the same share of every input at every step, as ToMe does: 1 less the threshold."""

    options: Options

    def score(self, network: Network, running: Running) -> Tensor:
        scores = self._scores(network, running)
        return scores.values.sigmoid() if scores._are_logits else scores.values

    def _scores(self, network: Network, running: Running) -> Scores:
        peers = running._known.peers
        by_token = torch.stack([_harms(network, peers, running.step), peers.is_free.float()], dim=2)
        means = running.average(by_token.flatten(0, 1).index_select(0, peers.cells))
        harms = means[:, 0] / means[:, 1].clamp(min=1e-9)  # Pinned tokens have no part in it.
        if self.options.ranked:
            return Scores(_by_rank(harms, running, peers))
        easing = _EASING * running.step / network.core.options.max_steps
        return Scores(_SHARPNESS * (easing - harms.log()), _are_logits=True)


def _harms(network: Network, peers: Peers, step: int) -> Float[Tensor, "input place"]:
    """What merging a token would do: its share of its input's salience, times its distance from a more salient one.

    Of two like tokens only the lesser is redundant, so the most salient of all never is.
    """
    weights = peers.sizes.clamp(min=1).log()
    if (salience := network.core.salience) is not None:
        weights = weights + (peers.reads @ salience[step - 1, :, None].float())[..., 0]
    weights = weights.masked_fill(~peers.is_free, -math.inf)
    places, own, others = torch.ones_like(weights[:1]).cumsum(dim=1), weights[:, :, None], weights[:, None]
    is_above = (others > own) | ((others == own) & (places[:, None] < places[:, :, None]))
    units = directions(peers.reads, peers.is_free)
    distances = (1 - (units @ units.mT).float().masked_fill(~is_above, _UNLIKE).amax(dim=2)).clamp(min=1e-6)
    harms = (distances * weights.softmax(dim=1).clamp(min=1e-30)).masked_fill(~peers.is_free, 0)
    return harms * peers.lengths[:, None]


def _by_rank(harms: Tensor, running: Running, peers: Peers) -> Float[Tensor, " running"]:
    """1 less the share of its input's segments that do no more harm. Only the better half of those left can halt."""
    is_segment, inputs, ids = peers.is_segment, running.inputs, running.segments
    padded = torch.full_like(is_segment, math.nan, dtype=harms.dtype).flatten()
    rivals = padded.scatter(0, inputs * is_segment.shape[1] + ids, harms).view_as(is_segment).index_select(0, inputs)
    is_first = torch.ones_like(is_segment[:1], dtype=torch.long).cumsum(dim=1) <= ids[:, None] + 1
    ranks = ((rivals < harms[:, None]) | ((rivals == harms[:, None]) & is_first)).sum(dim=1)
    counts = is_segment.sum(dim=1).index_select(0, inputs)
    return (counts - ranks).float() / counts * (2 * ranks <= (~rivals.isnan()).sum(dim=1))
