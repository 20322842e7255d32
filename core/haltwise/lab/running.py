"""Runs every cell of a probe that is not done yet."""

import json
import os
import random
from pathlib import Path
from typing import Any

from haltwise.config.layers import ConfigSource, Overrides, read_layers
from haltwise.deploy.devices import named_device
from haltwise.errors import HaltwiseError
from haltwise.extension.registry import Plugins, Registry
from haltwise.lab.cells import RECORD, read_record, run_cell
from haltwise.lab.plan import plan
from haltwise.lab.plot import draw
from haltwise.lab.results import summarise, table
from haltwise.outputs import check_writable, write_outputs
from haltwise.progress import say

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
        cell.problem.case(max(cell.probe.train_length, *cell.probe.lengths), random.Random(0))
    earlier = [None if overwrite else read_record(*each) for each in zip(cells, folders, strict=True)]

    records = []
    for number, (cell, its_folder, record) in enumerate(zip(cells, folders, earlier, strict=True), start=1):
        is_done = record is not None and "tested" in record
        say(f"Cell {number} of {len(cells)}: {cell.name}, seed {cell.seed}" + (", is done." if is_done else "."))
        records.append(
            record if record and is_done else run_cell(cell, its_folder, registry, place, is_begun=record is not None)
        )
    summary = summarise(cells, records)
    contents = (json.dumps(summary, indent=1).encode(), table(cells, records), draw(summary))
    write_outputs({folder / name: content for name, content in zip(_FILES, contents, strict=True)})

    from haltwise.training.tracking import Tracker

    tracker = Tracker(cells[0].layers.resolve().tracking, folder.absolute().name)
    with tracker.running():
        for name, content in zip(_FILES, contents, strict=True):
            tracker.log_content(content, name)
    say(f"Saved {', '.join(_FILES)} in {folder}")
    return summary
