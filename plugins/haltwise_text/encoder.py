"""From token ids to vectors."""

from typing import final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import haltwise


@final
class TextEmbedding(haltwise.Encoder):
    """An embedding table, and a channel-wise mix of each token with its two neighbours."""

    modality = "text"

    class Options(haltwise.Options):
        token_count: int = Field(default=256, ge=1)
        """Set by the modality."""
        dropout: float = Field(default=0.2, ge=0, lt=1)
        """On the embeddings."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(options.token_count, dim)
        nn.init.normal_(self.embedding.weight, std=0.03)
        self.dropout = nn.Dropout(options.dropout)
        self.before, self.after = (nn.Parameter(torch.empty(dim).uniform_(-0.5, 0.5)) for _ in range(2))

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        values = self.dropout(self.embedding(batch.values)) * ~batch.is_padding()[..., None]
        padded = F.pad(values, (0, 0, 1, 1))
        return batch.tokens(values + self.before * padded[:, :-2] + self.after * padded[:, 2:])
