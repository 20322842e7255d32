"""The charts of the pages, from stored results."""

from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from haltwise.report.style import BLUE, GREY, ORANGE


def speed_and_quality(races):
    figure = Figure(figsize=(8, 2.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color=GREY, linewidth=0.5)
    axes.axvline(1, color=GREY, linewidth=0.5)
    axes.plot(1, 0, "*", color=ORANGE, markersize=11, label="Each one's peer")
    for race, marker in zip(races, cycle("osD^v<P")):
        speed, rows = race["batched"]["against"]["peer"], race["rows"]
        sign, theirs = -100 if race["metric"] == "WER" else 100, rows["peer"]["quality"]["value"]
        gain = {key: sign * (each - theirs) for key, each in rows["halting"]["quality"].items()}
        axes.plot([speed["low"], speed["high"]], [gain["value"]] * 2, color=BLUE, alpha=0.35)
        axes.plot([speed["value"]] * 2, [gain["low"], gain["high"]], color=BLUE, alpha=0.35)
        axes.plot(speed["value"], gain["value"], marker, color=BLUE, label=race["label"])
    axes.set(
        xscale="log",
        xlabel="Speed against the peer. Bars: 95% intervals of our speed and quality",
        ylabel="Points of quality gained",
    )
    axes.set_xticks(ticks := (0.5, 1, 2, 4, 8), [f"{each:g}x" for each in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=9, loc="outside right center")
    return figure


def depths_and_savings(groups):
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    depths, savings = figure.subplots(1, 2, sharey=True)
    for row, group in enumerate(groups.values()):
        for side, marker, colour in (("on", "o", BLUE), ("off", "s", GREY)):
            steps = next(iter(group["regions"].values()))[side]
            value, low, high = (min(steps[key] / group["max_steps"], 1) for key in ("value", "low", "high"))
            depths.plot([low, high], [row, row], color=colour)
            depths.plot(value, row, marker, color=colour, label=None if row else f"{side} names, objects or speech")
        segments, inputs = group["saved_by_segments"], group["saved_by_inputs"]
        savings.barh(row, segments, 0.5, color=BLUE, label=None if row else "by segments")
        savings.barh(row, inputs, 0.5, segments, color=GREY, label=None if row else "by whole inputs")
    depths.set(title="Depth, as a share of the cap", yticks=range(len(groups)), yticklabels=list(groups))
    savings.set(title="Steps saved", ylim=(len(groups) - 0.5, -0.5))
    for axes in (depths, savings):
        axes.set_xlim(0, 1.03)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, ncols=2, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    return figure
