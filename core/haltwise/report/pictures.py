"""Inputs with their targets, answers or depths: as pictures, and as a page that explains them."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from haltwise.data.datasets import source_of
from haltwise.inference.loaded import LoadedModel
from haltwise.outputs import check_output, write_outputs
from haltwise.report.exhibits import exhibit
from haltwise.report.style import as_image, render
from haltwise_runtime.errors import HaltwiseError, diverted_notices, encodable
from haltwise_runtime.examples import Example
from haltwise_runtime.policy import Outcome

_COLUMNS = 3
_SHEET_INCHES = (4.2, 3.2)
_SINGLE_INCHES = (10.0, 7.5)
MOST_INPUTS = 100


def save_picture(loaded: LoadedModel, shown: Sequence[tuple[Example, Mapping[str, Any]]], path: Path) -> None:
    """One input large, or several on a sheet, each under its answer. The modality and the task do the drawing."""
    columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    width, height = _SINGLE_INCHES if len(shown) == 1 else _SHEET_INCHES
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    with diverted_notices():
        for number, (example, answer) in enumerate(shown, start=1):
            axes = figure.add_subplot(rows, columns, number)
            loaded.modality.draw(source_of(example), axes)
            loaded.task.draw(encodable(answer), axes)
            name = encodable(Path(example.source).name if isinstance(example.source, os.PathLike) else example.where)
            axes.text(1.01, 0, name[-45:], transform=axes.transAxes, rotation=90, fontsize=7, parse_math=False)
    write_outputs({path: as_image(figure, dpi=110, bbox_inches="tight")})


def draw_answer(loaded: LoadedModel, example: Example, answer: Mapping[str, Any], folder: Path, number: int) -> Path:
    """The picture is named after the input's file, and is never an existing file, which might be that input."""
    stem = Path(example.source).stem if isinstance(example.source, os.PathLike) else f"input-{number}"
    path, copy = folder / f"{stem}.png", 1
    while path.exists():
        copy += 1
        path = folder / f"{stem}-{copy}.png"
    save_picture(loaded, [(example, {name: value for name, value in answer.items() if name != "input"})], path)
    return path


def check_explainable(path: Path, count: int) -> None:
    check_output(path, ".html")
    if count > MOST_INPUTS:
        raise HaltwiseError(
            f"a page explains up to {MOST_INPUTS} inputs, but there are {count:,}. See `haltwise trace`."
        )


def explain(loaded: LoadedModel, answered: Sequence[tuple[Example, Outcome]], cap: int, path: Path) -> None:
    exhibits = []
    for example, outcome in answered:
        item = loaded.read(source_of(example))
        exhibits.append(exhibit(loaded, example, item, outcome, kind="given"))
    write_outputs({path.expanduser(): render("explanation.html", exhibits=exhibits, cap=cap)})
