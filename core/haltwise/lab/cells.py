"""One cell of a probe: draws its cases, trains on the short ones, and tests at each length."""

import json
import random
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from haltwise.config.schema import flatten
from haltwise.data.fingerprints import fingerprint
from haltwise.data.seeding import derive_seed
from haltwise.inference.folder import CHECKPOINT
from haltwise.inference.predictor import Model, answers
from haltwise.interfaces.problem import Case
from haltwise.lab.plan import Cell
from haltwise.outputs import write_outputs
from haltwise.registry.registry import Registry
from haltwise.training.checkpoint import read_checkpoint
from haltwise.training.launching import launch
from haltwise.training.run import TrainingRun
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.predicting import input_examples

FORMAT = 1
RECORD = "cell.json"
_USUAL_LOSS = 0.1
Record = dict[str, Any]


def read_record(cell: Cell, folder: Path) -> Record | None:
    """What an earlier run of this very cell left. It has "tested" once it is complete."""
    path = folder / RECORD
    try:
        record: Record = json.loads(path.read_bytes())
        is_newer, theirs = record["format"] > FORMAT, dict(flatten(record["settings"]))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HaltwiseError(f"{path} is damaged. Remove its folder, and that cell is run again.") from error
    if is_newer:
        raise HaltwiseError(f"{path} has format {record['format']}, and this haltwise reads {FORMAT}. Upgrade it.")
    ours = dict(flatten(json.loads(json.dumps(cell.settings))))
    if changed := sorted(key for key in ours | theirs if ours.get(key, ...) != theirs.get(key, ...)):
        raise HaltwiseError(
            f"{folder} was run with another {', '.join(changed)}. Choose another --out, or pass --overwrite."
        )
    return record


def run_cell(cell: Cell, folder: Path, registry: Registry, device: torch.device | None, *, is_begun: bool) -> Record:
    data, tests = draw_cases(cell)
    record: Record = {"format": FORMAT, "settings": cell.settings}
    if not is_begun:
        (folder / CHECKPOINT).unlink(missing_ok=True)
        write_outputs({folder / RECORD: json.dumps(record).encode()})
    resume = (folder / CHECKPOINT).exists()
    run = TrainingRun(cell.layers, data, folder, registry, device, resume=resume, overwrite=not resume)
    try:
        model = launch(run.execute, cell.layers.trainer(), device)
    except HaltwiseError as error:
        if "not in the training split" not in str(error):  # Other processes and lists of problems keep only the text.
            raise
        raise HaltwiseError("the training cases lack some of the labels. Raise probe.train_examples.") from error
    network, checkpoint = model._loaded.network, read_checkpoint(folder)
    record |= {
        "weights": sum(each.numel() for each in network.parameters()),
        "block_weights": sum(each.numel() for each in torch.nn.ModuleList(network.core.blocks).parameters()),
        "seconds": checkpoint.position.seconds,
        "tested": _test(model, cell, tests),
    }
    _track(cell, folder, checkpoint.run, record["tested"])
    write_outputs({folder / RECORD: json.dumps(record).encode()})
    return record


def draw_cases(cell: Cell) -> tuple[dict[str, list[tuple[Any, Any]]], dict[int, list[Case]]]:
    """The splits for training, and the test cases by length. No test input is trained on, or chooses a threshold."""
    probe, problem, data, tests = cell.probe, cell.problem, {}, {}
    for length in probe.lengths:
        generator = random.Random(derive_seed(cell.seed, "test", length))
        tests[length] = [problem.case(length, generator) for _ in range(probe.test_examples)]
    held = {fingerprint(case.input) for cases in tests.values() for case in cases}
    shortest = max(probe.shortest, problem.shortest)
    for split, count in (("train", probe.train_examples), ("validation", probe.validation_examples)):
        generator = random.Random(derive_seed(cell.seed, split))
        drawn = (problem.case(generator.randint(shortest, probe.train_length), generator) for _ in range(count))
        data[split] = [(each.input, each.target) for each in drawn if fingerprint(each.input) not in held]
        if not data[split]:
            raise HaltwiseError("the test cases leave no other input to train on. Raise probe.train_length.")
    if (lost := 1 - len(data["train"]) / probe.train_examples) > _USUAL_LOSS:
        notice(
            f"{lost:.0%} of the training cases are test inputs, and are left out: a short length may have none left."
        )
    return data, tests


def _test(model: Model, cell: Cell, tests: Mapping[int, list[Case]]) -> dict[str, list[Any]]:
    """A column for each fact, with an entry for each case."""
    task, modality, columns = model._loaded.task, model._loaded.modality, defaultdict(list)
    for length, cases in tests.items():
        found = answers(model._loaded, input_examples(model._loaded, [each.input for each in cases]))
        for case, (_, _, outcome) in zip(cases, found, strict=True):
            assert outcome is not None
            if (is_solved := cell.problem.is_solved(outcome.answer, case)) is None:
                is_solved = task.is_correct(outcome.answer, task.check(case.target, modality.read(case.input)))
            if is_solved is None:
                raise HaltwiseError(
                    f"this task calls no answer right or wrong, so {cell.problem_name} needs is_solved."
                )
            written = len(outcome.written)
            row = {"length": length, "difficulty": case.difficulty, "solved": int(is_solved), "written": written}
            for name, value in (row | {"steps": round(outcome.mean_steps, 4)}).items():
                columns[name].append(value)
    return dict(columns)


def _track(cell: Cell, folder: Path, run: str, tested: Mapping[str, list[Any]]) -> None:
    """Into the cell's training run, with the length or the difficulty as the step."""
    from haltwise.tracking.tracker import Tracker

    tracker = Tracker(cell.layers.resolve().tracking, folder.name, folder, run)
    with tracker.running():
        tracker.log_params({"problem": cell.settings["problem"], "probe": cell.settings["probe"]})
        for by in ("length", "difficulty"):
            for value, accuracy, steps in pd.DataFrame(tested).groupby(by)[["solved", "steps"]].mean().itertuples():
                tracker.log_metrics({f"by_{by}/accuracy": accuracy, f"by_{by}/steps": steps}, value)
