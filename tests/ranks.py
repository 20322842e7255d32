"""A program for torchrun. Every process trains every case, and writes down where it ended."""

import json
import math
import os
import sys
import time
from pathlib import Path

import torch

import haltwise
from haltwise.training.module import HaltingModule

RANK = int(os.environ["RANK"])
real_losses, depths = HaltingModule._losses, []


def watched(module, rank_batch):
    figures = real_losses(module, rank_batch)
    depths.append(figures["mean_steps"].item() if "mean_steps" in figures else None)
    if case.get("is_slow") and RANK:
        time.sleep(0.02)
    if case.get("is_poisoned") and RANK and module.position.updates == 2:
        figures["loss"] = figures["loss"] * math.nan
    return figures


HaltingModule._losses = watched
folder = Path(sys.argv[1])
for name, case in json.loads((folder / "cases.json").read_text()).items():
    depths.clear()
    out = folder / (f"unwritten-{name}" if RANK else name)
    try:
        model = haltwise.train(
            case["config"], case["data"], out, overrides=case["overrides"], init=case.get("init"), device="cpu"
        )
        weights = {stream: each.network.state_dict() for stream, each in model._streams.items()}
        result = {"weights": weights, "thresholds": [model.stream(each).threshold for each in model.streams or [None]]}
    except haltwise.HaltwiseError as error:
        result = {"error": str(error)}
    torch.save({**result, "depths": depths}, folder / f"{name}-{RANK}.pt")
