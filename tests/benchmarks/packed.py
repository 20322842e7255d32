"""How much of the arithmetic that halting saves does packed execution turn into time?

Run on an idle machine: python tests/benchmarks/packed.py [--device cuda]

Depths are forced to average a third of the cap. The real gate runs after every step and its answer is then
replaced, so its time is paid. Efficiency is the speed-up in time over the same core at full depth with no gate,
divided by the speed-up in the core's FLOPs. Overhead is the time with the gate on and nothing halting, against
a plain loop over the same block that knows nothing of halting.
"""

import argparse
import random
import statistics
import time

import torch

import haltwise
from haltwise.analysis.flops import core_flops
from haltwise.model.block import attend
from haltwise.model.positions import rotation
from haltwise.model.stopping import forced_depths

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


def draw_depths(count, generator):
    """Mostly shallow with a tail to the cap, as a trained gate's are; then nudged to a mean of exactly CAP / 3."""
    depths = [min(CAP, 1 + int(generator.expovariate(1 / 3.6))) for _ in range(count)]
    while excess := sum(depths) - count * CAP // 3:
        index = generator.randrange(count)
        depths[index] = min(CAP, max(1, depths[index] - (1 if excess > 0 else -1)))
    return torch.tensor(depths)


def plain_loop(core, tokens):
    batch, length, dim = tokens.values.shape
    turn = rotation(tokens.positions.flatten(0, 1), dim // core.options.heads)
    rows = tokens.values.flatten(0, 1)
    for embedding in core.step_embedding(torch.arange(1, CAP + 1, device=rows.device)):
        rows = rows + embedding
        parts = (part.unflatten(0, (batch, length)) for part in core.block.project(rows, turn))
        rows = core.block.update(rows, attend(*parts, None))
    return core.read_out(rows).view(batch, length, dim)


def median_seconds(runs, repeats, device):
    generator, times = random.Random(0), {name: [] for name in runs}
    for _ in range(1 + repeats):
        for name in generator.sample(list(runs), len(runs)):
            started = time.perf_counter()
            runs[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


@torch.inference_mode()
def measure(dim, length, batch, segment_size, repeats, device):
    torch.manual_seed(0)
    core = haltwise.Core(haltwise.CoreOptions(dim=dim, heads=max(2, dim // 64), mlp_ratio=4, max_steps=CAP))
    core, gate = core.eval().to(device), haltwise.Gate(dim).to(device).rule()
    tokens = haltwise.Tokens.from_sequences(torch.randn(batch, length, dim, device=device), segment_size=segment_size)
    sizes = tokens.segment_sizes()
    depths = draw_depths(sizes.numel(), random.Random(0)).view_as(sizes).to(device)
    forced = forced_depths(depths)

    def rule(running):
        gate(running)
        return forced(running)

    assert torch.equal(core(tokens, rule).depths, depths)
    torch.testing.assert_close(core(tokens, gate, threshold=1).values, plain_loop(core, tokens), atol=1e-3, rtol=1e-3)
    runs = {
        "plain": lambda: plain_loop(core, tokens),
        "full": lambda: core(tokens),
        "never": lambda: core(tokens, gate, threshold=1),
        "packed": lambda: core(tokens, rule),
    }
    seconds = median_seconds(runs, repeats, device)
    full, executed = (core_flops(core, each.tolist(), sizes.tolist()) for each in (depths * 0 + CAP, depths))
    speedup = seconds["full"] / seconds["packed"]
    return speedup, speedup * executed / full, seconds["never"] / seconds["plain"] - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--repeats", default=15, type=int)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
    print("| dim | Tokens | Batch | Segment | Speed-up | Efficiency | Overhead |\n|---|---|---|---|---|---|---|")
    for dim, length, batch, size in SHAPES:
        speedup, efficiency, overhead = measure(dim, length, batch, size, arguments.repeats, arguments.device)
        shape = f"{dim} | {length} | {batch} | {size or 'input'}"
        print(f"| {shape} | {speedup:.2f}x | {efficiency:.2f} | {overhead:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
