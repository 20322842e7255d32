"""The tokens that can be written: characters, and perhaps subwords. Text comes back from them exactly as it was."""

import json
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, final

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

END, UNKNOWN = 0, 1  # The end mark also starts a text.
_UNKNOWN = "\ufffd unknown"  # No merge crosses a space, so none can make this.
_WORDS = r" ?[\p{L}\p{M}]+| ?\p{N}| ?[^\s\p{L}\p{M}\p{N}]+|\s"  # Digits stay apart, for arithmetic.
_MOST_CHARACTERS = 8000


def learn(texts: Iterable[str], subwords: int) -> dict[str, Any]:
    texts, tokenizer = list(texts), _tokenizer(models.BPE())
    size = min(len(set().union(*map(set, texts))), _MOST_CHARACTERS) + subwords
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, limit_alphabet=_MOST_CHARACTERS, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"pieces": sorted(model["vocab"], key=model["vocab"].get), "merges": model["merges"]}


@final
class Vocabulary:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.pieces: list[str] = ["", "\ufffd", *state["pieces"]]
        ids = {piece: number for number, piece in enumerate([_UNKNOWN, *state["pieces"]], start=UNKNOWN)}
        self._tokenizer = _tokenizer(models.BPE(ids, list(map(tuple, state["merges"])), unk_token=_UNKNOWN))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text).ids
        return ids

    def spell(self, ids: Iterable[int]) -> list[str]:
        return [self.pieces[each] for each in ids]


def as_text(value: object) -> str:
    """In Unicode's composed form, and without lone surrogates, which the tokenizer refuses."""
    return unicodedata.normalize("NFC", str(value).encode(errors="replace").decode())


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    return tokenizer
