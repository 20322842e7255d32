"""What sampled depth, truncation and checkpointing save in one update, under a large cap.

Run on an idle machine: python tests/benchmarks/training_cost.py
"""

import statistics
import sys
import time
from pathlib import Path

import torch

import haltwise
from haltwise.evaluation.timing import LiveTensors
from haltwise.halting.rollouts import at_depths
from haltwise.halting.supervised import Supervised

sys.path.append(str(Path(__file__).parents[1]))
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
    return f"{1000 * statistics.median(seconds):.0f} ms, {live.peak / 1e6:.0f} MB"


if __name__ == "__main__":
    print("every exit:", measure(every_exit))
    print("a sampled depth:", measure(sampled))
    print("backprop_steps=2:", measure(every_exit, backprop_steps=2))
    print("checkpointing:", measure(every_exit, checkpointing=True))
