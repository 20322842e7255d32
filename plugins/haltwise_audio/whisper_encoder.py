"""Whisper's two convolutions, and its padding to 30 s."""

from collections.abc import Mapping
from typing import Any, ClassVar, final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

import haltwise
from haltwise_runtime.preprocessing.sound.whisper import WINDOW_FRAMES

_STRIDE = 2


@final
class WhisperConv(haltwise.Encoder):
    """Whisper's front end: a token for each 20 ms of 30 s, however short the clip is."""

    modality = "audio"
    modality_options: ClassVar[Mapping[str, Any]] = {"features": "whisper"}

    class Options(haltwise.Options):
        bands: int = Field(default=80, ge=1)
        """Set by the modality."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv1d(options.bands, dim, 3, padding=1), nn.Conv1d(dim, dim, 3, _STRIDE, 1)
        self.positions = nn.Buffer(torch.zeros(WINDOW_FRAMES // _STRIDE, dim))

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        """All padding is alike before it has its positions, so a clip's last two tokens serve for the rest.

        The very last differs from the others, because the convolutions see past the end there.
        """
        is_real = ~batch.is_padding()
        hidden = F.gelu(self.first(batch.values.mT)) * is_real[:, None]
        values, places = F.gelu(self.second(hidden)).mT, torch.arange(len(self.positions), device=is_real.device)
        last = is_real.sum(dim=1, keepdim=True) // _STRIDE - 1
        chosen = torch.where(places == len(places) - 1, last, places.minimum(last - 1)).clamp(min=0)
        rows = chosen + values.shape[1] * torch.arange(values.shape[0], device=places.device)[:, None]
        segment = batch.segment_ids.long().gather(1, chosen * _STRIDE)
        positions = places.float()[None, :, None].expand(values.shape[0], -1, -1)
        padded = F.embedding(rows, values.flatten(0, 1)) + self.positions
        return haltwise.Tokens(padded, segment < 0, segment, positions, _STRIDE)
