"""Kills a run with SIGKILL at random moments, and compares its end with that of a run that was never killed.

python tests/benchmarks/kills.py [KILLS] [key=value ...]
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))
import toys
from processes import HALTWISE, finished, flags, running, saved_updates, wait_for

UPDATES_A_KILL = 16
SETTINGS = {"core.dropout": 0.1, "halting.sampled_depth": 0.3, "halting.target_steps": 2, "trainer.max_time": None}

kills, generator = int(sys.argv[1]) if sys.argv[1:] else 20, random.Random(0)
with tempfile.TemporaryDirectory() as scratch:
    os.environ["HALTWISE_HOME"] = scratch
    data = toys.write_csv(Path(scratch, "texts.csv"), [("text", "label"), *toys.texts()])
    killed, whole, total = Path(scratch, "killed"), Path(scratch, "whole"), UPDATES_A_KILL * kills
    settings = toys.QUICK | SETTINGS | {"trainer.max_epochs": None, "trainer.max_steps": total}
    command = [*HALTWISE, "train", "classify", "--data", data, "--resume", *flags(settings), *sys.argv[2:]]
    # A checkpoint after every update, so that many kills land in a save. The last aims at the writing of the model.
    for update in [*sorted(generator.sample(range(total - UPDATES_A_KILL), kills - 1)), total]:
        with running([*command, "--out", killed, "checkpoint.every=0"]) as process:
            wait_for(lambda process=process: "MLflow" in process.stderr.readline(), process)
            wait_for(lambda update=update: saved_updates(killed) >= update, process)
            time.sleep(generator.uniform(0, 0.3))
            assert process.poll() is None
        print(f"killed with update {saved_updates(killed)} saved" + ", in a save" * any(killed.glob(".writing-*")))
    for out in (killed, whole):
        with running([*command, "--out", out]) as process:
            finished(process)
    ours, theirs = (load_file(each / "model.safetensors") for each in (killed, whole))
    print(f"Largest difference in a weight: {max((ours[name] - theirs[name]).abs().max() for name in theirs):g}")
