"""What goes into the core, and what comes out of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


@final
@dataclass(frozen=True)
class Tokens:
    """A padded batch of encoded inputs. Tokens of one input that share a `segment` id halt together.

    Segments may be uneven and need not be contiguous. Padding may lie anywhere; its values and ids are ignored.
    A token at a negative position, such as a class token, stands for no place in the input.
    """

    values: Float[Tensor, "batch token dim"]
    is_padding: Bool[Tensor, "batch token"]
    segment: Int[Tensor, "batch token"]
    positions: Float[Tensor, "batch token axis"]
    stride: int = 1
    """The places of a sample, such as pixels or frames, from one position to the next."""
    part: Int[Tensor, "batch token"] | None = None
    """In a fused input, each token's modality. Positions are compared only within a part."""

    @classmethod
    def from_sequences(
        cls,
        values: Float[Tensor, "batch token dim"],
        lengths: Int[Tensor, " batch"] | None = None,
        *,
        segment_size: int | None = 1,
    ) -> "Tokens":
        """Right-padded sequences, cut into windows of `segment_size` tokens. `None` halts each input as a whole."""
        batch, length, _ = values.shape
        place = torch.arange(length, device=values.device).expand(batch, length)
        is_padding = place >= (length if lengths is None else lengths[:, None])
        return cls(values, is_padding, place // (segment_size or length), place[..., None].float())


@final
@dataclass(frozen=True)
class Readout:
    """Every token as it left the core, in one space whatever its depth. Padding is zero, and in segment 0."""

    values: Float[Tensor, "batch token dim"]
    is_padding: Bool[Tensor, "batch token"]
    segment: Int[Tensor, "batch token"]
    positions: Float[Tensor, "batch token axis"]
    sizes: Int[Tensor, "batch segment"]
    depths: Int[Tensor, "batch segment"]
    stride: int = 1
    _pool: Callable[..., Tensor] | None = None

    def pooled(self) -> Float[Tensor, "batch pooled"]:
        """What stands for each whole input: the mean over its real tokens, unless `core.pooling` says otherwise."""
        mean = self.values.sum(dim=1) / self.sizes.sum(dim=1, keepdim=True)
        return mean if self._pool is None else self._pool(self.values, mean)

    def segment_means(self) -> Float[Tensor, "batch segment dim"]:
        return self.segment_sums(self.values) / self.sizes.clamp(min=1)[..., None]

    def segment_sums(self, values: Float[Tensor, "batch token channel"]) -> Float[Tensor, "batch segment channel"]:
        """Sum any values over each segment's real tokens."""
        sums = values.new_zeros(*self.sizes.shape, values.shape[-1])
        return sums.scatter_add(1, self.segment[..., None].expand_as(values), values * ~self.is_padding[..., None])

    def token_depths(self) -> Int[Tensor, " real_token"]:
        """The steps that each real token took."""
        return self.depths.gather(1, self.segment)[~self.is_padding]
