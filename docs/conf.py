"""Sphinx configuration. Build the site from the repository's root, as CONTRIBUTING.md describes.

The source directory is the repository's root, so relative links resolve as they do on GitHub.
"""

import itertools
import re
import shutil
from importlib import metadata

from pygments.lexers.special import TextLexer

# The sidebar. A page that is missing here fails the build.
NAVIGATION = {
    "Experiments": [
        "runlists", "commands", "experiments", "sources", "settings", "checkpoints", "functions",
        "futures", "searches", "growing", "notebook", "dist_qsub",
    ],
    "Clusters and tools": [
        "backends", "../extensions/hpcnb-gridengine/README", "resources", "sites", "watchdog",
        "jobs", "tasks", "telemetry", "simulator",
    ],
    "Reference": [
        "glossary", "reference/hpcnb", "reference/checkpoint", "reference/jobs",
        "reference/backend", "reference/tasks", "reference/telemetry", "reference/sim",
    ],
    "Development": ["architecture", "ledger", "benchmarks", "../CONTRIBUTING", "../CHANGELOG"],
}  # fmt: skip

project = "hpcnb"
release = metadata.version("hpcnb")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "extensions/hpcnb-gridengine/README.md"]
exclude_patterns = [".*", "site", "**/node_modules"]

myst_heading_anchors = 4
smartquotes = False  # docstrings contain string literals and command-line flags

# Docstrings mark code with single backticks.
default_role = "code"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "object, tuple, BaseException, Struct",
}
maximum_signature_line_length = 100
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "hpcnb"
html_show_copyright = False
html_copy_source = False

# Users receive instances of these from functions; their constructors are internal.
_CLASSES_WITHOUT_SIGNATURE = {
    "hpcnb.sim.Cluster", "hpcnb.sim.Forecast", "hpcnb.sim.Result", "hpcnb.tasks.Client",
    "hpcnb.tasks.Server", "hpcnb.telemetry.Job",
}  # fmt: skip
_CODE_SPAN = re.compile(r"(`[^`]+`)(\w?)")
_PARAMETER_ENTRY = re.compile(r"(\w+(?:, \w+)*): (.*)")


def convert_paragraph(lines):
    """Return one paragraph of a docstring as lines of reStructuredText.

    An indented paragraph is a code example. One whose unindented lines all have the form
    `name: description` is a list of parameters. Any other is prose.
    """
    if lines[0].startswith("    "):
        return [".. code-block:: python", "", *lines]
    # reStructuredText needs an escaped space between a code span and a suffix, as in `Result`s.
    lines = [
        _CODE_SPAN.sub(lambda span: rf"{span[1]}\ {span[2]}" if span[2] else span[1], line)
        for line in lines
    ]
    if not all(_PARAMETER_ENTRY.match(line) or line.startswith(" ") for line in lines):
        return lines
    converted_lines = []
    for line in lines:
        if entry := _PARAMETER_ENTRY.match(line):
            names = ", ".join(f"`{name}`" for name in entry[1].split(", "))
            converted_lines += [names, f"    {entry[2]}"]
        else:
            converted_lines.append(f"    {line.strip()}")
    return converted_lines


def convert_docstring(_app, _object_type, _name, _object, _options, lines):
    """Convert a docstring, which is plain text for `help()`, to reStructuredText in `lines`."""
    paragraphs = [list(group) for has_text, group in itertools.groupby(lines, bool) if has_text]
    lines[:] = [line for paragraph in paragraphs for line in (*convert_paragraph(paragraph), "")]


def simplify_signature(_app, _object_type, name, _object, _options, signature, return_annotation):
    """Hide internal constructors, and show a default factory as `...`, which Sphinx can parse."""
    if name in _CLASSES_WITHOUT_SIGNATURE:
        return "", None
    if signature and "<factory>" in signature:
        return signature.replace("<factory>", "..."), return_annotation
    return None


def append_navigation(_app, document_name, source):
    """Add the sidebar's tables of contents to the home page; GitHub would show them as code."""
    if document_name != root_doc:
        return
    for caption, pages in NAVIGATION.items():
        entries = "\n".join(f"docs/{page}" for page in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def write_index_page(app, exception):
    if exception is None and app.builder.name == "html":
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.add_lexer("runlist", TextLexer)
    app.connect("autodoc-process-docstring", convert_docstring)
    app.connect("autodoc-process-signature", simplify_signature)
    app.connect("source-read", append_navigation)
    app.connect("build-finished", write_index_page)
