"""A stop rule for CTC, under which only the frames that may emit something go on."""

from typing import final

from torch import Tensor

import haltwise
from haltwise_runtime.decoding.speech.vocabulary import BLANK


@final
class Blank(haltwise.StopRule):
    """The chance that every token of a segment takes the head's first option, which for CTC is to emit nothing."""

    _takes_mixed_steps = True

    def score(self, network: haltwise.Network, running: haltwise.Running) -> Tensor:
        if (beliefs := network.head.beliefs(running.tokens)) is None:
            raise haltwise.HaltwiseError("the stop rule 'blank' needs a head with `beliefs`, such as that of CTC.")
        logs = beliefs[:, :1, BLANK].clamp(min=1e-30).log()
        return (running.average(logs)[:, 0] * running.sizes).exp()
