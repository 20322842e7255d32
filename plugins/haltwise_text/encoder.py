"""From token ids to vectors."""

from typing import final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import haltwise
from haltwise_text.types import TableOptions, TypedEmbedding, in_first_text, pinned


@final
class TextEmbedding(haltwise.Encoder):
    """An embedding table, and a channel-wise mix of each token with its two neighbours."""

    modality = "text"

    class Options(TableOptions):
        dropout: float = Field(default=0.2, ge=0, lt=1)
        """On the embeddings."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.embedding = TypedEmbedding(options, dim)
        nn.init.normal_(self.embedding.weight, std=0.03)
        if self.embedding.second is not None:
            nn.init.normal_(self.embedding.second, std=0.03)
        self.dropout = nn.Dropout(options.dropout)
        self.before, self.after = (nn.Parameter(torch.empty(dim).uniform_(-0.5, 0.5)) for _ in range(2))

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        values = self.dropout(self.embedding(batch.values)) * ~batch.is_padding()[..., None]
        padded = F.pad(values, (0, 0, 1, 1))
        tokens = batch.tokens(values + self.before * padded[:, :-2] + self.after * padded[:, 2:])
        return tokens if self.embedding.second is None else pinned(tokens, in_first_text(batch.values))
