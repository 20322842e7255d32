"""A second stack, which writes while it attends to the core's read-out. It has Whisper's shape, and never halts."""

from collections.abc import Sequence
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from haltwise.model.linear import Linear, linear
from haltwise_runtime.writing.stack import DecoderShape

Store = Float[Tensor, "_row head _token channel"]


@final
class _Layer(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        dim, self._heads = shape.dim, shape.heads
        self.attention_norm, self.cross_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attention_in, self.attention_out = Linear(dim, 3 * dim), Linear(dim, dim)
        self.cross_in, self.cross_out = Linear(dim, dim), Linear(dim, dim)
        widen, narrow = Linear(dim, shape.hidden), Linear(shape.hidden, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), widen, nn.GELU(), narrow)

    def forward(
        self, rows: Float[Tensor, "row dim"], past_bias: Tensor, key_bias: Tensor, *stores: Store
    ) -> tuple[Float[Tensor, "row dim"], Tensor, Store, Store]:
        """The rows' next states, their cross-attention, and their own keys and values."""
        (past_keys, past_values, keys, values), heads = stores, self._heads
        channels, past, new = keys.shape[3], past_keys.shape[2], past_bias.shape[0]
        projected = self.attention_in(self.attention_norm(rows)).view(-1, new, 3, heads, channels)
        asked, own_keys, own_values = projected.permute(2, 0, 3, 1, 4).unbind()
        scores = torch.cat([asked @ past_keys.mT, asked @ own_keys.mT], dim=3)  # Joining the keys would copy them all.
        on_past, on_own = (scores * channels**-0.5 + past_bias).softmax(dim=3).split([past, new], dim=3)
        attended = on_past.to(values.dtype) @ past_values + on_own.to(values.dtype) @ own_values
        rows = rows + self.attention_out(attended.transpose(1, 2).reshape(rows.shape))
        asked = self.cross_in(self.cross_norm(rows)).view(keys.shape[0], -1, heads, channels).transpose(1, 2)
        weights = (asked * channels**-0.5 @ keys.mT + key_bias).softmax(dim=3)
        rows = rows + self.cross_out((weights.to(values.dtype) @ values).transpose(1, 2).reshape(rows.shape))
        return rows + self.feed_forward(rows), weights, own_keys, own_values


@final
class Decoder(nn.Module):
    """It keeps nothing between calls, so one function serves training, search and the export."""

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Parameter(torch.empty(shape.vocabulary, shape.dim).uniform_(-0.03, 0.03))
        self.positions = nn.Parameter(torch.empty(shape.positions, shape.dim).uniform_(-0.03, 0.03))
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.dim)

    def forward(
        self,
        ids: Int[Tensor, "input beam new"],
        positions: Int[Tensor, " new"],
        past_bias: Float[Tensor, "new seen"],
        key_bias: Float[Tensor, "input key"],
        *stores: Store,
    ) -> dict[str, Tensor]:
        """After each beam's last token: the next's `logs`, and the `alignment`. Also what is `fresh` for the stores.

        The stores are each layer's keys and values: first those of the past, by beam, and then those of the input.
        """
        states, weights, fresh = self.states(ids, positions, past_bias, key_bias, stores)
        logs = self.logits(states[:, :, -1].flatten(0, 1)).float().log_softmax(dim=1)
        aligned = torch.stack([weights[layer][:, head] for layer, head in self.shape.aligned], dim=2)
        alignment = aligned.unflatten(1, ids.shape[1:])[:, :, -1].float()
        return {"logs": logs.unflatten(0, ids.shape[:2]), "alignment": alignment, "fresh": torch.stack(fresh)}

    def states(
        self, ids: Tensor, positions: Tensor, past_bias: Tensor, key_bias: Tensor, stores: Sequence[Store]
    ) -> tuple[Float[Tensor, "input beam new dim"], list[Tensor], list[Store]]:
        """Also each layer's cross-attention, and its keys and values."""
        rows = (F.embedding(ids, self.embedding) + F.embedding(positions, self.positions)).flatten(0, 2)
        (past, static), weights, fresh = (stores[: len(stores) // 2], stores[len(stores) // 2 :]), [], []
        for index, layer in enumerate(self.layers):
            own = slice(2 * index, 2 * index + 2)
            rows, its_weights, *keys_and_values = layer(
                rows, past_bias, key_bias[:, None, None], *past[own], *static[own]
            )
            weights.append(its_weights)
            fresh += keys_and_values
        return rows.unflatten(0, ids.shape), weights, fresh

    def logits(self, states: Float[Tensor, "row dim"]) -> Float[Tensor, "row vocabulary"]:
        return linear(self.norm(states), self.embedding, None, is_training=self.training)
