"""Where a token lies, and which step it is on, as angles."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

_LONGEST_WAVE = 1000.0


def _angles(positions: Float[Tensor, "*row axis"], count: int) -> Float[Tensor, "*row angle"]:
    """`count` angles of falling frequency, dealt out to the axes in turn."""
    index = torch.arange(count, device=positions.device)
    return positions.float()[..., index % positions.shape[-1]] * _LONGEST_WAVE ** (-index / count)


def sinusoids(positions: Float[Tensor, "*row axis"], dim: int) -> Float[Tensor, "*row dim"]:
    """Absolute positions, in any number of axes, as `dim` sines and cosines. `dim` must be even."""
    angles = _angles(positions, dim // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def rotation(positions: Float[Tensor, "row axis"], head_dim: int) -> Float[Tensor, "row 2 head_dim"]:
    """The cosines and signed sines with which `rotate` applies rotary positions."""
    angles = _angles(positions, head_dim // 2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=-1).view(-1, 2, head_dim)


def rotate(
    heads: Float[Tensor, "row head head_dim"], by: Float[Tensor, "row 2 head_dim"]
) -> Float[Tensor, "row head head_dim"]:
    """Turn channels i and i + head_dim / 2 as a pair, so that a query times a key depends on their offset."""
    cos, sin = by.to(heads.dtype).split(1, dim=1)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), sin)


class StepEmbedding(nn.Module):
    """Tells the shared block which step it is on. A function rather than a table, so it exists at any depth."""

    _WAVES = 16

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(self._WAVES, dim, bias=False)
        nn.init.normal_(self.project.weight, std=0.02)

    def forward(self, step: Tensor) -> Float[Tensor, "batch dim"]:
        embedding: Tensor = self.project(sinusoids(step[:, None].float(), self._WAVES).to(self.project.weight.dtype))
        return embedding
