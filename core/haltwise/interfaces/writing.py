"""A task whose answer is written token by token, after an input of any modality."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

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

    @abstractmethod
    def compose(self, head: Any, continuation: Continuation, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """Write an answer for each input, through `continuation.begin` and then `continuation.add`."""
