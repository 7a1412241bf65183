"""HTML fragments for all widgets. Arguments with `text` in their name are escaped here.

Jupyter removes the style sheets of an untrusted notebook, so essential styles are inline.
"""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from hpcnb.display.theme import GREEN, ORANGE

CELL_STYLE = "padding:2px 16px 2px 0;line-height:1.5;text-align:"


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, which is pluralized unless `number` is 1."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit in which the value is at least 2."""
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.3g} s"


def shorten_text(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` by eliding its middle, since names differ at their ends."""
    if len(text) <= max_length:
        return text
    prefix_length = max_length // 2
    suffix_length = max_length - prefix_length - 1
    return f"{text[:prefix_length]}…{text[-suffix_length:]}"


def render_muted(text: str) -> str:
    """Render `text` with reduced contrast."""
    return f'<span class="hpcnb-soft">{escape(text)}</span>'


def render_heading(text: str, subtitle_text: str = "", corner_html: str = "") -> str:
    """Render a title with a muted subtitle, and `corner_html` at the right margin."""
    return (
        f'<div><span style="float:right">{corner_html}</span>'
        f'<b style="font-size:17px;margin-right:8px">{escape(text)}</b> '
        f"{render_muted(subtitle_text)}</div>"
    )


def render_liveness(is_live: bool, time_text: str) -> str:
    """Render a heading's status. Send it at every refresh, which resets its stale warning."""
    if not is_live:
        return render_muted(f"ended · {time_text}")
    stale_warning = '<b class="hpcnb-silent">Stale: no update for 30 s · </b>'
    return (
        f'{stale_warning}<span style="color:{GREEN}">●</span> {render_muted(f"live · {time_text}")}'
    )


def render_tiles(texts: Iterable[tuple[str, str]]) -> str:
    """Render `(value, label)` pairs as a row of large figures."""
    tiles = (
        '<div style="display:inline-block;margin:8px 36px 0 0">'
        f'<b style="font-size:24px;line-height:1.2;display:block">{escape(value)}</b> '
        f"{render_muted(label)}</div>"
        for value, label in texts
    )
    return f"<div>{' '.join(tiles)}</div>"


def render_notice(lead_text: str, text: str = "", colour: str = ORANGE) -> str:
    """Render a message with a bold `lead_text`, and a left border in `colour`."""
    return (
        f'<div style="border-left:4px solid {colour};background-color:rgba(128,128,128,0.1);'
        'padding:4px 10px;margin-top:8px;white-space:pre-wrap">'
        f"<b>{escape(lead_text)}</b> {escape(text)}</div>"
    )


def render_card(text: str, body_html: str) -> str:
    """Render `body_html` under the title `text`, or nothing if `body_html` is empty."""
    if not body_html:
        return ""
    return f'<div class="hpcnb-title"><b>{escape(text)}</b></div>{body_html}'


def render_row(cells: Iterable[tuple[str, str]], tag: str = "td") -> str:
    """Render a table row from the HTML and the text alignment of each cell."""
    cells_html = "".join(
        f'<{tag} style="{CELL_STYLE}{alignment}">{html}</{tag}>' for html, alignment in cells
    )
    return f"<tr>{cells_html}</tr>"


def render_table(rows: Iterable[str]) -> str:
    """Render a table from the results of `render_row`."""
    return f'<table class="hpcnb-table" style="border-collapse:collapse">{"".join(rows)}</table>'


def render_text_table(header_texts: Sequence[str], texts: Iterable[Sequence[object]]) -> str:
    """Render a left-aligned table of plain values, with one header row."""
    tagged_rows = [("th", header_texts), *(("td", row) for row in texts)]
    return render_table(
        render_row(((escape(str(cell)), "left") for cell in row), tag) for tag, row in tagged_rows
    )


def render_image(text: str, data: bytes, image_format: str = "png") -> str:
    """Embed `data` as an image whose alternative text is `text`."""
    data_url = f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"
    return f'<img alt="{escape(text)}" style="max-width:100%;display:block" src="{data_url}">'


def render_svg_image(text: str, svg: str) -> str:
    """Embed `svg` as an image, since the sanitizers of GitHub and JupyterLab remove inline SVG."""
    return render_image(text, svg.encode(), "svg+xml") if svg else ""
