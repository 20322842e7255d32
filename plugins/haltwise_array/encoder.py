"""From a sequence of channels to tokens."""

import math
from typing import final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import haltwise

_MOST_TOKENS = 32


@final
class ArrayConv(haltwise.Encoder):
    """One strided convolution, and a learned embedding for each position up to the usual length."""

    modality = "array"

    class Options(haltwise.Options):
        channels: int = Field(default=1, ge=1)
        """Set by the modality."""
        length: int = Field(default=32, ge=1)
        """Set by the modality."""
        stride: int | None = Field(default=None, ge=1)
        """The places to a token. By default the power of two that leaves at most 32 tokens of the usual length."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.stride = stride = options.stride or 2 ** max(0, math.ceil(math.log2(options.length / _MOST_TOKENS)))
        self.convolution = nn.Conv1d(options.channels, dim, 4 * stride + 1, stride, padding=2 * stride)
        self.positions = nn.Parameter(0.1 * torch.randn(math.ceil(options.length / stride), dim))

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        features = F.gelu(self.convolution(batch.values.transpose(1, 2))).transpose(1, 2)
        places = torch.arange(features.shape[1], device=features.device).clamp(max=len(self.positions) - 1)
        return batch.tokens(features + self.positions[places], stride=self.stride)
