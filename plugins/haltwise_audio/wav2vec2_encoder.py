"""The front end of wav2vec2."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, final

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

import haltwise

_Count = Annotated[int, Field(ge=1)]


@final
class WaveConv(haltwise.Encoder):
    """Convolutions from a waveform to a token for 20 ms, and a wide one that tells positions."""

    modality = "audio"
    modality_options: ClassVar[dict[str, Any]] = {"features": "waveform"}

    class Options(haltwise.Options):
        layers: tuple[tuple[_Count, _Count, _Count], ...] = Field(
            default=((32, 10, 5), (32, 8, 8), (32, 8, 8)), min_length=1
        )
        """The channels, the kernel and the stride of each convolution."""
        norm: Literal["time", "channels"] = "time"
        """Normalise the first convolution over the clip, or every one over its channels."""
        position_kernel: _Count = 16
        """In tokens."""
        position_groups: _Count = 1
        """Of channels, in that convolution."""
        last_norm: bool = True
        """Normalise the tokens, for blocks whose own norms come after their layers."""
        norm_eps: float = Field(default=1e-5, gt=0)
        """In the norms that follow the convolutions."""
        frozen: bool = False
        """Leave the convolutions on the waveform as they are, which is usual in fine-tuning, and far cheaper."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        widths, kernels, strides = zip(*options.layers, strict=True)
        self.stride, self._reach = math.prod(strides), 1
        for kernel, stride in zip(kernels[::-1], strides[::-1], strict=True):
            self._reach = (self._reach - 1) * stride + kernel
        self.convolutions = nn.ModuleList(map(nn.Conv1d, (1, *widths), widths, kernels, strides))
        by_time = [nn.GroupNorm(widths[0], widths[0])]
        self.norms = nn.ModuleList(by_time if options.norm == "time" else map(nn.LayerNorm, widths))
        for each in (self.convolutions, self.norms):
            each.requires_grad_(not options.frozen)
        self.project = nn.Sequential(nn.LayerNorm(widths[-1], options.norm_eps), nn.Linear(widths[-1], dim))
        kernel = options.position_kernel
        self.positions = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=options.position_groups)
        self.last_norm = nn.LayerNorm(dim, options.norm_eps) if options.last_norm else nn.Identity()

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        """Clip by clip: the first norm spans a whole clip, and would count its padding."""
        if batch.values.dim() != 2:
            raise haltwise.HaltwiseError("audio_wav2vec2 reads a waveform. Set modality.features=waveform.")
        clips = [
            self._encode(wave[: each.ids.shape[0]]) for wave, each in zip(batch.values, batch.segments, strict=True)
        ]
        width = batch.is_padding(self.stride).shape[1]
        tokens = batch.tokens(
            torch.stack([F.pad(each, (0, 0, 0, width - each.shape[0])) for each in clips]), stride=self.stride
        )
        lengths = torch.stack([tokens.segment.new_full((), each.shape[0]) for each in clips])
        return replace(tokens, is_padding=tokens.positions[..., 0] >= lengths[:, None])

    def _encode(self, wave: Tensor) -> Tensor:
        lacking: Any = torch.sym_max(0, self._reach - wave.shape[0])
        features = F.pad(wave, (0, lacking))[None, None]
        for index, convolution in enumerate(self.convolutions):
            features = convolution(features)
            if index < len(self.norms):
                norm = self.norms[index]
                features = norm(features) if isinstance(norm, nn.GroupNorm) else norm(features.mT).mT
            features = F.gelu(features)
        frames = self.project(features.mT)
        tokens: Tensor = self.last_norm(frames + F.gelu(self.positions(frames.mT)[..., : frames.shape[1]]).mT)
        return tokens[0]
