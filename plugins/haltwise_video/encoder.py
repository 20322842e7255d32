"""From frames to tokens that each cover a patch of a few frames."""

from typing import final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import haltwise

_WIDTH = 32


@final
class VideoConv(haltwise.Encoder):
    """Two convolutions, over each frame and its change from the one before. So a token can tell that it is still."""

    modality = "video"

    class Options(haltwise.Options):
        token_px: int = Field(default=8, ge=2, multiple_of=2)
        """The side of the patch that a token covers."""
        token_frames: int = Field(default=4, ge=1)
        """The frames that it covers."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.frames, half = options.token_frames, options.token_px // 2
        self.stride = (options.token_frames, options.token_px, options.token_px)
        self.of_frames = nn.Conv2d(6, _WIDTH, 2 * half + 1, half, half)
        self.of_tokens = nn.Conv2d(self.frames * _WIDTH, dim, 3, 2, 1)

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        count, pixels = batch.values.shape[0], batch.values.float() / 127.5 - 1
        changes = pixels - torch.cat([pixels[:, :1], pixels[:, :-1]], dim=1)
        frames = (torch.cat([pixels, 2 * changes], dim=4) * ~batch.is_padding()[..., None]).flatten(0, 1)
        features = F.gelu(self.of_frames(frames.permute(0, 3, 1, 2))).unflatten(0, (count, -1))
        features = features * ~batch.is_padding((1, *self.of_frames.stride))[:, :, None]  # batch, frame, channel, y, x
        features = F.pad(features, (0, 0, 0, 0, 0, 0, 0, -features.shape[1] % self.frames))
        tokens = self.of_tokens(features.reshape(-1, self.frames * _WIDTH, *features.shape[3:]))
        return batch.tokens(tokens.permute(0, 2, 3, 1).unflatten(0, (count, -1)), stride=self.stride)
