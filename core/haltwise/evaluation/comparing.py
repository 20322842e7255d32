"""`compare`: one page on where models spend their steps, as they are or at matched compute."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from haltwise.outputs import check_output
from haltwise.report.comparison import write_report
from haltwise.report.sources import Sources, read_profiles, without_seed
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import located

if TYPE_CHECKING:  # These bring torch, whose import takes seconds that traces have no need of.
    import pandas as pd

    from haltwise.data.discovery import DataSource
    from haltwise.registry.registry import Plugins


def compare(
    sources: Sources,
    out: str | os.PathLike[str],
    *,
    figures: str | os.PathLike[str] | None = None,
    track: bool = True,
    tracking_uri: str | None = None,
    data: "DataSource | None" = None,
    budget: float | None = None,
    max_drop: float | None = None,
    split: str | None = None,
    regions: str | os.PathLike[str] | None = None,
    benchmarks: Mapping[str, Mapping[str, Any]] | None = None,
    device: str | None = None,
    plugins: "Plugins" = (),
) -> dict[str, Any]:
    """Write the report to the HTML file `out`, and return what `haltwise compare --json` prints.

    A source is a trace, as a CSV file or a DataFrame, or a model, its folder or its MLflow run's id or name, which
    stand for its validation trace. A dict names them. `figures` is a folder for each figure and its numbers.
    With `data`, or a dict of it by source, each model is traced on that, under the other options of `trace`.
    `benchmarks` names results of `bench`, with whose times and verdicts the page then opens.
    """
    path, options = (
        check_output(out, ".html"),
        {"budget": budget, "max_drop": max_drop, "split": split, "regions": regions},
    )
    given = {name: value for name, value in options.items() if value is not None}
    if given and data is None:
        flag = f"--{next(iter(given)).replace('_', '-')}"
        raise HaltwiseError(
            f"{flag} runs the models again, so it needs --data. For a trace, give it to `haltwise trace`."
        )
    if not all(isinstance(each, Mapping) and "verdict" in each for each in (benchmarks or {}).values()):
        raise HaltwiseError("`benchmarks` must give each name what `bench` returned for one model, or for one stream.")
    retrace = None if data is None else partial(_retrace, data, given, {"device": device, "plugins": plugins})
    return write_report(read_profiles(sources, tracking_uri, retrace), path, figures, track, tracking_uri, benchmarks)


def _retrace(
    data: "DataSource", options: Mapping[str, Any], loading: Mapping[str, Any], name: str, source: Any
) -> "pd.DataFrame":
    from haltwise.data.splitnames import SPLIT_NAMES
    from haltwise.evaluation.regions import ForOtherData
    from haltwise.evaluation.tracing import trace
    from haltwise.inference.predictor import Model, load

    with located(name):
        model = source if isinstance(source, Model) else load(source, **loading)
        if isinstance(data, Mapping):
            own = next((each for each in (name, without_seed(name)) if each in data), None)
            are_paths = all(isinstance(each, str | os.PathLike) for each in data.values())
            if own is None and are_paths and data.keys().isdisjoint([*SPLIT_NAMES, *model.streams]):
                raise HaltwiseError(f"there is no data for it. Add --data {without_seed(name)}=PATH.")
            data = data if own is None else data[own]
        try:
            return trace(model, data, **options)
        except ForOtherData as error:
            notice(f"{name} keeps its task's own regions. {error}")
            return trace(model, data, **{key: each for key, each in options.items() if key != "regions"})
