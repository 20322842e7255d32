"""The CPU time of reading ten times the rows, in each format, and `predict`'s time and peak memory likewise.

python tests/benchmarks/rows.py
"""

import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))
import haltwise
from processes import HALTWISE
from reading import read

MODEL = Path(__file__).parents[1] / "released/format-1/classification"
WORDS = ["".join(each) for each in product("bdgkmp", "aeiou", "lnst")]
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "a.conll": lambda frame, path: path.write_text(
        "".join(each.replace(" ", " O\n") + " B-X\n\n" for each in frame.text)
    ),
}


def written(folder, name, count):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=6)) for _ in range(count)]
    WRITERS[name](
        pd.DataFrame({"text": texts, "label": [each[0] for each in texts]}), path := folder / f"{count}{name}"
    )
    return path


def compare(title, work, folder, name, count):
    work(written(folder, name, 100))  # Loads the libraries.
    seconds = []
    for path in (written(folder, name, count), written(folder, name, 10 * count)):
        gc.collect()
        start = time.process_time()
        work(path)
        seconds.append(time.process_time() - start)
    few, many = seconds
    print(f"{title}, {count:,} to {10 * count:,} rows: {few:.2f} to {many:.2f} s ({many / few:.1f}x)", flush=True)


def predict(path):
    """Started from a small process, since a child's peak begins at the size of its parent."""
    program = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN); print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
    )
    command = [sys.executable, "-c", program, *HALTWISE, "predict", MODEL, "--from", path]
    return map(float, subprocess.check_output(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).split())


with tempfile.TemporaryDirectory() as scratch:
    for name in WRITERS:
        task = "tagging" if name == "a.conll" else "classification"
        compare(name, lambda path, task=task: read(path, task), Path(scratch), name, 5000)
    compare("data check", lambda path: haltwise.check_data("classify", path), Path(scratch), "a.csv", 2000)
    for count in (1, 10_000, 100_000):
        seconds, kilobytes = predict(written(Path(scratch), "a.csv", count))
        print(f"predict, {count:,} rows: {seconds:.1f} s, peak memory {kilobytes / 1024:,.0f} MB", flush=True)
