"""A head holds a task's weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, final

from jaxtyping import Bool, Float
from torch import Tensor, nn

from haltwise.model.tokens import Readout, Tokens
from haltwise_runtime.errors import HaltwiseError


@final
@dataclass(frozen=True)
class Adequacy:
    """How far stopping early is as good as going on, from 0 to 1: what the supervised gate learns."""

    segments: Float[Tensor, "batch segment"]
    inputs: Float[Tensor, " batch"]


class Head(nn.Module, ABC):
    """Turns a read-out into a task's output. It never learns which modality it serves."""

    signal_count: ClassVar[int] = 0
    doubt_count: ClassVar[int] = 0
    is_pooled: ClassVar[bool] = False
    """Whether it answers from the pooled read-out, rather than from each token."""
    reads_pooled_only: ClassVar[bool] = False
    """Whether `forward` reads nothing but `readout.pooled()`. The last step then skips tokens that are not pooled."""
    _is_decoder: ClassVar[bool] = False  # Its output is what a second stack attends to, and is no answer yet.

    @abstractmethod
    def forward(self, readout: Readout) -> Any: ...

    @abstractmethod
    def loss(self, output: Any, targets: Sequence[Any]) -> Float[Tensor, " batch"]:
        """One loss an example, in nats. `targets` come from `Task.encode`."""

    @abstractmethod
    def adequacy(self, early: Readout, final: Readout) -> Adequacy:
        """Compare the read-out after some step with the one after the last."""

    def marked_tokens(self, readout: Readout, targets: Sequence[Any]) -> Bool[Tensor, "batch token"]:
        """The tokens that lie on something that the targets mark. The objective `cascade` halts the others."""
        raise HaltwiseError(
            f"{type(self).__name__} has no `marked_tokens` for the objective 'cascade' to learn. Use 'supervised'."
        )

    def extend(self, tokens: Tokens, targets: Sequence[Any]) -> Tokens:
        """What goes into the core where there is a loss to take. A head that writes appends its targets."""
        return tokens

    def signals(self, pooled: Float[Tensor, "batch pooled"]) -> Float[Tensor, "batch signal"]:
        """`signal_count` numbers an input that help the gate, such as the head's confidence."""
        return pooled[:, :0]

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token doubt"]:
        """`doubt_count` numbers from 0 to 1 for each token's read-out, which help the gate of its segment."""
        return tokens[..., :0]

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"] | None:
        """The probabilities in each choice that it makes from a read-out: an input's if `is_pooled`, else a token's.

        The rules `confidence` and `patience` need them, and so does distillation.
        """
        return None


def probabilities_of(head: Head, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
    if (probabilities := head.beliefs(values)) is None:
        raise HaltwiseError(
            f"{type(head).__name__} has no `beliefs` for this stop rule to read. Use the rule 'change'."
        )
    return probabilities


def leads_of(head: Head, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row"]:
    """The nats by which the best option leads the second, in the least sure choice."""
    best = probabilities_of(head, values).topk(2, dim=-1).values.clamp(min=1e-30).log()
    return (best[..., 0] - best[..., 1]).amin(dim=-1)


def least_leads(head: Head, readout: Readout, is_passed: Bool[Tensor, "batch token"] | None) -> Float[Tensor, " batch"]:
    """For each input, over all of its choices but those at tokens that the head passes over."""
    if head.is_pooled:
        return leads_of(head, readout.pooled())
    is_passed = readout.is_padding if is_passed is None else is_passed | readout.is_padding
    return leads_of(head, readout.values).masked_fill(is_passed, math.inf).amin(dim=1)
