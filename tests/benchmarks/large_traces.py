"""The time, the memory and the page that comparing many large traces takes. They are made up, and have no details."""

import tempfile
from pathlib import Path

from harness import cost

from haltwise.report.tracefile import as_csv
from processes import HALTWISE
from traces import planted

SHAPES = {"20 runs": (20, 2000, 80), "100 runs": (100, 2000, 10), "one run": (1, 1_000_000, 1)}


def write(folder, traces, examples, segments):
    for seed in range(traces):
        frame = planted(examples, segments, seed=seed, shift=seed // 5 / 10, slope=1)
        frame = frame.assign(text="word", input="train.csv:" + frame.example.astype(str), prediction=frame.label)
        frame = frame.assign(
            seed=seed % 5, setup=f"s{seed // 5}", region=(frame.segment % 7 == 0).map({True: "name", False: ""})
        )
        Path(folder, f"{seed}.csv").write_bytes(as_csv(frame))


def large_traces(harness):
    found = {}
    for name, (traces, examples, segments) in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(folder, traces, examples, segments)
            spent = cost(*HALTWISE, "compare", *Path(folder).glob("*.csv"), "--out", page := Path(folder, "r.html"))
            found[name] = {"examples": examples, "segments": segments, "page_bytes": page.stat().st_size, **spent}
    return found
