"""The report's charts. Each of a profile's returns `None` where there is nothing to show."""

import base64
import io
import textwrap
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from haltwise.report.findings import Contrast
from haltwise.report.profiles import Profile
from haltwise.report.statistics import Estimate, Numbers, mean
from haltwise.report.style import (
    BLUE,
    DEPTH_MAP,
    GREY,
    ORANGE,
    as_image,
    depth_colour,
    depth_histogram,
    ink_on,
    new_chart,
    shortened,
)
from haltwise.report.tracefile import Panel

_CLASSES_A_SIDE = 5
_STEPS = "mean steps"


def depth(profile: Profile) -> Figure:
    return depth_histogram(profile.shares, profile.most_steps, profile.name)


def quality(profile: Profile) -> Figure | None:
    if not (profile.details and profile.details.fixed):
        return None
    details = profile.details
    figure, axes = new_chart(profile.name, _STEPS, details.metric)
    lines = (
        ("fixed", details.fixed, "s--", GREY),
        ("shuffled", details.shuffled, "^:", ORANGE),
        ("adaptive", details.adaptive, "o-", BLUE),
    )
    for name, points, style, colour in (line for line in lines if line[1]):
        axes.plot(
            [each.mean_steps for each in points], [each.quality for each in points], style, color=colour, label=name
        )
    for own in filter(profile.uses, details.adaptive):
        axes.plot(own.mean_steps, own.quality, "o", markersize=13, fillstyle="none", color=BLUE, label="in use")
    _at_least(axes, 0.04)
    figure.legend(
        frameon=False, ncols=4, loc="outside lower center", columnspacing=0.8, handlelength=1.3, handletextpad=0.4
    )
    return figure


def errors(profile: Profile) -> Figure | None:
    if not profile.by_outcome:
        return None
    names = [f"{name} ({count:,})" for name, (count, _) in profile.by_outcome.items()]
    return _rows(profile.name, names, [each for _, each in profile.by_outcome.values()], profile.most_steps)


def shown_classes(profile: Profile) -> list[tuple[str, int, Estimate]]:
    """Deepest first. Of many, the deepest and the shallowest few."""
    ranked = profile.by_class[::-1]
    return ranked if len(ranked) <= 2 * _CLASSES_A_SIDE else ranked[:_CLASSES_A_SIDE] + ranked[-_CLASSES_A_SIDE:]


def classes(profile: Profile) -> Figure | None:
    shown = shown_classes(profile)
    names = [shortened(label, 22) for label, _, _ in shown]
    return _rows(profile.name, names, [each for _, _, each in shown], profile.most_steps) if shown else None


