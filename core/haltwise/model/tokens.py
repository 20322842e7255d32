"""What goes into the core, and what comes out of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import final

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from haltwise_runtime.indexing import Indices
from haltwise_runtime.policy import count_pinned_tokens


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
    written: int = 0
    """How many of the last columns are causal. Each sees the prefix and those before it, and the prefix sees none."""
    reach: int | None = None
    """How many tokens a written one sees, itself included. The prefix counts as one."""
    is_read: Bool[Tensor, "batch token"] | None = None
    """The tokens at which a head that reads words by their first tokens may answer, if the encoder knows them."""
    _unread: int = 0  # How many of the first columns belong to no segment, and are left out of the read-out.
    _counts: Int[Tensor, "batch token"] | None = None  # How many tokens each stands for, where some stand in.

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

    def followed_by(
        self, values: Float[Tensor, "batch written dim"], lengths: Int[Tensor, " batch"], reach: int | None = None
    ) -> "Tokens":
        """With right-padded tokens written after each input. Each is a segment, and its position follows on every axis.

        The parts of a fused prefix lose their `part`, since written tokens belong to none of them.
        """
        place = torch.arange(values.shape[1], device=values.device)
        first = self.segment.masked_fill(self.is_padding, -1).amax(dim=1, keepdim=True) + 1
        start = self.positions.masked_fill(self.is_padding[..., None], -1).amax(dim=1, keepdim=True) + 1
        return replace(
            self,
            values=torch.cat([self.values.to(values.dtype), values], dim=1),
            is_padding=torch.cat([self.is_padding, place >= lengths.to(values.device)[:, None]], dim=1),
            segment=torch.cat([self.segment, first + place], dim=1),
            positions=torch.cat([self.positions, start + place[:, None]], dim=1),
            part=None,
            is_read=None,
            written=values.shape[1],
            reach=reach,
        )

    def _counted(self, counts: Indices) -> "Tokens":
        """Those whose count is above 0, in their order."""
        kept = (counts == 0).argsort(axis=1, kind="stable")[:, : (counts > 0).sum(axis=1).max()]
        chosen = torch.arange(len(kept))[:, None], torch.from_numpy(kept)
        own = torch.from_numpy(counts)[chosen].to(self.values.device)
        return Tokens(
            self.values[chosen], own == 0, self.segment[chosen], self.positions[chosen], self.stride, _counts=own
        )

    @property
    def prefix_lengths(self) -> Int[Tensor, " batch"]:
        """How many real tokens each input has that are not written."""
        return (~self.is_padding[:, : self.is_padding.shape[1] - self.written]).sum(dim=1)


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
    written: int = 0
    """How many of the last columns hold written tokens."""
    _pinned_depths: Int[Tensor, "batch token"] | None = None  # 0 for a token that halts with its segment.
    _counts: Int[Tensor, "batch token"] | None = None  # As in `Tokens`.

    def pooled(self) -> Float[Tensor, "batch pooled"]:
        """What stands for each whole input: the mean over its real tokens, unless `core.pooling` says otherwise.

        With written tokens it is zero, because it would tell each of them about those that follow.
        """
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
        depths = self.depths.gather(1, self.segment)
        return (depths if self._pinned_depths is None else depths.maximum(self._pinned_depths))[~self.is_padding]

    def _executed(self) -> tuple[list[list[int]], list[list[int]]]:
        """Each input's depths and sizes, by segment, whose products add up to the steps that were executed."""
        depths, sizes = self.depths.tolist(), self.sizes.tolist()
        if self._pinned_depths is not None:
            pinned = torch.zeros_like(self.sizes).scatter_add(1, self.segment, self._pinned_depths.sign()).tolist()
            for own in zip(depths, sizes, pinned, self._pinned_depths.amax(dim=1).tolist(), strict=True):
                count_pinned_tokens(*own)
        return depths, sizes
