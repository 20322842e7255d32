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
    positions: bool = True
    """Learn an embedding for each place in the image. Without it, only `core.rotary` tells where tokens lie."""


class PixelGrid(nn.Module):
    """Standardises pixels on the way in, and may add a learned position to each token on the way out."""

    def __init__(self, options: PixelOptions, stride: int, dim: int) -> None:
        super().__init__()
        self.mean, self.std, self.stride = 255 * options.mean, 255 * options.std, stride
        side = -(-options.size // stride)
        self.positions = nn.Parameter(0.2 * torch.randn(side, side, dim)) if options.positions else None

    def pixels(self, batch: haltwise.Batch) -> Tensor:
        """(batch, channel, height, width), stored channels last, which is what CPU convolutions want."""
        standard = batch.values.to(torch.float32, copy=True).sub_(self.mean).div_(self.std)
        return without_padding(standard.permute(0, 3, 1, 2), batch, 1)

    def tokens(self, batch: haltwise.Batch, features: Tensor) -> haltwise.Tokens:
        values = features.permute(0, 2, 3, 1)
        if self.positions is not None:
            values = values + self.positions[: values.shape[1], : values.shape[2]]
        return batch.tokens(values, stride=self.stride)


def without_padding(features: Tensor, batch: haltwise.Batch, stride: int) -> Tensor:
    """Zero beyond each image's edge, which is what a convolution sees there when the image is alone."""
    if len({each.ids.shape for each in batch.segments}) == 1:
        return features
    return features * ~batch.is_padding(stride)[:, None]