def length(profile: Profile) -> Figure | None:
    if len(profile.by_length) < 2:
        return None
    figure, axes = new_chart(profile.name, "tokens in the input", _STEPS)
    sizes, means = zip(*profile.by_length, strict=True)
    lows, highs = _bounds(means).clip(1, profile.most_steps)
    axes.fill_between(sizes, lows, highs, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(sizes, [each.value for each in means], "o-", color=BLUE)
    _at_least(axes, 0.5)
    return figure


def position(profile: Profile) -> Figure | None:
    means = profile.by_place
    if means is None or means.size < 2:
        return None
    if means.ndim == 2:
        figure, axes = new_chart(profile.name, "left to right", "top to bottom")
        least = float(np.nanmin(means))
        shown = axes.imshow(means, DEPTH_MAP, aspect="auto", vmin=least, vmax=max(np.nanmax(means), least + 0.5))
        figure.colorbar(shown, label=_STEPS)
        axes.set(xticks=[], yticks=[])
        return figure
    figure, axes = new_chart(profile.name, "place in the input", _STEPS)
    axes.plot((np.arange(len(means)) + 0.5) / len(means), means, "o-", color=BLUE)
    axes.set(xlim=(0, 1), xticks=[0, 0.5, 1], xticklabels=["start", "middle", "end"])
    _at_least(axes, 0.5)
    return figure


def noise(profile: Profile) -> Figure | None:
    if not (profile.details and (points := profile.details.noise)):
        return None
    figure, axes = new_chart(profile.name, f"added noise, and the {profile.details.metric} under it", _STEPS)
    levels = [each.setting for each in points]
    axes.plot(levels, [each.mean_steps for each in points], "o-", color=BLUE)
    axes.set_xticks(levels, [f"{each.setting:g}\n{each.quality:.2f}" for each in points])
    _at_least(axes, 0.5)
    return figure


OF_PROFILES: dict[str, Callable[[Profile], Figure | None]] = {
    each.__name__: each for each in (depth, quality, errors, classes, length, position, noise)
}


def means(profiles: Sequence[Profile]) -> Figure:
    names, cap = [shortened(each.name, 22) for each in profiles], max(each.most_steps for each in profiles)
    return _rows("Depth of an example", names, [mean(each.depths) for each in profiles], cap)


def differences(found: Sequence[Contrast]) -> Figure:
    names = [f"{shortened(each.deeper.name, 22)}\nless {shortened(each.shallower.name, 18)}" for each in found]
    figure = _rows("Differences", names, [each.steps for each in found], None)
    figure.axes[0].axvline(0, color=GREY, linewidth=1)
    return figure


def _rows(title: str, names: Sequence[str], values: Sequence[Estimate], cap: int | None) -> Figure:
    """Depths, from 1 to `cap`; or without a cap, differences between them."""
    lines = 1 + max(name.count("\n") for name in names)
    figure, axes = new_chart("", _STEPS if cap else "steps", "", height=1.0 + len(names) * (0.1 + 0.17 * lines))
    figure.suptitle(shortened(title, 38), x=0.02, ha="left", fontsize=11, fontweight="bold", parse_math=False)
    lows, highs = _bounds(values).clip(1, cap) if cap else _bounds(values)
    axes.hlines(range(len(names)), lows, highs, color=BLUE, linewidth=2)
    axes.plot([each.value for each in values], range(len(names)), "o", color=BLUE)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    if cap:
        axes.set_xlim(0.95, min(cap, max(highs.max() + 0.1, 1.5)) + 0.05)
    return figure


def _bounds(estimates: Sequence[Estimate]) -> Numbers:
    return np.array([(each.low, each.high) for each in estimates]).T


def _at_least(axes: Axes, span: float) -> None:
    """A scale that is not fitted to a tiny range, where it would make noise look like a trend."""
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, (low + high - span) / 2), max(high, (low + high + span) / 2))


def panel_png(panel: Panel, cap: int) -> bytes:
    """The page shows words as text; here they are drawn."""
    if panel.jpeg is not None:
        PIL.Image.open(io.BytesIO(base64.b64decode(panel.jpeg)), formats=["JPEG"]).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()
    cells, columns, at = [], 48, 0
    for text, steps in panel.words:
        for piece in textwrap.wrap(shortened(text, 1500), columns, drop_whitespace=False):
            at += -at % columns if at % columns + len(piece) > columns else 0
            cells.append((*divmod(at, columns), piece, steps))
            at += len(piece)
    lines = 1 + max((line for line, *_ in cells), default=0)
    figure = Figure(figsize=(columns * 0.0836 + 0.2, 0.25 * lines + 0.1), dpi=150)
    for line, column, piece, steps in cells:
        colour = depth_colour(steps, cap) if steps else "#ffffff"
        plate = {"facecolor": colour, "linewidth": 0, "pad": 0.5} if steps else None
        place = 0.1 + column * 0.0836, 0.25 * (lines - line) - 0.13
        figure.text(
            *place,
            piece,
            transform=figure.dpi_scale_trans,
            family="monospace",
            fontsize=10,
            color=ink_on(colour),
            bbox=plate,
            parse_math=False,
        )
    return as_image(figure)
