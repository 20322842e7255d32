"""A probe's picture: a row of panels for each problem, and a line for each point of the grid."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from haltwise.report.palette import BLUE, GREY, ORANGE, shortened

_COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#000000", "#e69f00", "#56b4e9")
_PANELS = [(by, shown) for by in ("length", "difficulty") for shown in ("accuracy", "steps")]


def draw(summary: Mapping[str, Any]) -> bytes:
    problems = list(dict.fromkeys(each["problem"] for each in summary["points"]))
    figure = Figure(figsize=(14, 3.1 * len(problems)), dpi=110, layout="constrained")
    for row, problem in zip(figure.subplots(len(problems), len(_PANELS), squeeze=False), problems, strict=True):
        points = [each for each in summary["points"] if each["problem"] == problem]
        for axes, (by, shown) in zip(row, _PANELS, strict=True):
            _panel(axes, points, by, shown)
        row[0].set_title(f"{problem} (grey: trained lengths)", loc="left", fontweight="bold", parse_math=False)
        names = [shortened(each["name"], 40) for each in points]
        legend = row[-1].legend(row[-1].lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        legend.set_in_layout(len(points) <= 12)
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight", bbox_extra_artists=_legends(figure))
    return picture.getvalue()


def _legends(figure: Figure) -> list[Any]:
    return [*figure.axes, *filter(None, (each.get_legend() for each in figure.axes))]


def _panel(axes: Axes, points: Sequence[Mapping[str, Any]], by: str, shown: str) -> None:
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
