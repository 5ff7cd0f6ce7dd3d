"""A figure as SVG, PNG or PDF: the same bytes on every call. Matplotlib is imported only here."""

from __future__ import annotations

import functools
import io
import textwrap
import warnings
from typing import Any

from fedcomp.analytics.report.document import Figure, legible

DOTS_PER_INCH = 300
INK, GREY, FAINT, BLUE = "#1c2430", "#535e6d", "#e3e7ec", "#0072b2"

# Each format, with the properties that would hold a date or a version.
FORMATS = {
    "svg": ("Date", "Creator", "Format", "Type"),
    "png": ("Software",),
    "pdf": ("CreationDate", "Creator", "Producer"),
}
_STYLE = {
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "text.parse_math": False,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "legend.frameon": False,
    # Text stays text, which a journal can edit.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "fedcomp",
}
_MARK_STYLE = {"color": "#b3261e", "alpha": 0.4, "weight": "bold", "ha": "center", "va": "center"}


def wrapped(text: str, letters: int) -> str:
    """Users' text, for a label in a figure."""
    return textwrap.fill(legible(text), letters, break_on_hyphens=False)


def _drawn(figure: Figure) -> Any:
    import matplotlib.figure

    canvas = matplotlib.figure.Figure(figure.size, DOTS_PER_INCH)
    axes = canvas.add_axes((0, 0, 1, 1))
    figure.draw(axes)
    if figure.mark:
        canvas.text(0.5, 0.5, figure.mark, _MARK_STYLE, size=9 if figure.size[0] < 3 else 13)
    return canvas


@functools.lru_cache(128)
def picture(figure: Figure, kind: str) -> bytes:
    """`kind` is one of FORMATS."""
    import matplotlib.style

    # Of the user's own settings, only fonts are kept, for the letters that ours lacks.
    fonts = list(dict.fromkeys(["sans-serif", *matplotlib.rcParams["font.family"]]))
    file, metadata = io.BytesIO(), dict.fromkeys(FORMATS[kind])
    with (
        matplotlib.style.context(["default", _STYLE, {"font.family": fonts}]),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        _drawn(figure).savefig(file, format=kind, metadata=metadata, bbox_inches="tight")
    # Matplotlib warns for each letter that it lacks, in each format. A browser has other fonts.
    if caught and kind == "png":
        warnings.warn(
            f"Look at {figure.caption}, as PNG and PDF: {caught[0].message}", stacklevel=2
        )
    return file.getvalue()
