"""Kills a run with SIGKILL at random moments, and compares its end with that of a run that was never killed."""

import random
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

import toys
from processes import HALTWISE, finished, flags, running, saved_updates, wait_for

KILLS, UPDATES_A_KILL = 20, 16
SETTINGS = {"core.dropout": 0.1, "halting.sampled_depth": 0.3, "halting.target_steps": 2, "trainer.max_time": None}


def kills(harness):
    generator, total, in_saves = random.Random(0), UPDATES_A_KILL * KILLS, 0
    with tempfile.TemporaryDirectory() as scratch:
        data = toys.write_csv(Path(scratch, "texts.csv"), [("text", "label"), *toys.texts()])
        killed, whole = Path(scratch, "killed"), Path(scratch, "whole")
        settings = toys.QUICK | SETTINGS | {"trainer.max_epochs": None, "trainer.max_steps": total}
        command = [*HALTWISE, "train", "classify", "--data", data, "--resume", *flags(settings)]
        # A checkpoint after every update, so that kills can land in a save. The last aims at the writing of the model.
        for update in [*sorted(generator.sample(range(total - UPDATES_A_KILL), KILLS - 1)), total]:
            with running([*command, "--out", killed, "checkpoint.every=0"]) as process:
                wait_for(lambda process=process: "MLflow" in process.stderr.readline(), process)
                wait_for(lambda update=update: saved_updates(killed) >= update, process)
                time.sleep(generator.uniform(0, 0.3))
                assert process.poll() is None
            in_saves += any(killed.glob(".writing-*"))
        for out in (killed, whole):
            with running([*command, "--out", out]) as process:
                finished(process)
        ours, theirs = (load_file(each / "model.safetensors") for each in (killed, whole))
    difference = max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)
    return {"kills": KILLS, "in_saves": in_saves, "largest_difference": difference}
