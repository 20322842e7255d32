"""The convolutional image encoder."""

import math
from typing import Annotated, final

import torch
from pydantic import Field
from torch import nn

import haltwise
from haltwise_image.pixels import PixelGrid, PixelOptions, without_padding

_TOKENS_A_SIDE = 8
_WIDEST = 64


@final
class ConvStem(haltwise.Encoder):
    """A few convolutions. Every input pays for them, whatever its depth, so keep them light."""

    modality = "image"

    class Options(PixelOptions):
        strides: tuple[Annotated[int, Field(ge=1, le=4)], ...] | None = Field(default=None, min_length=1)
        """One for each convolution. By default, enough halvings to leave at most 8 tokens a side."""
        width: int = Field(default=32, ge=1)
        """The first convolution's channels. Each next has twice as many, up to 64, and the last has `core.dim`."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        halvings = max(1, math.ceil(math.log2(options.size / _TOKENS_A_SIDE)))
        strides = options.strides or ((2,) * halvings if halvings > 1 else (1, 2))
        widest = max(_WIDEST, options.width)
        widths = [options.channels, *(min(options.width << index, widest) for index in range(len(strides) - 1)), dim]
        layers: list[nn.Module] = []
        for index, stride in enumerate(strides):
            kernel = 5 if stride > 2 or (index == 0 and stride > 1) else 3
            convolution = nn.Conv2d(widths[index], widths[index + 1], kernel, stride, kernel // 2, bias=False)
            layers += [convolution, nn.BatchNorm2d(widths[index + 1]), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)
        self.grid = PixelGrid(options, math.prod(strides), dim)

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        features, stride = self.grid.pixels(batch), 1
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                features = features if layer is self.layers[0] else without_padding(features, batch, stride)
                stride *= layer.stride[0]
            features = layer(features)
        return self.grid.tokens(batch, features)
