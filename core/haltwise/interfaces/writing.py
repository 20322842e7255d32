"""A task whose answer is written token by token, after an input of any modality."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from haltwise.interfaces.policy import Outcome, Request
from haltwise.interfaces.runner import Runner, Targets
from haltwise.interfaces.samples import Sample
from haltwise.interfaces.task import Task
from haltwise.model.continuation import Continuation


class WritingTask(Task):
    """Its head's `extend` appends the targets, and `decode` reads the choices that were made with those in view.

    Every answer has `tokens`: a string for each written token, which is the text that that token chose.
    An answer that is scored also gets its example's loss, as `_loss`.
    """

    is_scored_by_writing: ClassVar[bool] = True
    """If not, as for a language model, evaluation scores what `decode` gives and writes nothing."""
    _is_one_pass = False
    _gates = "segment"  # An input gate would tell each token about those after it.

    @abstractmethod
    def compose(self, head: Any, continuation: Continuation, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """Write an answer for each input, through `continuation.begin` and then `continuation.add`."""

    def infer(self, runner: Runner, requests: Sequence[Request], targets: Targets | None = None) -> list[Outcome]:
        """A loss comes from a pass with the target in view; an answer and its depths come from writing."""
        (batch, tokens), head, found = runner.encode(requests), runner.network.head, list[Outcome]()
        if targets is not None:
            extended = head.extend(tokens, [targets[each] for each in requests])
            found = runner.outcomes(runner.run_tokens(requests, batch, extended), self.decode, targets)
        if targets is None or self.is_scored_by_writing:
            continuation, losses = runner.continuation(requests, tokens), [each.loss for each in found]
            with runner.precision():
                answers = self.compose(head, continuation, [each.sample for each in requests])
            found = list(
                map(Outcome, answers, continuation.depths, continuation.sizes, losses or [None] * len(answers))
            )
        scored = (
            each if targets is None else replace(each, answer={**each.answer, "_loss": each.loss}) for each in found
        )
        return [replace(each, written=each.answer["tokens"]) for each in scored]
