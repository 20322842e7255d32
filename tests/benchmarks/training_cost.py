"""What sampled depth, truncation and checkpointing save in one update, under a large cap."""

import statistics
import time

import torch

import haltwise
from haltwise.evaluation.timing import LiveTensors
from haltwise.halting.rollouts import at_depths
from haltwise.halting.supervised import Supervised
from networks import ClassHead, TextEmbedding

DIM, BATCH, TOKENS, CAP = 192, 16, 100, 12


def every_exit(network, tokens):
    return Supervised(Supervised.Options()).losses(network, tokens, [0] * BATCH, progress=0)


def sampled(network, tokens):
    return at_depths(network, tokens, [0] * BATCH, torch.randint(1, CAP + 1, (BATCH,)))


def measure(losses, **options):
    torch.manual_seed(0)
    core = haltwise.Core(haltwise.CoreOptions(dim=DIM, max_steps=CAP, **options))
    head = ClassHead(DIM, 3, smoothing=0, dropout=0)
    network = haltwise.Network(TextEmbedding(TextEmbedding.Options(), DIM), core, head)
    tokens, seconds = haltwise.Tokens.from_sequences(torch.randn(BATCH, TOKENS, DIM, requires_grad=True)), []
    with LiveTensors() as live:
        losses(network, tokens).task.backward()
    for _ in range(7):
        started = time.perf_counter()
        losses(network, tokens).task.backward()
        seconds.append(time.perf_counter() - started)
    return {"ms": 1000 * statistics.median(seconds), "megabytes": live.peak / 1e6}


def training_cost(harness):
    return {
        "every exit": measure(every_exit),
        "sampled_depth": measure(sampled),
        "backprop_steps": measure(every_exit, backprop_steps=2),
        "checkpointing": measure(every_exit, checkpointing=True),
    }
