"""The units that CTC emits: characters, or subwords learned from the transcripts."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, final

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

BLANK = 0
_RAREST_SUBWORD = 10  # A unit heard fewer times than this is better spelt out.


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    return tokenizer


def learn_units(transcripts: Iterable[str], size: int) -> dict[str, Any]:
    """Every character, and then subwords until there are `size` units. A word's first unit starts with a space."""
    tokenizer = _tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=_RAREST_SUBWORD, show_progress=False)
    tokenizer.train_from_iterator((f" {text}" for text in transcripts), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"units": sorted(model["vocab"], key=model["vocab"].get), "merges": model["merges"]}


@final
class Vocabulary:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.units: list[str] = ["", *state["units"]]  # The blank first.
        self.characters = frozenset(unit for unit in self.units if len(unit) == 1)
        ids = {unit: index for index, unit in enumerate(self.units) if index != BLANK}
        self._spaced = "{} " if state.get("space_after") else " {}"
        self._tokenizer = _tokenizer(models.BPE(ids, [tuple(pair) for pair in state["merges"]]))

    def encode(self, text: str) -> list[int]:
        """Characters that training never saw are left out."""
        return list(self._tokenizer.encode(self._spaced.format(text)).ids) if text else []
