"""Byte-level BPE: every script has tokens, and with no merges the tokens are the bytes themselves."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

BYTE_COUNT = 256


def train_vocabulary(texts: Iterable[str], size: int, *, lowercase: bool) -> dict[str, Any]:
    """A tokenizer of at most `size` tokens, in the JSON form of the tokenizers library."""
    tokenizer = Tokenizer(models.BPE())
    folds = [normalizers.Lowercase()] if lowercase else []
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), *folds, normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    saved: dict[str, Any] = json.loads(tokenizer.to_str())
    return saved


def halves(saved: Mapping[str, Any]) -> dict[int, tuple[int, int]]:
    """The two tokens from which each subword was merged."""
    ids = saved["model"]["vocab"]
    return {ids[left + right]: (ids[left], ids[right]) for left, right in saved["model"]["merges"]}
