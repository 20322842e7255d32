"""All of a model's weights, and the stop rule that reads them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, final

from jaxtyping import Float
from torch import Tensor, nn

from haltwise.interfaces.head import Head
from haltwise.interfaces.modality import Encoder
from haltwise.interfaces.samples import Batch
from haltwise.model.core import Core
from haltwise.model.gate import Gate, Gates
from haltwise.model.stopping import Running, Scorer, Scores, as_scores
from haltwise.model.tokens import Tokens
from haltwise_runtime import options as base
from haltwise_runtime.idling import PADDING_ALONE


class StopRule(ABC):
    """It holds no weights and nothing about a batch. It is saved with the model, by its name and options."""

    Options: ClassVar[type[base.Options]] = base.Options
    needs_gate: ClassVar[bool] = False
    """Whether it reads the learned gate, and so is of no use after an objective that trains none."""
    _takes_mixed_steps: ClassVar[bool] = False  # It never reads `running.step`, and takes a memory of zeros for none.
    _ranks: ClassVar[bool] = False  # Its `_scores` are the inputs' own, and what counts is how far each trails.

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def score(self, network: "Network", running: Running) -> Float[Tensor, " running"] | Scores:
        """From 0 to 1 for each running segment, which halts when that reaches the threshold.

        To compare with earlier steps, return `Scores` with a `memory`. It comes back as `running.memory`.
        """

    def _scores(self, network: "Network", running: Running) -> Scores:
        """As inference takes them: as logits, from a rule that has those."""
        return as_scores(self.score(network, running))


@final
class Gated(StopRule):
    """The learned gate's own probability."""

    needs_gate = _takes_mixed_steps = True

    def score(self, network: "Network", running: Running) -> Tensor:
        return network.gate_logits(running).sigmoid()

    def _scores(self, network: "Network", running: Running) -> Scores:
        return Scores(network.gate_logits(running), _are_logits=True)


@final
class Network(nn.Module):
    """Encoder, core, gate and head: `head(core(encoder(batch), rule, threshold=...))`."""

    def __init__(
        self, encoder: Encoder, core: Core, head: Head, *, gates: Gates = "both", stop_rule: StopRule | None = None
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.core = core
        self.gate = Gate(core.options.dim, head.signal_count, head.doubt_count, core.options.pooled_dim)
        self.head = head
        self.gates = gates
        self.stop_rule = stop_rule or Gated(Gated.Options())

    def tokens(self, batch: Batch, targets: Sequence[Any]) -> Tokens:
        """What goes into the core for a loss on these encoded targets."""
        return self.head.extend(self._without_padding(batch, self.encoder(batch)), targets)

    def _without_padding(self, batch: Batch, tokens: Tokens) -> Tokens:
        """But for its stand-ins."""
        merged = self.core.options.merged
        return batch._stand_ins(tokens, [(PADDING_ALONE, merged)] * len(batch.segments)) if merged else tokens

    def gate_logits(self, running: Running) -> Tensor:
        """The learned gate's logit for each running segment."""
        head = self.head
        return self.gate.logits(running, head.signals, head.doubts if head.doubt_count else None, self.gates)

    def part(self, name: str) -> list[Tensor]:
        """The weights and statistics of the encoder, the gate, the head, the core's exits, or the rest of the core."""
        exits = list(self.core.exits.state_dict(keep_vars=True).values())
        if name == "exits":
            return exits
        apart = set(exits)
        return [
            weight for weight in self.get_submodule(name).state_dict(keep_vars=True).values() if weight not in apart
        ]

    def distinct_weights(self) -> dict[str, Tensor]:
        """The state dict, with a weight that several steps share under its first name alone."""
        firsts: dict[Tensor, str] = {}
        for name, weight in self.state_dict(keep_vars=True).items():
            firsts.setdefault(weight, name)
        return {name: weight.detach() for weight, name in firsts.items()}

    @property
    def rule(self) -> Scorer:
        """The stop rule, in the form that the core takes."""
        return partial(self.stop_rule.score, self)
