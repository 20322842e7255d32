"""What the image encoders do before and after their own layers."""

from collections import defaultdict
from collections.abc import Callable, Sequence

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
    if _is_uniform(batch):
        return features
    return features * ~batch.is_padding(stride)[:, None]


def standardised(values: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Bytes as (batch, channel, height, width), with a pretrained model's statistics. Grey fills every channel."""
    centre, spread = (255 * torch.tensor(each, device=values.device)[:, None, None] for each in (mean, std))
    return (values.permute(0, 3, 1, 2) - centre) / spread  # ONNX Runtime is slow to broadcast along a short last axis.


def by_shape(batch: haltwise.Batch, stride: int, encode: Callable[[Tensor], Tensor]) -> Tensor:
    """Encode the images of each shape apart, without their padding. Channels are last, before and after."""
    if _is_uniform(batch):
        return encode(batch.values)
    groups = defaultdict(list)
    for index, each in enumerate(batch.segments):
        groups[each.ids.shape].append(index)
    found = [encode(batch.values[chosen, :height, :width]) for (height, width), chosen in groups.items()]
    whole = found[0].new_zeros(*batch.is_padding(stride).shape, found[0].shape[3])
    for chosen, features in zip(groups.values(), found, strict=True):
        whole[chosen, : features.shape[1], : features.shape[2]] = features
    return whole


def _is_uniform(batch: haltwise.Batch) -> bool:
    return all(each.ids.shape == batch.segments[0].ids.shape for each in batch.segments)
