"""Runs every cell of a probe that is not done yet, and sums up accuracy and depth over the seeds."""

import json
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from haltwise.config.layers import ConfigSource, Overrides, read_layers
from haltwise.inference.loaded import named_device
from haltwise.lab.cells import RECORD, Record, read_record, run_cell
from haltwise.lab.plan import Cell, plan
from haltwise.outputs import check_writable, write_outputs
from haltwise.progress import say
from haltwise.registry.registry import Plugins, Registry
from haltwise.report.plots import probe_png
from haltwise.report.tracefile import defused
from haltwise_runtime.errors import HaltwiseError

_FILES = ("results.json", "results.csv", "results.png")


def probe(
    config: ConfigSource,
    out: str | os.PathLike[str],
    *,
    overrides: Overrides = (),
    overwrite: bool = False,
    device: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Train and test a model for each point of the grid and each seed. Returns what `results.json` in `out` holds.

    Cells that `out` already has are kept, and one that was cut short is resumed, unless `overwrite` is set.
    """
    place = named_device(device)
    folder, registry = Path(out).expanduser(), Registry(plugins)
    cells = plan(read_layers(config, overrides), registry)
    check_writable(folder, folder)
    folders = [folder / cell.folder_name for cell in cells]
    if not overwrite and not any(folder.glob(f"*/{RECORD}")):
        for taken in filter(Path.exists, [*folders, *(folder / name for name in _FILES)]):
            raise HaltwiseError(f"{taken} would be overwritten. Choose another --out, or pass --overwrite.")
    for cell in cells:  # A length that cannot be made should not wait for the cells before it.
        cell.problem.case(cell.probe.longest, random.Random(0))
    earlier = [None if overwrite else read_record(*each) for each in zip(cells, folders, strict=True)]

    records = []
    for number, (cell, its_folder, record) in enumerate(zip(cells, folders, earlier, strict=True), start=1):
        is_begun, is_done = record is not None, record is not None and "tested" in record
        say(f"Cell {number} of {len(cells)}: {cell.name}, seed {cell.seed}" + (", is done." if is_done else "."))
        records.append(record if record and is_done else run_cell(cell, its_folder, registry, place, is_begun=is_begun))
    summary = summarise(cells, records)
    contents = (json.dumps(summary, indent=1).encode(), table(cells, records), probe_png(summary))
    write_outputs({folder / name: content for name, content in zip(_FILES, contents, strict=True)})

    from haltwise.tracking.tracker import Tracker

    tracker = Tracker(cells[0].layers.resolve().tracking, folder.absolute().name)
    with tracker.running():
        for name, content in zip(_FILES, contents, strict=True):
            tracker.log_content(content, name)
    say(f"Saved {', '.join(_FILES)} in {folder}")
    return summary


def summarise(cells: Sequence[Cell], records: Sequence[Record]) -> dict[str, Any]:
    points: dict[str, list[tuple[Cell, Record]]] = {}
    for cell, record in zip(cells, records, strict=True):
        points.setdefault(cell.name, []).append((cell, record))
    return {"points": list(map(_point, points.values()))}


def _point(seeds: Sequence[tuple[Cell, Record]]) -> dict[str, Any]:
    (cell, record), tested = seeds[0], [pd.DataFrame(each["tested"]) for _, each in seeds]
    cases = pd.concat(tested, keys=range(len(tested)), names=["seed", None]).reset_index("seed")
    return {
        "name": cell.name,
        "grid": dict(cell.point),
        "problem": cell.problem_name,
        "train_length": cell.probe.train_length,
        "weights": record["weights"],
        "block_weights": record["block_weights"],
        "seeds": [each.seed for each, _ in seeds],
        "seconds": [each["seconds"] for _, each in seeds],
        "spearman": list(map(_spearman, tested)),
        **{
            f"by_{by}": [{by: int(value), **_scores(group)} for value, group in cases.groupby(by)]
            for by in ("length", "difficulty")
        },
    }


def _scores(cases: pd.DataFrame) -> dict[str, Any]:
    return {
        "examples": len(cases),
        "accuracy": float(cases["solved"].mean()),
        "accuracy_by_seed": cases.groupby("seed")["solved"].mean().tolist(),
        "steps": float(cases["steps"].mean()),
        "written": float(cases["written"].mean()),
    }


def _spearman(cases: pd.DataFrame) -> float | None:
    """Of depth with difficulty at the greatest length alone: across lengths, a growing cap would earn it for free."""
    longest = cases[cases["length"] == cases["length"].max()]
    if min(longest["steps"].nunique(), longest["difficulty"].nunique()) < 2:
        return None
    return float(longest["steps"].corr(longest["difficulty"], method="spearman"))


def table(cells: Sequence[Cell], records: Sequence[Record]) -> bytes:
    """A CSV file with a row for each cell, length and difficulty."""
    frames = []
    means = {"accuracy": ("solved", "mean"), "steps": ("steps", "mean"), "written": ("written", "mean")}
    for cell, record in zip(cells, records, strict=True):
        groups = pd.DataFrame(record["tested"]).groupby(["length", "difficulty"])
        rows = groups.agg(examples=("solved", "size"), **means)
        own = {"name": defused(cell.name), "problem": defused(cell.problem_name), "seed": cell.seed}
        frames.append(pd.DataFrame(own | {"weights": record["weights"], **rows.reset_index().to_dict("list")}))
    text: str = pd.concat(frames).to_csv(index=False, lineterminator="\n", float_format="%.6g")
    return text.encode(errors="replace")
