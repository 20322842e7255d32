"""A stop rule for CTC, under which only the frames that may emit something go on."""

from typing import final

import torch
from torch import Tensor

import haltwise
from haltwise_asr.head import CtcHead
from haltwise_runtime.decoding.speech.vocabulary import BLANK


@final
class Blank(haltwise.StopRule):
    """The chance that CTC emits nothing in any frame of a segment."""

    _takes_mixed_steps = True

    def score(self, network: haltwise.Network, running: haltwise.Running) -> Tensor:
        if not isinstance(network.head, CtcHead):
            raise haltwise.HaltwiseError(
                "the stop rule 'blank' reads a CTC head. Use it with the task 'transcription'."
            )
        logs = torch.log_softmax(network.head.project(running.tokens).float(), dim=1)[:, BLANK, None]
        return (running.average(logs)[:, 0] * running.sizes).exp()
