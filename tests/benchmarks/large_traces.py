"""The time, the memory and the file that comparing many large traces takes.

Run on an idle machine: python tests/benchmarks/large_traces.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

SHAPES = {"20 runs of 2,000 examples, 80 segments each": (20, 2000, 80), "100 runs, 10 segments": (100, 2000, 10)}
SHAPES |= {
    "three traces, 10 segments an example": (3, 33_334, 10),
    "one trace, 1 segment an example": (1, 1_000_000, 1),
}


def write(folder, traces, examples, segments):
    from haltwise.report.tracefile import as_csv
    from traces import planted

    for seed in range(traces):
        frame = planted(examples, segments, seed=seed, shift=seed // 5 / 10, slope=1)
        frame = frame.assign(text="word", input="train.csv:" + frame.example.astype(str), prediction=frame.label)
        frame = frame.assign(
            seed=seed % 5, setup=f"s{seed // 5}", region=(frame.segment % 7 == 0).map({True: "name", False: ""})
        )
        Path(folder, f"{seed}.csv").write_bytes(as_csv(frame))


if __name__ == "__main__" and sys.argv[1:]:  # In a process of its own, so that its memory is not counted.
    write(sys.argv[1], *map(int, sys.argv[2:]))
elif __name__ == "__main__":
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, __file__, folder, *map(str, shape)], check=True)
            command = [
                sys.executable,
                "-m",
                "haltwise",
                "compare",
                *Path(folder).glob("*.csv"),
                "--out",
                f"{folder}/r.html",
            ]
            started = time.perf_counter()
            process = subprocess.Popen(command, env={**os.environ, "HALTWISE_HOME": folder}, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            size = Path(folder, "r.html").stat().st_size
            print(
                f"{name}: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MB, "
                f"a file of {size / 1e6:.2f} MB"
            )
