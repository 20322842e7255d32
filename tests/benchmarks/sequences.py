"""Reversal and addition, as tables of source and target that the preset `generate` learns.

python tests/benchmarks/sequences.py (reversal | addition) OUT [key=value ...]
"""

import random
import string
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import haltwise
import toys

ROWS = 50_000
SETTINGS = ["core.dim=96", "data.batch_size=64", "data.validation_share=0.01", "data.test_share=0.04"]
EPOCHS = {"reversal": 4, "addition": 6}


def reversal(generator):
    """Of 1 to 16 letters."""
    word = "".join(generator.choices(string.ascii_lowercase, k=generator.randint(1, 16)))
    return word, word[::-1]


def addition(generator):
    """Of two numbers of 1 to 4 digits each, written as people write them."""
    first, second = (generator.randrange(10 ** generator.randint(1, 4)) for _ in range(2))
    return f"{first}+{second}", str(first + second)


make, out, generator, rows = (
    {"reversal": reversal, "addition": addition}[sys.argv[1]],
    Path(sys.argv[2]),
    random.Random(0),
    {},
)
while len(rows) < ROWS:  # No source comes twice, so none that is tested was trained on.
    rows.update([make(generator)])
data = toys.write_csv(out / "pairs.csv", [("source", "target"), *rows.items()])
model = haltwise.train(
    "generate", data, out / "model", overrides=[*SETTINGS, f"trainer.max_epochs={EPOCHS[sys.argv[1]]}", *sys.argv[3:]]
)
for steps in (None, model.max_steps):
    report = haltwise.evaluate(model, data, steps=steps)
    print(f"exact match {report['metrics']['exact_match']:.4f} at {report['mean_steps']:.2f} steps")
