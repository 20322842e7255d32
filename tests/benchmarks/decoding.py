"""A language model's characters a second as it writes: halting, beside its full and its best fixed depth."""

import random
import statistics
import time

from harness import ratio

import haltwise

TOKENS, ROUNDS = 256, 7
NAMES, WORDS = ("KING", "QUEEN", "ROMEO", "Nurse"), ("O", "I", "A", "My", "No", "Why", "How", "The")
PROMPTS = [f"{name}:\n{word}" for name in NAMES for word in WORDS]


def generation(harness):
    data = harness.data / "tinyshakespeare"
    trained = harness.trained("shakespeare", "tinyshakespeare", "tinyshakespeare", "core.min_steps=2")
    overrides = {"task.max_tokens": TOKENS, "task.seed": 0}
    model = haltwise.load(trained._folder, device=harness.device, precision=harness.precision, overrides=overrides)
    depths = {"halting": None, "full": model.max_steps, "fixed": model._loaded.calibration.validation["fixed_steps"]}
    scores = {name: haltwise.evaluate(model, data, steps=steps) for name, steps in depths.items()}
    return {
        "metric": "loss",
        "rows": {
            name: {"quality": {"value": e["metrics"]["loss"]}, "steps": e["mean_steps"]} for name, e in scores.items()
        },
        "speeds": {size: _speeds(model, depths, size) for size in (32, 1)},
    }


def _speeds(model, depths, batch_size):
    prompts, seconds = PROMPTS[: max(batch_size, 4)], {name: [] for name in depths}
    for turn in range(ROUNDS + 1):  # Each round has a new order, and the first is a warm-up.
        for name in random.Random(turn).sample(list(depths), len(depths)):
            start = time.perf_counter()
            model.predict(prompts, batch_size=batch_size, steps=depths[name])
            seconds[name] += [time.perf_counter() - start] * bool(turn)
    return {
        "ms": {name: 1000 * statistics.median(each) / (len(prompts) * TOKENS) for name, each in seconds.items()},
        "against": {name: ratio(seconds[name], seconds["halting"]) for name in ("full", "fixed")},
    }
