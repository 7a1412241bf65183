"""Figures that a notebook saves into a `config_dir` which is also the project's directory.

Runs receive them like any file. One is a source only if something that a run executes refers to it.
"""

import functools
import os
import re

from hpcnb.service.sources.text_search import has_matching_line

_FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf", ".eps", ".html")


def is_figure(path: str) -> bool:
    return path.lower().endswith(_FIGURE_SUFFIXES)


def is_figure_referenced(figure_path: str, searched_paths: list[str]) -> bool:
    """Return whether a text file names the figure, its directory or a pattern of its suffix."""
    directory, name = os.path.split(figure_path)
    suffix = re.escape(os.path.splitext(name)[1])
    expressions = [re.escape(name), rf"""([*}}"']|[%$]\w+){suffix}"""]
    expressions += (
        rf"(?<![\w-]){re.escape(part)}(?![\w-])" for part in directory.split("/") if part
    )
    expression = os.fsencode("|".join(expressions))
    return any(_has_reference(path, expression) for path in searched_paths if not is_figure(path))


@functools.lru_cache(maxsize=100_000)
def _has_reference(snapshot_path: str, expression: bytes) -> bool:
    """A line that saves a figure does not count. Snapshots never change, so this is cached."""
    return has_matching_line(snapshot_path, expression, rb"savefig\(|ggsave\(")
