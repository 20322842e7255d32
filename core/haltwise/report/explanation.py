"""A page that shows the depth over a few inputs."""

from collections.abc import Sequence
from pathlib import Path

from haltwise.analysis.exhibits import exhibit
from haltwise.data.datasets import source_of
from haltwise.data.examples import Example
from haltwise.data.store import read_input
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.depths import Outcome
from haltwise.errors import HaltwiseError
from haltwise.outputs import check_output, write_outputs
from haltwise.report.page import render

MOST_INPUTS = 100


def check_explainable(path: Path, count: int) -> None:
    check_output(path, ".html")
    if count > MOST_INPUTS:
        raise HaltwiseError(
            f"a page explains up to {MOST_INPUTS} inputs, but there are {count:,}. See `haltwise trace`."
        )


def explain(bundle: Bundle, answered: Sequence[tuple[Example, Outcome]], cap: int, path: Path) -> None:
    exhibits = [
        exhibit(
            bundle, example, read_input(bundle.modality, bundle.task, source_of(example)), outcome, cap, kind="given"
        )
        for example, outcome in answered
    ]
    write_outputs({path.expanduser(): render("explanation.html", exhibits=exhibits, cap=cap)})
