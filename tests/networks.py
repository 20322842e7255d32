"""A tiny network, and a batch for it."""

import torch

import haltwise
from haltwise_classification.head import ClassHead
from haltwise_text.encoder import TextEmbedding

TARGETS = [0, 1, 2, 0]


def make_network(**options):
    torch.manual_seed(0)
    core = haltwise.Core(haltwise.CoreOptions(**{"dim": 16, "heads": 2, "max_steps": 3, **options}))
    return haltwise.Network(TextEmbedding(TextEmbedding.Options(), 16), core, ClassHead(16, 3, smoothing=0, dropout=0))


def make_tokens():
    return haltwise.Tokens.from_sequences(torch.randn(4, 5, 16), torch.tensor([5, 3, 1, 4]), segment_size=2)


def stopping_at(depths):
    """A rule that halts each segment of each input at the depth given for it."""
    return lambda running: depths[running.inputs, running.segments] <= running.step


def loss_at(network, tokens, steps):
    logits = network.head(network.core(tokens, max_steps=steps))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(TARGETS))
