"""How every page and chart looks. Colour-blind readers can tell the colours apart, and pages escape all text."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_hex, to_rgb
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#555555"  # Okabe and Ito's. Lines also differ in marker and dash.
DEPTH_MAP = "viridis_r"  # It darkens steadily, so it also reads in grey.
DEPTH_SCALE = LogNorm(1, 24, clip=True)  # It knows no cap, so that a step has one colour in every model.


def depth_colour(depth: float) -> str:
    return to_hex(colormaps[DEPTH_MAP](float(DEPTH_SCALE(depth))))


def ink_on(colour: str) -> str:
    """Black or white, whichever stands out more."""
    red, green, blue = (channel**2.2 for channel in to_rgb(colour))
    return "#000000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.18 else "#ffffff"


def new_chart(title: str, xlabel: str, ylabel: str, *, height: float = 2.9) -> tuple[Figure, Axes]:
    """Small, so that its text stays legible at a phone's width."""
    figure = Figure(figsize=(4.0, height), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.set_title(shortened(title, 38), loc="left", fontsize=11, fontweight="bold", parse_math=False)
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def as_image(figure: Figure, format: str = "png", **options: Any) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # A script that no installed font has.
        figure.savefig(image := io.BytesIO(), format=format, **options)
    return image.getvalue()


def shortened(text: str, length: int) -> str:
    text = "".join(char if char.isprintable() else " " for char in text[: length + 1])
    return text if len(text) <= length else f"{text[: length - 1]}…"


def depth_histogram(shares: Sequence[float], cap: int, title: str = "Depth on validation") -> Figure:
    """The share of tokens that stopped at each step, and the share that took it."""
    figure, axes = new_chart(title, "step", "share of tokens")
    steps, stopped = range(1, cap + 1), _up_to(cap, shares)
    axes.bar(steps, stopped, color=[depth_colour(step) for step in steps], edgecolor=GREY, label="stopped there")
    axes.plot(steps, [sum(stopped[step - 1 :]) for step in steps], "o-", color=ORANGE, label="still running")
    axes.set(ylim=(0, 1.22), yticks=[0, 0.25, 0.5, 0.75, 1], yticklabels=["0", "25%", "50%", "75%", "100%"])
    axes.set_xticks(steps[:: 1 + cap // 13])
    axes.legend(frameon=False, ncols=2, loc="upper right", borderaxespad=0, columnspacing=1)
    return figure


def depths_in_training(history: Mapping[int, Sequence[float]], cap: int) -> Figure:
    figure, axes = new_chart("Depth on validation", "update", "share of tokens")
    depths, rows = range(1, cap + 1), [_up_to(cap, shares) for shares in history.values()]
    bands, colours = zip(rows[0], *rows, strict=True), [depth_colour(depth) for depth in depths]
    axes.stackplot([0, *history], *bands, colors=colours, labels=list(map(str, depths)), step="pre")
    figure.legend(title="steps", loc="outside right upper", frameon=False, ncols=1 + cap // 11)
    return figure


def _up_to(cap: int, shares: Sequence[float]) -> list[float]:
    """Those of further passes count with the cap's."""
    return [*shares[: cap - 1], *[0.0] * (cap - 1 - len(shares)), sum(shares[cap - 1 :])]


def render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("haltwise.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["tint"] = _tint
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(template).render(values).encode(errors="replace")


def _tint(depth: int) -> str:
    colour = depth_colour(depth)
    return f"background:{colour};color:{ink_on(colour)}"
