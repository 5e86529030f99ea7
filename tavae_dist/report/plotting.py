"""Rendering of a grid of subplots as one figure in the report's style."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes

from tavae_dist.report.document import Figure

DrawSubplot = Callable[[Axes], None]

_MAX_COLUMN_COUNT = 4
_RC_PARAMS: Any = {
    "text.parse_math": False,  # labels contain user text, in which $ must not start math mode
    "svg.fonttype": "none",
    "svg.hashsalt": "tavae",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
}


def render_figure(
    title: str,
    note: str,
    subplots: Sequence[DrawSubplot],
    subplot_size: tuple[float, float] = (2.9, 2.3),
) -> Iterator[Figure]:
    """Yield one figure with `subplots` and a shared legend, or nothing if `subplots` is empty.

    `subplot_size` is the width and height of each subplot in inches.
    """
    if not subplots:
        return
    column_count = min(len(subplots), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(subplots) / column_count)
    width, height = subplot_size
    svg, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # Missing glyphs affect only the PDF. A browser renders the SVG's text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        figure = matplotlib.figure.Figure((column_count * width, row_count * height))
        for position, draw_subplot in enumerate(subplots, 1):
            draw_subplot(figure.add_subplot(row_count, column_count, position))
        figure.tight_layout()
        _add_legend(figure, max(2, column_count))
        bbox = figure.get_tightbbox().padded(0.1)
        figure.savefig(svg, format="svg", bbox_inches=bbox, metadata={"Date": None})
        figure.savefig(pdf, format="pdf", bbox_inches=bbox, metadata={"CreationDate": None})
    yield Figure(title, note, svg.getvalue(), pdf.getvalue())


def _add_legend(figure: matplotlib.figure.Figure, column_count: int) -> None:
    """Add a legend below the subplots, with one entry per distinct line label."""
    lines_by_label = {
        textwrap.fill(label, 60): line
        for axes in figure.axes
        for line in axes.get_lines()
        # Matplotlib gives an unlabeled line a label that starts with an underscore.
        if not (label := str(line.get_label())).startswith("_")
    }
    if lines_by_label:
        figure.legend(
            list(lines_by_label.values()),
            list(lines_by_label),
            ncols=column_count,
            frameon=False,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
        )
