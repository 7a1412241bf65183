"""The command that starts a template, for the function runs that can be forked from one."""

import re
import shlex

from hpcnb.engine.preload import messages
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.runs.script import render_setup_preamble
from hpcnb.runs.variables import build_assignment_variables, render_variables
from hpcnb.system import process_tags

_WORD = (
    r"""(?:[\w./:=@%+,~"'-]|\$\{?(?!HPCNB_|PWD|RANDOM|BASH|SECONDS|EPOCH)[A-Z][A-Z_0-9]*\b\}?)+"""
)
# A `setup` of these lines sets the same environment for every run, and has no other effect.
_ENVIRONMENT_LINE_PATTERN = re.compile(
    rf"(?:module|ml|export|unset|spack load|(?:conda|mamba|micromamba) activate)(?: +{_WORD})*"
    rf"|(?:source|\.) +(?=[\"']?[/~$]){_WORD}(?:/activate|/profile\.d/\w+\.sh)[\"']?"
)


def _list_setup_lines(setup: str) -> list[str]:
    lines = (line.strip() for line in re.split(r"\n|;|&&", setup))
    return [line for line in lines if line]


def can_fork_run(assignment: RunAssignment) -> bool:
    settings = assignment.group.settings
    lines = _list_setup_lines(settings.execution.setup)
    return (
        process_tags.IS_SUPPORTED
        and settings.execution.checkpoint != "dmtcp"
        and not settings.files.container_image
        and all(map(_ENVIRONMENT_LINE_PATTERN.fullmatch, lines))
        and not any(line.count('"') % 2 or line.count("'") % 2 for line in lines)
    )


def render_template_script(assignment: RunAssignment) -> str:
    """If a step of `setup` fails, no template starts, and each run reports that itself."""
    setup = assignment.group.settings.execution.setup
    python = shlex.quote(assignment.python)
    # A sourced script may leave a daemon, which must not hold the socket open.
    steps = [f"{line} {messages.CONTROL_DESCRIPTOR}>&-" for line in _list_setup_lines(setup)]
    steps.append(f"exec {python} -P -m hpcnb.engine.preload.template")
    variables = render_variables(build_assignment_variables(assignment), frozenset())
    return render_setup_preamble(setup) + variables + " && ".join(steps)
