"""The encoder of pretrained Vision Transformers."""

from typing import Annotated, final

import torch
import torch.nn.functional as F
from pydantic import Field
from timm.layers.patch_embed import PatchEmbed
from torch import Tensor, nn

import haltwise
from haltwise_image.pixels import by_shape, standardised

_NOWHERE = (-1000.0, 0.0)  # Far above the image, so that no head takes a class token for a patch.


@final
class VitEmbedding(haltwise.Encoder):
    """Patches after class tokens, with learned positions that are interpolated to each image's size."""

    modality = "image"

    class Options(haltwise.Options):
        patch_px: int = Field(default=4, ge=1)
        """The side of a patch."""
        grid: int = Field(default=8, ge=1)
        """The patches on a side of the image that the positions were learned for."""
        leading: int = Field(default=1, ge=0)
        """Class, distillation and register tokens. Unless `core.pinned`, they halt with the tile in the middle."""
        pixel_mean: tuple[float, ...] = Field(default=(0.5, 0.5, 0.5), min_length=1)
        """For each channel, on a scale of 0 to 1."""
        pixel_std: tuple[Annotated[float, Field(gt=0)], ...] = Field(default=(0.5, 0.5, 0.5), min_length=1)
        """Likewise."""
        antialias: bool = False
        """Smooth the positions when shrinking them, as timm does."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.options, channels = options, len(options.pixel_mean)
        self.embed = PatchEmbed(None, options.patch_px, channels, dim, flatten=False, dynamic_img_pad=True)
        self.positions = nn.Parameter(0.2 * torch.randn(options.grid, options.grid, dim))
        self.leading = nn.Parameter(0.2 * torch.randn(options.leading, dim))

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        stride, count = self.options.patch_px, (batch.values.shape[0], self.options.leading)
        patches = batch.tokens(by_shape(batch, stride, self._patches), stride=stride)
        ids = batch.segment_ids
        rows, columns = (
            (edge >= 0).sum(dim=1, keepdim=True) // (2 * stride) * stride for edge in (ids[..., 0], ids[:, 0])
        )
        middles = ids.flatten(1).gather(1, rows * ids.shape[2] + columns).long()
        return haltwise.Tokens(
            torch.cat([self.leading.expand(*count, -1), patches.values], dim=1),
            F.pad(patches.is_padding, (count[1], 0)),
            torch.cat([middles.expand(count), patches.segment], dim=1),
            torch.cat([patches.positions.new_tensor(_NOWHERE).expand(*count, 2), patches.positions], dim=1),
            stride,
        )

    def _patches(self, values: Tensor) -> Tensor:
        options, positions = self.options, self.positions.permute(2, 0, 1)[None]
        patches: Tensor = self.embed(standardised(values, options.pixel_mean, options.pixel_std))
        if patches.shape[2:] != positions.shape[2:]:
            if positions.is_mps and options.antialias:  # MPS has no gradient for it in torch 2.11.
                positions = positions.cpu()
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic", antialias=options.antialias)
        return (patches + positions.to(patches.device)).permute(0, 2, 3, 1)
