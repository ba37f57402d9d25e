"""Colours, layout and labels that all figures share."""

import io

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

# Okabe and Ito's palette, which is distinguishable under colour vision deficiency.
BLUE, RED, GREEN, ORANGE, PURPLE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7"
PALETTE = (BLUE, GREEN, ORANGE, RED, PURPLE)
TEXT_COLOUR = "#222222"


def create_panels(
    column_count: int = 1,
    row_count: int = 1,
    *,
    sharey: bool = False,
    size_inches: tuple[float, float] | None = None,
) -> tuple[Figure, list[Axes]]:
    """Creates a figure with a grid of axes.

    Args:
        column_count: Number of columns.
        row_count: Number of rows.
        sharey: Whether all axes have the same y limits.
        size_inches: Width and height of the figure; by default 5.4 by 3.9 for each panel.

    Returns:
        The figure, and its axes in row-major order.
    """
    figure = Figure(size_inches or (5.4 * column_count, 3.9 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False, sharey=sharey)
    return figure, list(panels.ravel())


def label_axes(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    """Sets the title and axis labels, and adds a grid and a legend of any labelled artists.

    No text is parsed as mathtext, because a user's label may contain a dollar sign.
    """
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)


def format_step_axis(axes: Axes) -> None:
    """Writes the x ticks with SI prefixes, such as 100k."""
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def render_figure(figure: Figure, file_format: str = "png") -> bytes:
    """Returns `figure` as the contents of a PNG file at 120 dots per inch, or a PDF or SVG file."""
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default Type 3 fonts.
        figure.savefig(buffer, format=file_format, dpi=120)
    return buffer.getvalue()
