"""All of a model's weights."""

from typing import final

from torch import nn

from haltwise.extension.modality import Encoder
from haltwise.extension.task import Head
from haltwise.model.gate import Gate, Gates
from haltwise.model.recurrence import Core
from haltwise.model.stopping import StopRule


@final
class Network(nn.Module):
    """Encoder, core, gate and head: `head(core(encoder(batch), rule, threshold=...))`."""

    def __init__(self, encoder: Encoder, core: Core, head: Head, *, gates: Gates = "both") -> None:
        super().__init__()
        self.encoder = encoder
        self.core = core
        self.gate = Gate(core.options.dim, head.signal_count, head.doubt_count)
        self.head = head
        self.gates = gates

    @property
    def rule(self) -> StopRule:
        head = self.head
        return self.gate.rule(head.signals, head.doubts if head.doubt_count else None, gates=self.gates)
