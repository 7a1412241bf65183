"""The base class of hpcnb's errors, and helpers for their messages."""

lazy from collections.abc import Iterable
lazy from difflib import get_close_matches


class Error(Exception):
    """An error that the user can correct. The message names the location and the cause."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of a traceback, which would obscure the message.
        return [f"{type(self).__name__}: {self}"]


class RunlistError(Error):
    """A run list that cannot be parsed. `line` counts from 1."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message if line is None else f"line {line}: {message}")
        self.line = line


class ChangedError(Error):
    """Runs have changed since they were submitted, and `on_change` is "refuse"."""


class CommandError(Error):
    """`command`, which may be a `setup`, has invalid syntax or reads an undefined variable."""

    def __init__(self, message: str, command: str = "") -> None:
        super().__init__(message)
        self.command = command


def find_similar_name(unknown_name: str, valid_names: Iterable[str], cutoff: float = 0.5) -> str:
    """Return the most similar valid name, or "" if no similarity reaches `cutoff`."""
    return "".join(get_close_matches(unknown_name, list(valid_names), n=1, cutoff=cutoff))


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a "did you mean" suffix for an error message, or "" if no valid name is similar."""
    match = find_similar_name(unknown_name, valid_names)
    return f"; did you mean {match!r}?" if match else ""
