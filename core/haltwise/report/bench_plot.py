"""Quality against time: the line of fixed depths, and where each row lies beside it."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from haltwise.outputs import write_outputs
from haltwise.report.palette import BLUE, GREY, ORANGE

_MARKS = {
    "adaptive": ("D", BLUE),
    "confidence": ("^", "#009e73"),
    "shuffled": ("X", ORANGE),
    "trained fixed": ("s", "#000000"),
    "source": ("*", "#000000"),
    "unshared": ("v", "#cc79a7"),
}


def save_plot(reports: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    """A row of panels for each stream, and a column for each batch size."""
    sizes = list(next(iter(reports.values()))["by_steps"][0]["seconds"])
    figure = Figure(figsize=(4.6 * len(sizes) + 1.6, 3.6 * len(reports)), dpi=150, layout="constrained")
    panels = figure.subplots(len(reports), len(sizes), squeeze=False, sharey="row")
    for line, (stream, report) in zip(panels, reports.items(), strict=True):
        for axes, size in zip(line, sizes, strict=True):
            _draw(axes, report, size)
            axes.set_title(f"{stream}, batch {size}" if stream else f"Batch {size}", loc="left", fontweight="bold")
        line[0].set_ylabel(f"{report['metric']}, with its 95% interval", parse_math=False)
    legend = {
        label: handle for axes in panels.flat for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legend.values(), legend, loc="outside right upper", frameon=False)
    figure.savefig(picture := io.BytesIO(), format="png")
    write_outputs({path: picture.getvalue()})


def _draw(axes: Axes, report: Mapping[str, Any], size: str) -> None:
    scale, fixed = 1000 / report["examples"], report["by_steps"]
    times = [scale * each["seconds"][size] for each in fixed]
    values, lows, highs = ([each["interval"][key] for each in fixed] for key in ("value", "low", "high"))
    axes.fill_between(times, lows, highs, color=GREY, alpha=0.12, linewidth=0)
    axes.plot(times, values, "o-", color=GREY, label="fixed steps")
    for steps, place in enumerate(zip(times, values, strict=True), start=1):
        axes.annotate(str(steps), place, (4, 5), textcoords="offset points", color=GREY)
    for row in (
        row for row in report["rows"] if str(row["batch_size"]) == size and row["name"] in _MARKS and row["metrics"]
    ):
        (mark, colour), time, quality = _MARKS[row["name"]], scale * row["seconds"], row["interval"]
        axes.vlines(time, quality["low"], quality["high"], colour, linewidth=1)
        axes.plot(time, quality["value"], mark, color=colour, markersize=8, label=row["name"])
    axes.set_xlabel("ms for an input")
    axes.spines[["top", "right"]].set_visible(False)
