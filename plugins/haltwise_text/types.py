"""Token types: how an encoder tells the second text of a pair from the first."""

from dataclasses import replace
from typing import final

import torch
from pydantic import Field
from torch import Tensor, nn

import haltwise


class TableOptions(haltwise.Options):
    token_count: int = Field(default=256, ge=1)
    """Set by the modality."""
    pairs: bool = False
    """Set by the modality: whether the second text of a pair has a token type of its own."""


@final
class TypedEmbedding(nn.Embedding):
    """An id below zero is the complement of one in a second text, whose embeddings have a vector added."""

    def __init__(self, options: TableOptions, width: int) -> None:
        super().__init__(options.token_count, width)
        self.second = nn.Parameter(torch.zeros(width)) if options.pairs else None

    def forward(self, ids: Tensor) -> Tensor:
        if self.second is None:
            return super().forward(ids)
        return super().forward(torch.maximum(ids, -1 - ids)) + (ids < 0)[..., None] * self.second


def in_first_text(ids: Tensor) -> Tensor:
    """Whether each token is in the first text of a pair."""
    return ((ids < 0).any(dim=1, keepdim=True) & (ids >= 0))[..., None]


def pinned(tokens: haltwise.Tokens, is_pinned: Tensor) -> haltwise.Tokens:
    """These lie nowhere in the text. A position of -1 less its column still says how far each is from a word."""
    return replace(tokens, positions=torch.where(is_pinned, -tokens.positions, tokens.positions) - 1)
