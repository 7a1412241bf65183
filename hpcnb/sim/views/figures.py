"""The time units, colours and notebook display that the simulator's figures share."""

from functools import partial

lazy from matplotlib.figure import Figure

from hpcnb.display.theme import PALETTE, render_png


def select_time_unit(span_ms: float) -> tuple[str, int]:
    """Return the name and length in milliseconds of the axis unit for `span_ms`."""
    for name, unit_ms in (("days", 86_400_000), ("hours", 3_600_000), ("minutes", 60_000)):
        if span_ms >= 2 * unit_ms:
            return name, unit_ms
    return "seconds", 1000


def get_result_colour(result_index: int) -> str:
    return PALETTE[result_index % len(PALETTE)]


def attach_png_repr(figure: Figure) -> Figure:
    """Make `figure` displayable in a notebook that has not imported pyplot."""
    figure._repr_png_ = partial(render_png, figure)  # type: ignore[attr-defined]
    return figure
