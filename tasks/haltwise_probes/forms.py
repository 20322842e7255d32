"""One problem can be asked in four forms, which the usual tasks learn."""

import random
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, final

import haltwise

Form = Literal["label", "tags", "written", "steps"]
# One character each, so that a name is one written token too.
NAMES = "".join(chr(code) for code in range(ord("A"), 0x24F) if chr(code).isalpha())
_BEFORE_ANSWER = "="


@final
@dataclass(frozen=True)
class Worked:
    symbols: Sequence[str]
    tags: Sequence[object]  # One for each symbol.
    steps: str  # What may be written on the way to the answer.
    answer: object
    difficulty: int


class Asked(haltwise.Problem):
    class Options(haltwise.Options):
        form: Form = "tags"
        """Answer with one label, a tag for each symbol, the written answer, or written steps and then the answer."""

    options: Options

    @abstractmethod
    def work(self, length: int, generator: random.Random) -> Worked: ...

    def case(self, length: int, generator: random.Random) -> haltwise.Case:
        worked = self.work(length, generator)
        steps = f"{worked.steps}{_BEFORE_ANSWER}" * (self.options.form == "steps")
        target = list(map(str, worked.tags)) if self.options.form == "tags" else f"{steps}{worked.answer}"
        return haltwise.Case(" ".join(worked.symbols), target, worked.difficulty)

    def settings(self, longest: int) -> Mapping[str, Any]:
        writing = {"name": "generation", "metric": "exact_match", "max_tokens": 3 * longest + 4}
        task = {"label": "classification", "tags": "tagging"}.get(self.options.form, writing)
        return {"modality": "symbols", "task": task}

    def is_solved(self, answer: Mapping[str, Any], case: haltwise.Case) -> bool | None:
        """Written steps are a means: only what follows them counts."""
        if self.options.form != "steps":
            return None
        return bool(answer["text"].rpartition(_BEFORE_ANSWER)[1:] == case.target.rpartition(_BEFORE_ANSWER)[1:])
