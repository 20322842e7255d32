"""A language model's tokens a second as it writes: halting, beside full depth and every fixed depth.

python tests/benchmarks/decoding.py MODEL
"""

import random
import statistics
import sys
import time

import haltwise

TOKENS, ROUNDS = 256, 5
NAMES, WORDS = ("KING", "QUEEN", "ROMEO", "Nurse"), ("O", "I", "A", "My", "No", "Why", "How", "The")
PROMPTS = [f"{name}:\n{word}" for name in NAMES for word in WORDS]

model = haltwise.load(sys.argv[1], overrides={"task.max_tokens": TOKENS, "task.seed": 0})
for batch in (1, 32):
    prompts = PROMPTS[: max(batch, 4)]
    seconds, depths = {steps: [] for steps in (None, *range(1, model.max_steps + 1))}, {}
    for turn in range(ROUNDS + 1):  # Each round has a new order, and the first is a warm-up.
        for steps in random.Random(turn).sample(list(seconds), len(seconds)):
            start = time.perf_counter()
            results = model.predict(prompts, batch_size=batch, steps=steps)
            seconds[steps] += [time.perf_counter() - start] * bool(turn)
            depths[steps] = statistics.fmean(depth for each in results for depth in each.steps)
    rates = {steps: len(prompts) * TOKENS / statistics.median(each) for steps, each in seconds.items()}
    fixed = ", ".join(f"{rates[steps]:,.0f} at {steps}" for steps in range(1, model.max_steps + 1))
    print(f"batch {batch}: halting {rates[None]:,.0f} at {depths[None]:.2f} steps; fixed {fixed}", flush=True)
