"""From frames to tokens."""

import math
from typing import Annotated, Any, final

import torch.nn.functional as F
from pydantic import Field
from torch import nn

import haltwise


@final
class FrameConv(haltwise.Encoder):
    """Strided convolutions over time: by default, one token for 40 ms."""

    modality = "audio"

    class Options(haltwise.Options):
        bands: int = Field(default=40, ge=1)
        """Set by the modality."""
        strides: tuple[Annotated[int, Field(ge=1)], ...] = Field(default=(2, 2), min_length=1)
        """One for each convolution."""
        width: int | None = Field(default=None, ge=1)
        """The channels between convolutions; by default `core.dim`. Every input pays for them, whatever its depth."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.strides = options.strides
        widths = [options.bands, *[options.width or dim] * (len(options.strides) - 1), dim]
        self.convolutions: Any = nn.ModuleList(
            nn.Conv1d(widths[index], widths[index + 1], 2 * stride + 1, stride, padding=stride)
            for index, stride in enumerate(options.strides)
        )
        self.norm = nn.LayerNorm(dim)

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        if batch.values.dim() != 3:
            raise haltwise.HaltwiseError("audio_conv reads frames. For a waveform, set encoder=audio_wav2vec2.")
        # As a picture one row high, stored channels last: `conv1d` would copy it to and from another order each time.
        features = batch.values[:, None].permute(0, 3, 1, 2)  # batch, band, 1, frame
        for index, (convolution, stride) in enumerate(zip(self.convolutions, self.strides, strict=True)):
            if index:  # Padding must be zero again, or a clip's last tokens would depend on its batch.
                is_real = ~batch.is_padding(math.prod(self.strides[:index]))
                features = F.gelu(features).mul_(is_real[:, None, None].to(features.dtype))
            features = F.conv2d(features, convolution.weight[:, :, None], convolution.bias, (1, stride), (0, stride))
        return batch.tokens(self.norm(features[:, :, 0].transpose(1, 2)), stride=math.prod(self.strides))
