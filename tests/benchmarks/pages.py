"""Writes the pages that quote figures, from the stored results alone: python tests/benchmarks/pages.py"""

import json
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from haltwise.report.style import BLUE, GREY, as_image

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PAGES = ("docs/comparison.md",)


def stored():
    return {each.stem: json.loads(each.read_text()) for each in sorted(HERE.glob("results/*.json"))}


def with_interval(estimate, form=".3f"):
    return "{:{form}} ({:{form}} to {:{form}})".format(*map(estimate.get, ("value", "low", "high")), form=form)


def spread(values, form=".2f"):
    values = list(values)
    return " to ".join(dict.fromkeys(format(each, form) for each in (min(values), max(values))))


def pages(results):
    """The text of each, by its path."""
    options = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    loader = jinja2.FileSystemLoader(HERE / "templates")
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    templates.filters |= {"with_interval": with_interval, "spread": spread, "shown": format}
    return {page: templates.get_template(Path(page).name).render(results) for page in PAGES}


def comparison_chart(groups):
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


def write():
    for page, text in pages(results := stored()).items():
        (ROOT / page).write_text(text)
    (ROOT / "docs/comparison.png").write_bytes(as_image(comparison_chart(results["comparison"]["groups"])))


if __name__ == "__main__":
    write()
