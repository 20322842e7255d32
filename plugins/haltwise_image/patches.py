"""The Vision Transformer's image encoder."""

from typing import final

from pydantic import Field
from timm.layers.patch_embed import PatchEmbed

import haltwise
from haltwise_image.pixels import PixelGrid, PixelOptions


@final
class Patches(haltwise.Encoder):
    """timm's patch embedding: one linear map, which leaves nearly all the work to the core."""

    modality = "image"

    class Options(PixelOptions):
        patch_px: int = Field(default=4, ge=1)
        """The side of a patch."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.embed = PatchEmbed(None, options.patch_px, options.channels, dim, flatten=False, dynamic_img_pad=True)
        self.grid = PixelGrid(options, options.patch_px, dim)

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        return self.grid.tokens(batch, self.embed(self.grid.pixels(batch)))
