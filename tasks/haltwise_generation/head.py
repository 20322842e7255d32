"""Embeds the tokens that have been written, and scores the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import haltwise
from haltwise_generation.vocabulary import END


@final
@dataclass(frozen=True)
class Next:
    logits: Float[Tensor, "batch written choice"]
    is_real: Bool[Tensor, "batch written"]


@final
class TokenHead(haltwise.Head):
    doubt_count = 1

    def __init__(self, dim: int, count: int, reach: int | None) -> None:
        super().__init__()
        self.reach = reach
        self.embedding, self.earlier = nn.Embedding(count, dim), nn.Embedding(count, dim)
        nn.init.normal_(self.embedding.weight, std=0.3)
        nn.init.normal_(self.earlier.weight, std=0.1)
        self.project = nn.Linear(dim, count)

    def embed(self, ids: Int[Tensor, "batch token"]) -> Float[Tensor, "batch token dim"]:
        """Each token with the one before it, which spares the first step a look back."""
        values: Tensor = self.embedding(ids) + self.earlier(F.pad(ids, (1, -1), value=END))
        return values

    def opening(self, texts: Sequence[Tensor]) -> tuple[Float[Tensor, "batch token dim"], Int[Tensor, " batch"]]:
        """The start mark and each text, and how many tokens that is."""
        ids = F.pad(pad_sequence(list(texts), batch_first=True), (1, 0), value=END).to(self.project.weight.device)
        return self.embed(ids), torch.tensor([len(each) + 1 for each in texts])

    def extend(self, tokens: haltwise.Tokens, targets: Sequence[Tensor]) -> haltwise.Tokens:
        return tokens.followed_by(*self.opening([each[:-1] for each in targets]), self.reach)

    def forward(self, readout: haltwise.Readout) -> Next:
        own = slice(-readout.written, None)
        return Next(self.project(readout.values[:, own]).float(), ~readout.is_padding[:, own])

    def loss(self, output: Next, targets: Sequence[Tensor]) -> Float[Tensor, " batch"]:
        """Nats a token."""
        ids = pad_sequence(list(targets), batch_first=True, padding_value=-1).to(output.logits.device)
        nats = F.cross_entropy(output.logits.flatten(0, 1), ids.flatten(), ignore_index=-1, reduction="none")
        return nats.view(ids.shape).sum(dim=1) / output.is_real.sum(dim=1)

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token doubt"]:
        return 1 - self.beliefs(tokens).amax(dim=-1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        return torch.softmax(self.project(values).float(), dim=-1)[..., None, :]

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """For a written token, the probability that its two distributions share. The prefix must serve them all."""
        now, last = self.forward(early), self.forward(final)
        shared = torch.minimum(now.logits.softmax(dim=2), last.logits.softmax(dim=2)).sum(dim=2)
        logs = shared.clamp(1e-6, 1).log() * last.is_real
        whole = logs.sum(dim=1, keepdim=True)
        by_token = torch.cat([whole.expand(-1, final.values.shape[1] - final.written), logs], dim=1)
        by_segment = final.segment_sums(by_token[..., None])[..., 0] / final.sizes.clamp(min=1)
        return haltwise.Adequacy(by_segment.exp(), torch.zeros_like(whole[:, 0]))
