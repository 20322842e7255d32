"""From frames to tokens, reading the spectrogram as a picture."""

import math
from typing import Annotated, final

import torch
from pydantic import Field
from torch import nn

import haltwise


@final
class SpectrogramConv(haltwise.Encoder):
    """Convolutions over time and frequency, whose filters serve a high voice and a low one alike."""

    class Options(haltwise.Options):
        bands: int = Field(default=40, ge=1)
        """Set by the modality."""
        strides: tuple[Annotated[int, Field(ge=1, le=3)], ...] = Field(default=(2, 2), min_length=1)
        """In time, one for each convolution. The first two also halve the bands."""
        width: int = Field(default=32, ge=2)
        """The channels of each convolution; the first has half as many."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.strides, self.layers = options.strides, nn.ModuleList()
        channels, bands = 1, options.bands
        for index, stride in enumerate(options.strides):
            width, across = options.width if index else options.width // 2, 2 if index < 2 else 1
            convolution = nn.Conv2d(channels, width, 3, (stride, across), padding=1, bias=False)
            self.layers.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU()))
            channels, bands = width, math.ceil(bands / across)
        self.layers.to(memory_format=torch.channels_last)
        self.project = nn.Sequential(nn.Linear(channels * bands, dim), nn.LayerNorm(dim))

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        features = batch.values[..., None].permute(0, 3, 1, 2)  # batch, channel, frame, band
        for index, layer in enumerate(self.layers):
            if index:  # Padding must be zero again, or a clip's last tokens would depend on its batch.
                features = features * ~batch.is_padding(math.prod(self.strides[:index]))[:, None, :, None]
            features = layer(features)
        return batch.tokens(self.project(features.permute(0, 2, 3, 1).flatten(2)), stride=math.prod(self.strides))
