"""The pictures of `bench` and of `probe`."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from haltwise.outputs import write_outputs
from haltwise.report.style import BLUE, GREY, ORANGE, as_image, shortened

_MARKS = {
    "adaptive": ("D", BLUE),
    "confidence": ("^", "#009e73"),
    "shuffled": ("X", ORANGE),
    "trained fixed": ("s", "#000000"),
    "source": ("*", "#000000"),
    "unshared": ("v", "#cc79a7"),
}
_COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#000000", "#e69f00", "#56b4e9")
_PANELS = [(by, shown) for by in ("length", "difficulty") for shown in ("accuracy", "steps")]


def save_plot(reports: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    """A row of panels for each stream, and a column for each batch size."""
    sizes = list(next(iter(reports.values()))["by_steps"][0]["seconds"])
    figure = Figure(figsize=(4.6 * len(sizes) + 1.6, 3.6 * len(reports)), dpi=150, layout="constrained")
    panels = figure.subplots(len(reports), len(sizes), squeeze=False, sharey="row")
    for line, (stream, report) in zip(panels, reports.items(), strict=True):
        for axes, size in zip(line, sizes, strict=True):
            _bench_panel(axes, report, size)
            axes.set_title(f"{stream}, batch {size}" if stream else f"Batch {size}", loc="left", fontweight="bold")
        line[0].set_ylabel(f"{report['metric']}, with its 95% interval", parse_math=False)
    legend = {
        label: handle for axes in panels.flat for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legend.values(), legend, loc="outside right upper", frameon=False)
    write_outputs({path: as_image(figure)})


def _bench_panel(axes: Axes, report: Mapping[str, Any], size: str) -> None:
    scale, fixed = 1000 / report["examples"], report["by_steps"]
    times = [scale * each["seconds"][size] for each in fixed]
    values, lows, highs = ([each["interval"][key] for each in fixed] for key in ("value", "low", "high"))
    axes.fill_between(times, lows, highs, color=GREY, alpha=0.12, linewidth=0)
    axes.plot(times, values, "o-", color=GREY, label="fixed steps")
    for each, time, value in zip(fixed, times, values, strict=True):
        axes.annotate(str(each["steps"]), (time, value), (4, 5), textcoords="offset points", color=GREY)
    scored = (row for row in report["rows"] if row["metrics"] and row["name"] in _MARKS)
    for row in (row for row in scored if str(row["batch_size"]) == size):
        (mark, colour), time, quality = _MARKS[row["name"]], scale * row["seconds"], row["interval"]
        axes.vlines(time, quality["low"], quality["high"], colour, linewidth=1)
        axes.plot(time, quality["value"], mark, color=colour, markersize=8, label=row["name"])
    axes.set_xlabel("ms for an input")
    axes.spines[["top", "right"]].set_visible(False)


def probe_png(summary: Mapping[str, Any]) -> bytes:
    problems = list(dict.fromkeys(each["problem"] for each in summary["points"]))
    figure = Figure(figsize=(14, 3.1 * len(problems)), dpi=110, layout="constrained")
    for row, problem in zip(figure.subplots(len(problems), len(_PANELS), squeeze=False), problems, strict=True):
        points = [each for each in summary["points"] if each["problem"] == problem]
        for axes, (by, shown) in zip(row, _PANELS, strict=True):
            _probe_panel(axes, points, by, shown)
        row[0].set_title(f"{problem} (grey: trained lengths)", loc="left", fontweight="bold", parse_math=False)
        names = [shortened(each["name"], 40) for each in points]
        legend = row[-1].legend(row[-1].lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        legend.set_in_layout(len(points) <= 12)
        for text in legend.get_texts():
            text.set_parse_math(False)
    legends = filter(None, (each.get_legend() for each in figure.axes))
    return as_image(figure, bbox_inches="tight", bbox_extra_artists=[*figure.axes, *legends])


def _probe_panel(axes: Axes, points: Sequence[Mapping[str, Any]], by: str, shown: str) -> None:
    """The band spans the seeds."""
    for point, colour, mark in zip(points, cycle(_COLOURS), cycle("osD^vP"), strict=False):
        rows = point[f"by_{by}"]
        places = [each[by] for each in rows]
        axes.plot(places, [each[shown] for each in rows], marker=mark, markersize=4, color=colour)
        if shown == "accuracy":
            low, high = ([end(each["accuracy_by_seed"]) for each in rows] for end in (min, max))
            axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
    if by == "length":
        axes.axvspan(0, max(each["train_length"] for each in points), color=GREY, alpha=0.08, linewidth=0)
    axes.set(xlabel=by, ylabel=shown, ylim=(-0.03, 1.03) if shown == "accuracy" else (0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
