"""The report's charts, each with its numbers. Those of one kind share their axes.

Each of a profile's returns `None` where there is nothing to show.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from haltwise.report.findings import Contrast
from haltwise.report.profiles import Profile
from haltwise.report.statistics import Estimate, Numbers
from haltwise.report.style import BLUE, DEPTH_MAP, DEPTH_SCALE, GREY, ORANGE, depth_histogram, new_chart, shortened

_CLASSES_A_SIDE, _REGIONS = 5, 8
_STEPS, _SHARE = "mean steps", "share of the cap"
_STYLES = (("o", BLUE), ("s", GREY), ("^", ORANGE))
_Curve = Sequence[tuple[float, Estimate]]
_Everyone = Sequence[Profile]


class Chart(NamedTuple):
    figure: Figure
    numbers: list[dict[str, Any]]


def depth(profile: Profile, everyone: _Everyone) -> Chart:
    numbers = [{"step": step, "share_of_tokens": each} for step, each in enumerate(profile.shares, start=1)]
    return Chart(depth_histogram(profile.shares, _deepest(everyone), profile.name), numbers)


def quality(profile: Profile, everyone: _Everyone) -> Chart | None:
    if not (curves := _qualities(profile)) or not profile.details:
        return None
    figure = _curves(profile.name, _SHARE, metric := profile.details.metric, curves)
    axes = figure.axes[0]
    for own in filter(profile.uses, profile.details.adaptive):
        axes.plot(own.mean_steps / profile.cap, own.quality, "o", ms=13, fillstyle="none", color=BLUE, label="in use")
    alike = [each for each in everyone if each.details and each.details.metric == metric]
    values = [point.value for each in alike for curve in _qualities(each).values() for _, point in curve]
    margin = 0.02 + 0.1 * (max(values) - min(values))  # A scale that fitted a tiny range would make noise a trend.
    axes.set(
        xlim=(0, 1.04 * max(1, *(x for x, _ in curves["fixed"]))), ylim=(min(values) - margin, max(values) + margin)
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure)
    points = (point for kind in curves for point in getattr(profile.details, kind))
    rows = zip(_numbers(curves, "share_of_cap"), points, strict=True)
    return Chart(
        figure, [row | {"metric": metric, "setting": None if profile.members else point.setting} for row, point in rows]
    )


def _qualities(profile: Profile) -> dict[str, _Curve]:
    kinds = ("adaptive", "fixed", "shuffled") if profile.details and profile.details.fixed else ()
    return {
        kind: [
            (each.mean_steps / profile.cap, Estimate(*each.bounded("quality")))
            for each in getattr(profile.details, kind)
        ]
        for kind in kinds
    }


def regions(profile: Profile, everyone: _Everyone) -> Chart | None:
    shown = dict(list(profile.by_region.items())[:_REGIONS])
    series = {"on": [each.on for each in shown.values()], "off": [each.off for each in shown.values()]}
    if not shown:
        return None
    figure, numbers = _rows(profile.name, _STEPS, list(shown), series, (1, _deepest(everyone)))
    leads = [{"name": kind, "series": "difference", **asdict(each.difference)} for kind, each in shown.items()]
    return Chart(figure, numbers + leads)


def errors(profile: Profile, everyone: _Everyone) -> Chart | None:
    return _counted(profile, {f"{key} ({each[0]:,})": each for key, each in profile.by_outcome.items()}, everyone)


def shown_classes(profile: Profile) -> dict[str, tuple[int, Estimate]]:
    """Deepest first. Of many, the deepest and the shallowest few."""
    ranked = list(profile.by_class.items())[::-1]
    return dict(ranked[:_CLASSES_A_SIDE] + ranked[-_CLASSES_A_SIDE:])


def classes(profile: Profile, everyone: _Everyone) -> Chart | None:
    return _counted(profile, shown_classes(profile), everyone)


def _counted(profile: Profile, rows: Mapping[str, tuple[int, Estimate]], everyone: _Everyone) -> Chart | None:
    series = {"steps": [each for _, each in rows.values()]}
    return _rows(profile.name, _STEPS, list(rows), series, (1, _deepest(everyone))) if rows else None


def length(profile: Profile, everyone: _Everyone) -> Chart | None:
    return _depths(profile, "tokens in the input", "tokens", profile.by_length, everyone)


def position(profile: Profile, everyone: _Everyone) -> Chart | None:
    shape, cells = profile.place_shape, {cell: each for cell, (_, each) in profile.by_place.items()}
    if len(shape) < 2 or len(cells) < 2:
        curve = [((cell + 0.5) / shape[0], each) for cell, each in cells.items()]
        if chart := _depths(profile, "place in the input", "place", curve, everyone):
            chart.figure.axes[0].set(xlim=(0, 1), xticks=[0, 0.5, 1], xticklabels=["start", "middle", "end"])
        return chart
    means = np.full(shape, np.nan)
    means.flat[list(cells)] = [each.value for each in cells.values()]
    figure, axes = new_chart(profile.name, "left to right", "top to bottom")
    cap = max(2, _deepest(everyone))
    ticks = range(1, cap + 1, 1 + cap // 9)
    bar = figure.colorbar(
        axes.imshow(means, DEPTH_MAP, DEPTH_SCALE, aspect="auto"), label=_STEPS, format="%d", ticks=ticks
    )
    bar.ax.set_ylim(1, cap)
    bar.minorticks_off()
    axes.set(xticks=[], yticks=[])
    return Chart(figure, [{"row": n // shape[1], "column": n % shape[1], **asdict(each)} for n, each in cells.items()])


def noise(profile: Profile, everyone: _Everyone) -> Chart | None:
    points, metric = (profile.details.noise, profile.details.metric) if profile.details else ([], "")
    curve = [(each.setting, Estimate(*each.bounded("mean_steps"))) for each in points]
    if chart := _depths(profile, f"added noise, and the {metric} under it", "noise", curve, everyone):
        chart.figure.axes[0].set_xticks([x for x, _ in curve], [f"{e.setting:g}\n{e.quality:.2f}" for e in points])
        for row, point in zip(chart.numbers, points, strict=True):
            row["quality"] = point.quality
    return chart


OF_PROFILES: dict[str, Callable[[Profile, _Everyone], Chart | None]] = {
    each.__name__: each for each in (depth, quality, regions, errors, classes, length, position, noise)
}


def overview(everyone: _Everyone, contrasts: Sequence[Contrast]) -> dict[str, Chart]:
    """The charts that have a row for each profile, or for each pair."""
    names, marked = [each.name for each in everyone], [each for each in everyone if each.by_region]
    savings = {
        "segments": [e.saved_by_segments for e in everyone],
        "whole inputs": [e.saved_by_inputs for e in everyone],
    }
    found = {
        "means": _rows("Depth", _SHARE, names, {"share": [each.share_of_cap.estimate() for each in everyone]}, (0, 1)),
        "savings": _rows("What saves the steps", "share of full depth's steps", names, savings, (0, 1)),
    }
    if marked:
        firsts = [(each.cap, next(iter(each.by_region.values()))) for each in marked]
        series = {side: [getattr(row, side).times(1 / cap) for cap, row in firsts] for side in ("on", "off")}
        kinds = [f"{each.name}\n{next(iter(each.by_region))}" for each in marked]
        found["regions"] = _rows("Depth on regions", _SHARE, kinds, series, (0, 1))
    if contrasts:
        pairs = [f"{each.deeper.name}\nless {each.shallower.name}" for each in contrasts]
        has_one_cap = all(each.has_one_cap for each in contrasts)
        unit, gaps = "steps" if has_one_cap else _SHARE, [e.steps if has_one_cap else e.share_of_cap for e in contrasts]
        found["differences"] = _rows("Differences", unit, pairs, {unit: gaps}, None)
    return found


def _deepest(everyone: _Everyone) -> int:
    return max(each.most_steps for each in everyone)


def _depths(profile: Profile, xlabel: str, column: str, curve: _Curve, everyone: _Everyone) -> Chart | None:
    if len(curve) < 2:
        return None
    figure = _curves(profile.name, xlabel, _STEPS, {"steps": curve})
    figure.axes[0].set_ylim(0.9, _deepest(everyone) + 0.1)
    return Chart(figure, _numbers({"steps": curve}, column))


def _curves(title: str, xlabel: str, ylabel: str, curves: Mapping[str, _Curve]) -> Figure:
    figure, axes = new_chart(title, xlabel, ylabel)
    for (name, curve), (marker, colour), dashes in zip(curves.items(), _STYLES, ("-", "--", ":"), strict=False):
        if curve:
            places, estimates = zip(*curve, strict=True)
            axes.fill_between(places, *_bounds(estimates), color=colour, alpha=0.15, linewidth=0)
            axes.plot(places, [each.value for each in estimates], marker + dashes, color=colour, label=name)
    return figure


def _numbers(curves: Mapping[str, _Curve], column: str) -> list[dict[str, Any]]:
    return [{"curve": name, column: x, **asdict(each)} for name, curve in curves.items() for x, each in curve]


def _rows(
    title: str,
    xlabel: str,
    names: Sequence[str],
    series: Mapping[str, Sequence[Estimate]],
    span: tuple[int, int] | None,
) -> Chart:
    """Without a `span`, differences."""
    labels = ["\n".join(shortened(line, 23) for line in each.split("\n", 1)) for each in names]
    lines = max(len(series), 1 + max(each.count("\n") for each in labels))
    figure, axes = new_chart("", xlabel, "", height=0.75 + 0.25 * len(series) + len(names) * (0.1 + 0.17 * lines))
    figure.suptitle(shortened(title, 38), x=0.02, ha="left", fontsize=11, fontweight="bold", parse_math=False)
    for number, ((name, values), (marker, colour)) in enumerate(zip(series.items(), _STYLES, strict=False)):
        places = np.arange(len(names)) + 0.3 * (number - (len(series) - 1) / 2)
        axes.hlines(places, *_bounds(values), color=colour, linewidth=2)
        axes.plot([each.value for each in values], places, marker, color=colour, label=name, markersize=5)
    axes.set_yticks(range(len(names)), labels, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    _span(axes, span, [each.value for values in series.values() for each in values])
    if len(series) > 1:
        _legend(figure)
    rows = ((name, key, each) for key, values in series.items() for name, each in zip(names, values, strict=True))
    return Chart(figure, [{"name": name.replace("\n", " "), "series": key, **asdict(each)} for name, key, each in rows])


def _span(axes: Axes, span: tuple[int, int] | None, values: Sequence[float]) -> None:
    if span is None:
        axes.axvline(0, color=GREY, linewidth=1)
        return
    low, high = min(span[0], *values), max(span[1], *values)  # A second pass may cost more than full depth.
    axes.set_xlim(low - 0.03 * (high - low or 1), high + 0.03 * (high - low or 1))
    if span == (0, 1):
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _legend(figure: Figure) -> None:
    figure.legend(
        frameon=False, ncols=4, loc="outside lower center", columnspacing=0.8, handlelength=1.3, handletextpad=0.4
    )


def _bounds(estimates: Sequence[Estimate]) -> Numbers:
    return np.array([(each.low, each.high) for each in estimates]).T
