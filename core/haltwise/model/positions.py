"""Where a token lies, and which step it is on, as angles."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Complex, Float, Inexact
from torch import Tensor, nn

from haltwise.model.indexing import to_device
from haltwise_runtime.engine.stepping import frequencies


def _angles(positions: Float[Tensor, "row axis"], count: int) -> Float[Tensor, "row angle"]:
    """`count` angles of falling frequency, dealt out to the axes in turn."""
    index = np.arange(count)
    if positions.shape[1] > 1:
        positions = positions.index_select(1, to_device(index % positions.shape[1], positions))
    return positions.float() * to_device(frequencies(count), positions)


def rotation(positions: Float[Tensor, "row axis"], head_dim: int) -> Inexact[Tensor, "row 1 pair"]:
    """Rotary positions, in any number of axes: a complex turn for each pair of a head's channels.

    ONNX has no complex numbers, so in an export these are the angles.
    """
    angles = _angles(positions, head_dim // 2)[:, None]
    return angles if torch.compiler.is_exporting() else torch.complex(angles.cos(), angles.sin())


def rotated(rows: Float[Tensor, "row channel"], width: int, by: Tensor) -> Float[Tensor, "row channel"]:
    """With the heads in the first `width` channels turned. `rows` may be changed."""
    if by.is_complex():
        rotate_(rows[:, :width], by)
        return rows
    heads, angles = width // (2 * by.shape[2]), by.transpose(0, 1)
    turned = torch.onnx.ops.rotary_embedding(
        rows[None, :, :width], angles.cos(), angles.sin(), interleaved=True, num_heads=heads
    )
    return turned[0] if width == rows.shape[1] else torch.cat([turned[0], rows[:, width:]], dim=1)


def rotate_(heads: Float[Tensor, "row channel"], by: Complex[Tensor, "row 1 pair"]) -> None:
    """Turn every head in place, so that a query times a key depends on their offset."""
    pairs = heads.view(by.shape[0], -1, by.shape[2], 2)
    if pairs.element_size() >= 4:
        torch.view_as_complex(pairs).mul_(by)
    else:  # Half precision has no complex arithmetic.
        pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float()) * by))


def offset_bias(
    by_offset: Float[Tensor, "head offset"], queries: Float[Tensor, "input query"], keys: Float[Tensor, "input key"]
) -> Float[Tensor, "input head query key"]:
    """From the positions in a sequence. A mark at -1 - n lies as far along as a token at n - 1."""
    reach, (queries, keys) = by_offset.shape[1] // 2, ((each + 1).abs().long() for each in (queries, keys))
    offsets = (keys[:, None] - queries[:, :, None]).clamp(-reach, reach) + reach
    return F.embedding(offsets, by_offset.T).permute(0, 3, 1, 2)


class StepEmbedding(nn.Module):
    """Tells the shared block which step it is on. A function rather than a table, so it exists at any depth."""

    _WAVES = 8

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(2 * self._WAVES, dim, bias=False)
        nn.init.normal_(self.project.weight, std=0.02)

    def forward(self, steps: int) -> Float[Tensor, "step dim"]:
        """The embeddings of steps 1 to `steps`."""
        weight = self.project.weight
        angles = _angles(torch.arange(1.0, steps + 1, device=weight.device)[:, None], self._WAVES)
        embeddings: Tensor = self.project(torch.cat([angles.sin(), angles.cos()], dim=1).to(weight.dtype))
        return embeddings
