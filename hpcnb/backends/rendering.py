"""Rendering job scripts from Jinja templates, and the filters that escape users' text."""

import functools
import os
import shlex
from collections.abc import Mapping
from typing import Any

import jinja2

from hpcnb.backends.job import INDEX_PLACEHOLDER

_BUILT_IN_PACKAGE = "hpcnb.backends"


class DirectiveValueError(ValueError):
    """A value that cannot be written safely in a scheduler directive."""


def render_template(package_name: str, template_name: str, variables: Mapping[str, Any]) -> str:
    """Render a template from the `templates` directory of `package_name`, or a built-in one."""
    return _create_environment(package_name).get_template(template_name).render(variables)


@functools.cache
def _create_environment(package_name: str) -> jinja2.Environment:
    package_names = dict.fromkeys((package_name, _BUILT_IN_PACKAGE))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in package_names]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # the default, {#, occurs in the shell's ${#x}
    )
    environment.filters.update(
        quote=_quote_shell_word,
        path=_quote_indexed_path,
        line=_require_single_line,
        word=_require_single_word,
        basename=os.path.basename,
    )
    return environment


def _quote_shell_word(text: str) -> str:
    """Quote `text` so that no line of it starts like a directive or ends in a carriage return."""
    return shlex.quote(text).replace("\n", "''\n''")


def _quote_indexed_path(path: str) -> str:
    """Quote `path`, and replace `{index}` with a reference to $HPCNB_INDEX."""
    parts = (_quote_shell_word(part) if part else "" for part in path.split(INDEX_PLACEHOLDER))
    return '"$HPCNB_INDEX"'.join(parts)


def _require_single_line(value: object) -> str:
    text = str(value)
    if not text.isprintable():
        raise DirectiveValueError(f"{value!r} is invalid in a directive: it must be one line")
    return text


def _require_single_word(value: object) -> str:
    text = _require_single_line(value)
    if any(character in " \"'\\#" for character in text):
        raise DirectiveValueError(f"{value!r} is invalid in a directive: it must be one word")
    return text
