"""Chooses tokens, greedily or by sampling, until each text has ended."""

import hashlib
import random
from collections.abc import Sequence

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_generation.head import TokenHead
from haltwise_generation.vocabulary import END, UNKNOWN

MOST_TOKENS = 20_000


class Decoding(haltwise.Options):
    temperature: float = Field(default=0.0, ge=0)
    """0 always takes the likeliest token; above that, tokens are drawn."""
    top_k: int | None = Field(default=None, ge=1)
    """Draw only among this many of the likeliest."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw only among the likeliest that together have this probability."""
    seed: int | None = None
    """With one, an input's draws are the same every time, in any batch."""


def write(
    head: TokenHead,
    continuation: haltwise.Continuation,
    samples: Sequence[haltwise.Sample],
    given: Sequence[list[int]],
    options: Decoding,
    *,
    most: int,
    may_end: bool,
) -> list[list[int]]:
    """The tokens that each input writes after those that it was `given`, with its end mark if it reached one."""
    texts, running = [[END, *each] for each in given], list(range(len(given)))
    generators = [_generator(each, options.seed) for each in samples] if options.temperature else []
    states = continuation.begin(*head.opening([torch.tensor(each).long() for each in given]), head.reach)
    for count in range(1, most + 1):
        logits = head.project(states).float()
        logits[:, UNKNOWN if may_end else [END, UNKNOWN]] = -torch.inf
        chosen = (
            draw(logits, [generators[each].random() for each in running], options) if generators else logits.argmax(1)
        )
        for index, token in zip(running, chosen.tolist(), strict=True):
            texts[index].append(token)
        running = [index for index in running if texts[index][-1] != END]
        if count == most or not running:
            break
        latest = torch.tensor([texts[index][-2:] for index in running], device=states.device)
        states = continuation.add(head.embed(latest)[:, 1], running)
    return [text[1 + len(each) :] for text, each in zip(texts, given, strict=True)]


def draw(logits: Float[Tensor, "row choice"], dice: Sequence[float], options: Decoding) -> Tensor:
    """A token for each row, by a number from 0 to 1."""
    logits, order = logits.topk(min(options.top_k or logits.shape[1], logits.shape[1]))
    chances = ((logits - logits[:, :1]) / max(options.temperature, 1e-6)).softmax(dim=1)
    totals = (chances * (chances.cumsum(dim=1) - chances < options.top_p)).cumsum(dim=1)
    return order.gather(1, torch.searchsorted(totals, totals[:, -1:] * totals.new_tensor(dice)[:, None]))[:, 0]


def _generator(sample: haltwise.Sample, seed: int | None) -> random.Random:
    if seed is None:
        return random.Random()
    digest = hashlib.sha256(str(seed).encode())
    for part in (sample, *sample.parts):
        digest.update(part.values.numpy().tobytes())
    return random.Random(digest.digest())
