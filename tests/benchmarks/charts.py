"""The charts of the pages, from stored results."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from haltwise.report.style import BLUE, GREY


def speed_and_quality(races):
    figure = Figure(figsize=(8, 3), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color=GREY, linewidth=0.5)
    axes.axvline(1, color=GREY, linewidth=0.5)
    points = [("Each peer", 1, 0, GREY)]
    for race in races:
        speed, (ours, theirs) = (
            race["batched"]["against"]["peer"],
            (race["rows"][e]["quality"] for e in ("halting", "peer")),
        )
        gain = (ours["value"] - theirs["value"]) * (-100 if race["metric"] == "WER" else 100)
        axes.plot([speed["low"], speed["high"]], [gain, gain], color=BLUE)
        points.append((race["label"], speed["value"], gain, BLUE))
    for label, speed, gain, colour in points:
        axes.plot(speed, gain, "o", color=colour)
        axes.annotate(label, (speed, gain), (4, 4 if gain >= 0 else -11), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="Speed against the peer", ylabel="Points of quality gained")
    axes.set_xticks(ticks := (0.5, 1, 2, 4, 8, 16), [f"{each:g}x" for each in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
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
