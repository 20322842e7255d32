"""What both image encoders do before and after their own layers."""

import torch
from pydantic import Field
from torch import Tensor, nn

import haltwise


class PixelOptions(haltwise.Options):
    size: int = Field(default=32, ge=1)
    """Set by the modality."""
    channels: int = Field(default=3, ge=1)
    """Set by the modality."""
    mean: float = 0.5
    """Set by the modality."""
    std: float = Field(default=0.25, gt=0)
    """Set by the modality."""


class PixelGrid(nn.Module):
    """Standardises pixels on the way in, and adds a learned position to each token on the way out."""

    def __init__(self, options: PixelOptions, stride: int, dim: int) -> None:
        super().__init__()
        self.mean, self.std, self.stride = 255 * options.mean, 255 * options.std, stride
        side = -(-options.size // stride)
        self.positions = nn.Parameter(0.2 * torch.randn(side, side, dim))

    def pixels(self, batch: haltwise.Batch) -> Tensor:
        """(batch, channel, height, width), stored channels last, which is what CPU convolutions want."""
        return ((batch.values.to(self.positions.dtype) - self.mean) / self.std).permute(0, 3, 1, 2)

    def tokens(self, batch: haltwise.Batch, features: Tensor) -> haltwise.Tokens:
        return batch.tokens(features.permute(0, 2, 3, 1) + self.positions, stride=self.stride)
