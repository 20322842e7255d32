"""Reading, predicting and training with some examples, and with ten times as many."""

import gc
import random
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import cost

import toys
from processes import HALTWISE
from reading import read

MODEL = Path(__file__).parents[1] / "released/format-1/classification"
WORDS = ["".join(each) for each in product("bdgkmp", "aeiou", "lnst")]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "conll": lambda frame, path: path.write_text("".join(e.replace(" ", " O\n") + " B-X\n\n" for e in frame.text)),
}


def write_texts(folder, count, ending="csv"):
    """From one list of words, so that more texts are not also longer ones, with a larger vocabulary."""
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=6)) for _ in range(count)]
    WRITERS[ending](pd.DataFrame({"text": texts, "label": [e[0] for e in texts]}), path := folder / f"a.{ending}")
    return path


def write_pictures(folder, count):
    generator = np.random.default_rng(0)
    for label in ("red", "green"):
        (folder / "data" / label).mkdir(parents=True)
        for index in range(count // 2):
            toys.picture(label, generator, 64).save(folder / "data" / label / f"{index}.jpg")
    return folder / "data"


def reading(ending, folder, count):
    task = "tagging" if ending == "conll" else "classification"
    read(write_texts(folder, 100, ending), task)  # Loads the libraries.
    path = write_texts(folder, count, ending)
    gc.collect()
    start = time.process_time()
    read(path, task)
    return {"seconds": time.process_time() - start}


def predicting(folder, count):
    return cost(*HALTWISE, "predict", MODEL, "--from", write_texts(folder, count))


def an_epoch(write, folder, count):
    """The memory is the whole command's."""
    settings, out = ("trainer.max_epochs=1", "core.dim=32"), folder / "model"
    spent = cost(*HALTWISE, "train", "classify", "--data", write(folder, count), "--out", out, *settings)
    return spent | {"seconds": torch.load(out / "checkpoint.pt", weights_only=True)["position"]["seconds"]}


def scaling(harness):
    works = {f"reading {ending}": (partial(reading, ending), 5000) for ending in WRITERS}
    works |= {"predicting": (predicting, 10_000), "an epoch of text": (partial(an_epoch, write_texts), 5000)}
    works |= {"an epoch of JPEG files": (partial(an_epoch, write_pictures), 2000)}
    found = {name: [] for name in works}
    for (name, (work, count)), factor in product(works.items(), (1, 10)):
        with tempfile.TemporaryDirectory() as scratch:
            found[name].append({"examples": factor * count, **work(Path(scratch), factor * count)})
    return found
