"""A report's figures as files for a paper: PNG, SVG and PDF, and their numbers as CSV."""

import base64
import io
import textwrap

import matplotlib
import numpy as np
import pandas as pd
import PIL.Image
from matplotlib.figure import Figure

from haltwise.report.charts import Chart
from haltwise.report.style import as_image, depth_colour, ink_on, shortened
from haltwise.report.tracefile import Exhibit, Panel, defused

_COLUMNS, _CHARACTER_INCHES, _LINE_INCHES = 48, 0.0836, 0.25


def for_print(stem: str, chart: Chart) -> dict[str, bytes]:
    """Beside its PNG. Publishers refuse the Type 3 fonts that a PDF would otherwise get."""
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        files = {f"{stem}.{format}": as_image(chart.figure, format) for format in ("svg", "pdf")}
    table = pd.DataFrame(chart.numbers).map(defused).to_csv(index=False, lineterminator="\n", float_format="%.6g")
    return files | {f"{stem}.csv": table.encode(errors="replace")}


def of_panel(exhibit: Exhibit, panel: Panel) -> Chart:
    """The page shows words as text; here they are drawn."""
    if panel.jpeg is None:
        return Chart(_words(panel), [{"text": text, "steps": steps} for text, steps in panel.words if steps])
    image = PIL.Image.open(io.BytesIO(base64.b64decode(panel.jpeg)), formats=["JPEG"])
    (figure := Figure(figsize=(image.width / 130, image.height / 130), dpi=130)).figimage(np.asarray(image))
    return Chart(figure, [{"input": exhibit.name, "mean_steps": exhibit.mean_steps}])


def _words(panel: Panel) -> Figure:
    cells, at = [], 0
    for index, (text, steps) in enumerate(panel.words):
        for piece in textwrap.wrap(shortened(text, 1500), _COLUMNS, drop_whitespace=False):
            at += -at % _COLUMNS if at % _COLUMNS + len(piece) > _COLUMNS else 0
            cells.append((*divmod(at, _COLUMNS), piece, steps, index in panel.marked))
            at += len(piece)
    lines = 1 + max((line for line, *_ in cells), default=0)
    figure = Figure(figsize=(_COLUMNS * _CHARACTER_INCHES + 0.2, _LINE_INCHES * lines + 0.1), dpi=150)
    for line, column, piece, steps, is_marked in cells:
        colour = depth_colour(steps) if steps else "#ffffff"
        plate = {"facecolor": colour, "linewidth": 0.8 * is_marked, "linestyle": "--", "pad": 0.5} if steps else None
        place = 0.1 + column * _CHARACTER_INCHES, _LINE_INCHES * (lines - line) - 0.13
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
    return figure
