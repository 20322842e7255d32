"""Writes the pages that quote figures, from the stored results alone: python tests/benchmarks/pages.py"""

import json
from pathlib import Path

import charts
import jinja2
from races import tables

from haltwise.report.style import as_image

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PAGES = ("README.md", "docs/results.md", "docs/costs.md", "docs/comparison.md")


def stored():
    return {each.stem: json.loads(each.read_text()) for each in sorted(HERE.glob("results/*.json"))}


def with_interval(estimate, form=".3f", unit=""):
    """Empty for what was not measured."""
    if not estimate:
        return ""
    value = f"{estimate['value']:{form}}{unit}"
    return f"{value} ({estimate['low']:{form}} to {estimate['high']:{form}})" if "low" in estimate else value


def times(estimate):
    return f"{estimate['value']:.2f}x" if estimate else ""


def spread(values, form=".2f"):
    values = list(values)
    return " to ".join(dict.fromkeys(format(each, form) for each in (min(values), max(values))))


def pages(results):
    """The text of each, by its path."""
    options = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    loader = jinja2.FileSystemLoader(HERE / "templates")
    templates = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    templates.filters |= {"with_interval": with_interval, "times": times, "spread": spread, "shown": format}
    given = (
        results | tables(results) | {"machines": [e["machine"] for e in results.values() if not e["machine"]["gpu"]]}
    )
    return {page: templates.get_template(Path(page).name).render(given) for page in PAGES}


def write():
    for page, text in pages(results := stored()).items():
        (ROOT / page).write_text(text)
    (ROOT / "docs/peers.png").write_bytes(as_image(charts.speed_and_quality(tables(results)["beside_peers"])))
    (ROOT / "docs/comparison.png").write_bytes(as_image(charts.depths_and_savings(results["comparison"]["groups"])))


if __name__ == "__main__":
    write()
