"""The colours and chart style of all widgets, legible on light and dark backgrounds."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy import matplotlib
lazy from cycler import cycler
lazy from matplotlib.figure import Figure

# Okabe and Ito's palette, which is distinguishable with colour vision deficiency.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW = PALETTE = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442",
)  # fmt: skip
# An image cannot follow the page's theme, so its foreground contrasts equally with white and black.
INK = "#7a7a7a"

CHART_STYLE: dict[Any, Any] = {
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "savefig.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "grid.alpha": 0.2,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # user-supplied names may contain `$`
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK
    ),
    "grid.color": INK,
}


_style_lock = threading.RLock()  # matplotlib's style is global, and widgets draw from threads


@contextmanager
def create_figure(width: float = 9, height: float = 3) -> Iterator[Figure]:
    """Yield a figure in the shared style. It bypasses pyplot, which would display it."""
    style = {**CHART_STYLE, "axes.prop_cycle": cycler(color=PALETTE)}
    with _style_lock, matplotlib.rc_context(style):
        yield Figure(figsize=(width, height), layout="constrained")


def render_png(figure: Figure) -> bytes:
    """Encode `figure` as a PNG image with a transparent background."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, transparent=True)
    return buffer.getvalue()
