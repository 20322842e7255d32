"""A picture and a question, together and each alone: python tests/benchmarks/fused.py"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import haltwise
import toys

INPUTS = {
    "both": {"parts": "picture,question"},
    "picture": {"data.input_column": "picture"},
    "question": {"data.input_column": "question"},
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        data = {
            name: toys.write_questions(Path(scratch, name), count, seed)
            for seed, (name, count) in enumerate({"train": 1500, "validation": 300, "test": 1000}.items())
        }
        for name, chosen in INPUTS.items():
            model = haltwise.train(
                "classify", data, Path(scratch, name), overrides={"core.dim": 64, "trainer.max_epochs": 6, **chosen}
            )
            frame = haltwise.trace(model, data, details=False)
            steps = {
                part or name: round(float((rows.steps * rows.tokens).sum() / rows.tokens.sum()), 2)
                for part, rows in frame.groupby("part")
            }
            print(f"{name}: accuracy {frame.groupby('example').correct.first().mean():.3f}, steps {steps}")
