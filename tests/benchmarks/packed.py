"""How much of the arithmetic that halting saves does packed execution turn into time?

Run on an idle machine: python tests/benchmarks/packed.py [--device cuda]

Depths are forced to average a third of the cap: evenly from 1 to 7, or mostly shallow with a tail up to the cap,
which leaves many steps with few rows. The real gate runs after every step and its answer is then
replaced, so its time is paid. Efficiency is the speed-up in time over the same core at full depth with no gate,
divided by the speed-up in the core's FLOPs. Overhead is the time with the gate on and nothing halting, against
a plain loop over the same block that knows nothing of halting.
"""

import argparse
import random
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

import haltwise
from haltwise.evaluation.flops import CoreFlops
from haltwise.model.positions import rotation

CAP = 12
SHAPES = [  # dim, tokens, batch, tokens a segment (None: the whole input)
    (384, 197, 8, 1),
    (256, 197, 8, 1),
    (256, 400, 8, 8),
    (256, 64, 8, 4),
    (256, 32, 64, None),
    (256, 128, 8, None),
    (384, 197, 1, 1),
    (96, 49, 64, 1),
]


SPREADS = {
    "even": lambda generator: generator.randint(1, 7),
    "tail": lambda generator: min(CAP, 1 + int(generator.expovariate(1 / 3.6))),
}


def draw_depths(count, spread):
    """Drawn, and then nudged to a mean of exactly a third of the cap."""
    generator = random.Random(0)
    depths = [spread(generator) for _ in range(count)]
    deepest = max(depths)
    while excess := sum(depths) - count * CAP // 3:
        index = generator.randrange(count)
        depths[index] = min(deepest, max(1, depths[index] - (1 if excess > 0 else -1)))
    return torch.tensor(depths)


def plain_loop(core, tokens):
    batch, length, dim = tokens.values.shape
    turn = rotation(tokens.positions.flatten(0, 1), dim // core.options.heads)
    rows, block = tokens.values.flatten(0, 1), core.block
    for embedding in core.step_embedding(CAP):
        rows = rows + embedding
        queries, kv = block.project(rows, turn)
        parts = (each.view(batch, length, core.options.heads, -1) for each in (queries, *kv.chunk(2, dim=1)))
        attended = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in parts))
        rows = rows + block.attention_out(attended.transpose(1, 2).reshape(-1, dim))
        rows = rows + block.feed_forward(rows)
    return core.read_out(rows).view(batch, length, dim)


def timed_rounds(runs, repeats, device):
    """Each round runs everything once, in a new order. The first is a warm-up."""
    generator, times = random.Random(0), {name: [] for name in runs}
    for _ in range(1 + repeats):
        for name in generator.sample(list(runs), len(runs)):
            started = time.perf_counter()
            runs[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: taken[1:] for name, taken in times.items()}


def ratio(first, second):
    """Taken within each round, so that a slow spell of the machine cancels."""
    return statistics.median(one / other for one, other in zip(first, second, strict=True))


@torch.inference_mode()
def measure(dim, length, batch, segment_size, repeats, device):
    torch.manual_seed(0)
    core = haltwise.Core(haltwise.CoreOptions(dim=dim, heads=max(2, dim // 64), mlp_ratio=4, max_steps=CAP))
    core, gate = core.eval().to(device), haltwise.Gate(dim).to(device).rule()
    tokens = haltwise.Tokens.from_sequences(torch.randn(batch, length, dim, device=device), segment_size=segment_size)
    sizes = core(tokens, max_steps=1).sizes
    torch.testing.assert_close(core(tokens, gate, threshold=1).values, plain_loop(core, tokens), atol=1e-3, rtol=1e-3)
    runs = {
        "plain": partial(plain_loop, core, tokens),
        "full": partial(core, tokens),
        "never": partial(core, tokens, gate, threshold=1),
    }
    for name, spread in SPREADS.items():
        depths = draw_depths(sizes.numel(), spread).view_as(sizes).to(device)
        runs[name] = partial(core, tokens, partial(paid_for, gate, forced_scores(depths)))
        assert torch.equal(runs[name]().depths, depths)
    seconds = timed_rounds(runs, repeats, device)
    flops = {
        name: sum(map(CoreFlops(core).of, runs[name]().depths.tolist(), sizes.tolist())) for name in ("full", *SPREADS)
    }
    speedups = {name: ratio(seconds["full"], seconds[name]) for name in SPREADS}
    cells = [f"{each * flops[name] / flops['full']:.2f} ({each:.2f}x)" for name, each in speedups.items()]
    return [*cells, f"{ratio(seconds['never'], seconds['plain']) - 1:+.0%}"]


def forced_scores(depths):
    """By step. They are made beforehand, since a real rule has no such work."""
    return {step: (depths[depths >= step] == step).float() for step in range(1, CAP)}


def paid_for(gate, scores, running):
    gate(running)
    return scores[running.step]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--repeats", default=31, type=int)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
    print("| dim | Tokens | Batch | Segment | Even | Tail | Overhead |\n|---|---|---|---|---|---|---|")
    for dim, length, batch, size in SHAPES:
        cells = measure(dim, length, batch, size, arguments.repeats, arguments.device)
        print(f"| {dim} | {length} | {batch} | {size or 'input'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
