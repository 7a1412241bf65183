"""`{{ expression }}` placeholders in a `%%runlist` cell."""

import os
import re
from collections.abc import Callable
from typing import Any

from hpcnb.errors import Error
from hpcnb.experiment.conditions import AxisValue, create_axis_value, iter_items
from hpcnb.experiment.labels import is_primitive
from hpcnb.experiment.shell_lexer import quote_in_context

type Evaluator = Callable[[str], Any]

_EXPRESSION_PATTERN = re.compile(r"\{\{(.{1,2000}?)\}\}(?!\})")
_TOKEN_PATTERN = re.compile("\ue000([0-9]+)\ue001")  # an index between private-use characters


class TemplateLine:
    """A line whose `text` has an opaque token instead of each expression.

    Tokens are expanded after the line has been split into fields. A value therefore never adds a
    field, a line or a shell word, and expressions in comments are not evaluated.
    """

    def __init__(self, line: str, evaluate: Evaluator | None) -> None:
        self._evaluate = evaluate
        self._expressions: list[str] = []
        self.text = _EXPRESSION_PATTERN.sub(self._create_token, line) if evaluate else line

    def expand_field(self, field: str) -> str:
        """Replace each token in `field` with the text of its value."""
        return _TOKEN_PATTERN.sub(lambda token: self._evaluate_single(token).label, field)

    def expand_command(self, command: str) -> str:
        """Replace each token in `command` with its value, quoted for the shell."""

        def quote_token(token: re.Match[str]) -> str:
            return quote_in_context(command[: token.start()], self._evaluate_single(token).text)

        return _TOKEN_PATTERN.sub(quote_token, command)

    def expand_value(self, field: str) -> AxisValue | None:
        """Return the value of a field that consists of one token, or None for any other field."""
        token = _TOKEN_PATTERN.fullmatch(field)
        return self._evaluate_single(token) if token else None

    def expand_sequence(self, field: str) -> list[AxisValue] | None:
        """Return the values of a field that consists of one token, or None for any other field."""
        token = _TOKEN_PATTERN.fullmatch(field)
        return self._evaluate_token(token)[1] if token else None

    def _create_token(self, match: re.Match[str]) -> str:
        self._expressions.append(match[1].strip())
        return f"\ue000{len(self._expressions) - 1}\ue001"

    def _evaluate_token(self, token: re.Match[str]) -> tuple[str, list[AxisValue]]:
        """Return the placeholder's source text, for error messages, and its values."""
        if self._evaluate is None or int(token[1]) >= len(self._expressions):
            return token[0], [AxisValue(token[0], token[0])]  # the text only resembles a token
        expression = self._expressions[int(token[1])]
        source = "{{ " + expression + " }}"
        try:
            items = [
                create_axis_value(str(item) if isinstance(item, os.PathLike) else item)
                for item in iter_items(self._evaluate(expression))
            ]
        except Exception as error:
            raise Error(f"{source} failed: {type(error).__name__}: {error}") from None
        for item in items:
            if not is_primitive(item.value):
                raise Error(f"{source} must evaluate to numbers or strings, not {item.value!r:.60}")
        return source, items

    def _evaluate_single(self, token: re.Match[str]) -> AxisValue:
        source, items = self._evaluate_token(token)
        if len(items) != 1:
            raise Error(f"{source} must evaluate to one value; only vary accepts a sequence")
        return items[0]
