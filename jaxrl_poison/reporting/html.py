"""Report records, and their rendering as one self-contained HTML file."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Section:
    """One section of a report: paragraphs, then an optional figure and an optional table.

    Attributes:
        title: Heading.
        paragraphs: Plain text.
        header: Column titles of the table.
        rows: Cells of the table. Without rows there is no table.
        text_columns: Number of leading columns that are aligned left.
        figure_name: Key of the section's figure in the `figures` of `render_html`.
        is_html_only: Whether the terminal version of the report omits the section.
        is_collapsed: Whether the table is hidden until the reader opens it.
        figure_description: The figure's alternative text. By default it refers to the table.
    """

    title: str
    paragraphs: Sequence[str]
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    text_columns: int = 0
    figure_name: str | None = None
    is_html_only: bool = False
    is_collapsed: bool = False
    figure_description: str = ""


@dataclass(frozen=True)
class Report:
    """The text and tables of a report.

    Attributes:
        title: Title of the page.
        headline: The main result, in one sentence.
        sections: The body.
        footer: Provenance of the report.
    """

    title: str
    headline: str
    sections: Sequence[Section]
    footer: str


def render_html(report: Report, figures: Mapping[str, Figure | bytes]) -> str:
    """Renders a report as an HTML page that loads no other resource.

    Args:
        report: The contents. All text is escaped.
        figures: By `Section.figure_name`: a figure, which is embedded as SVG, or a WebP file.

    Returns:
        The HTML document.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxrl_poison.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    images = {name: _encode_data_url(figure) for name, figure in figures.items()}
    return environment.get_template("report.html").render(report=report, images=images)


def _encode_data_url(figure: Figure | bytes) -> str:
    if isinstance(figure, bytes):
        return f"data:image/webp;base64,{base64.b64encode(figure).decode()}"
    import matplotlib

    buffer = io.BytesIO()
    # Labels remain text, so the browser's fonts render the scripts that matplotlib's fonts lack.
    svg_settings = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"})
    with svg_settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
