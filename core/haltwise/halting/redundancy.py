"""The stop rule for the merge store: a segment halts when others can stand for it."""

import math
from typing import final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltwise.interfaces import options as base
from haltwise.interfaces.network import Network, StopRule
from haltwise.model.indexing import starts_of, to_device
from haltwise.model.merging import directions
from haltwise.model.stopping import Running, Scores

_EASING = 1.2  # By the last step, e to this power times the harm is borne, since fewer layers can spread it.
_SHARPNESS = 2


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
        active = running._known.active
        harms = _harms(network, running)
        means = running.average(active.own_rows(torch.stack([harms, to_device(active.is_free, harms).float()], dim=1)))
        harms = means[:, 0] / means[:, 1].clamp(min=1e-9)  # Pinned tokens have no part in it.
        if not self.options.ranked:
            easing = _EASING * running.step / network.core.options.max_steps
            return Scores(_SHARPNESS * (easing - harms.log()), _are_logits=True)
        counts, ranks = np.bincount(active.inputs), np.empty(len(harms))
        ranks[np.lexsort((harms.numpy(force=True), active.inputs))] = np.arange(1, len(harms) + 1)
        ranks -= starts_of(counts)[active.inputs]
        shares = ranks / np.count_nonzero(active.layout.sizes, axis=1)[active.inputs]
        return Scores(harms.new_tensor(np.where(2 * ranks <= counts[active.inputs], 1 - shares, 0)))


def _harms(network: Network, running: Running) -> Float[Tensor, " row"]:
    """What merging a token would do: its share of its input's salience, times its distance from a more salient one.

    Of two like tokens only the lesser is redundant, so the most salient of all never is.
    """
    active, reads, store = running._known
    index, inputs = active.index, active.layout.inputs[active.tokens]
    weights = to_device(np.log(store.counts(active), dtype=np.float32), reads)
    if (salience := network.core.salience) is not None:
        weights = weights + reads @ salience[running.step - 1].float()
    is_free = to_device(active.is_free[index.rows] & index.is_real, reads)
    weights = index.pad(weights[:, None]).masked_fill(~is_free, -math.inf)
    ranks = weights.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    padded = directions(active, reads)
    cosines = (padded @ padded.mT).float().masked_fill_(ranks[:, None] >= ranks[:, :, None], -math.inf)
    distances = (1 - cosines.amax(dim=2)).clamp(min=1e-6)
    harms = (distances * weights.softmax(dim=1).clamp(min=1e-30)).masked_fill(~is_free, 0)
    lengths = active.layout.sizes.sum(axis=1)[inputs].astype(np.float32)
    return index.unpad(harms)[:, 0] * to_device(lengths, reads)
