"""The encoder of BERT and its kin."""

from dataclasses import replace
from typing import final

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

import haltwise
from haltwise_text.types import TableOptions, TypedEmbedding, in_first_text, pinned


@final
class BertEmbedding(haltwise.Encoder):
    """An embedding for each token and for each position, summed and normalised, as pretrained text models have."""

    modality = "text"

    class Options(TableOptions):
        positions: int = Field(default=512, ge=1)
        """The most tokens that it can take."""
        width: int | None = Field(default=None, ge=1)
        """If set, the embeddings have this width, and are then projected to `core.dim`."""
        norm_eps: float = Field(default=1e-12, gt=0)
        """In its layer norm."""
        dropout: float = Field(default=0.1, ge=0, lt=1)
        """On the embeddings."""
        closing: bool = False
        """Whether each input ends in a token such as [SEP], which `core.pinned` then pins as it does the first."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.closing, width = options.closing, options.width or dim
        self.embedding, self.positions = TypedEmbedding(options, width), nn.Embedding(options.positions, width)
        self.norm, self.dropout = nn.LayerNorm(width, options.norm_eps), nn.Dropout(options.dropout)
        self.project = nn.Linear(width, dim) if options.width else nn.Identity()

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        length, limit = batch.values.shape[1], self.positions.num_embeddings
        if length > limit:
            raise haltwise.HaltwiseError(f"this encoder takes at most {limit} tokens. Lower modality.max_tokens.")
        summed = self.embedding(batch.values) + self.positions.weight[:length]
        tokens = batch.tokens(self.project(self.dropout(self.norm(summed))))
        is_mark = tokens.positions == 0
        if self.closing:
            is_mark = is_mark | F.pad(tokens.is_padding, (0, 1), value=True)[:, 1:, None]
        tokens = pinned(tokens, is_mark if self.embedding.second is None else is_mark | in_first_text(batch.values))
        return replace(tokens, is_read=None if torch.compiler.is_exporting() else _read(batch))


def _read(batch: haltwise.Batch) -> Tensor | None:
    if not any(each.wording and each.wording.pieces for each in batch.segments):
        return None
    is_read = np.zeros(batch.segment_ids.shape, np.bool_)
    for row, segments in zip(is_read, batch.segments, strict=True):
        row[: len(segments.ids)] = segments._is_read
    return torch.from_numpy(is_read).to(batch.values.device)
