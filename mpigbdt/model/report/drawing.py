"""The style and the helpers that the report's plots share."""

import io
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from mpigbdt.messages import escape_unprintable

BLUE = "#1f77b4"
GREY = "#8a96a3"
# The widths of a figure on the page, in inches.
THIRD_WIDTH = 3.65
HALF_WIDTH = 5.5
FULL_WIDTH = 11.2

_STYLE = {
    "text.parse_math": False,  # A name such as $x_$ is plain text.
    "svg.fonttype": "none",
    "svg.hashsalt": "mpigbdt",  # This makes the page reproducible.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


def use_report_style() -> Any:
    """Return a context manager that replaces the user's matplotlib settings with the report's."""
    return matplotlib.style.context(["default", _STYLE])


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure of `width` by `height` inches."""
    return Figure(figsize=(width, height), layout="constrained")


def create_plot(
    title: str, x_label: str = "", y_label: str = "", width: float = THIRD_WIDTH, height: float = 3.1
) -> tuple[Figure, Any]:
    """Return a figure of `width` by `height` inches, and its single labelled axes."""
    figure = create_figure(width, height)
    return figure, figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)


def format_label(text: str, max_length: int = 28) -> str:
    """Escape the unprintable characters of `text`, and truncate it to `max_length` characters."""
    text = escape_unprintable(text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def to_svg(figure: Figure) -> str:
    """Render `figure` as an inline <svg> element, without the XML prolog or metadata."""
    buffer = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(buffer, format="svg", dpi=150, metadata=metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]
