"""Reading the tail of a run's log, and parsing the run's progress from it."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcnb import api
from hpcnb.errors import Error
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.sources import DataSource

TAIL_BYTES = 8192
MAX_LOGS_PER_REFRESH = 100
MAX_LINE_LENGTH = 200
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f]")


def read_log_text(path: str) -> str:
    """Return a log's tail, without escape sequences or text that a carriage return overwrote."""
    try:
        text = api.read_log_tail(path, TAIL_BYTES) if path else ""
    except OSError as error:
        return f"(the log cannot be read: {error.strerror})"
    lines = _CONTROL_SEQUENCE.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).rstrip()


def get_last_line(log_text: str) -> str:
    """Return the last line of `log_text`, truncated to `MAX_LINE_LENGTH`."""
    return log_text.rpartition("\n")[2].strip()[:MAX_LINE_LENGTH]


class RunProgress(NamedTuple):
    """A description of a run's progress, and its completed fraction if the total is defined."""

    text: str
    fraction: float | None = None


@dataclass(frozen=True)
class ProgressParser:
    """Extracts a run's progress from its log. The fields are the arguments of `progress`."""

    pattern: str | None = None
    total: float | None = None
    updates: float | None = None
    generations: float | None = None

    def __post_init__(self) -> None:
        try:
            group_count = None if self.pattern is None else re.compile(self.pattern).groups
        except (re.error, TypeError) as error:
            raise Error(f"pattern is not a regular expression: {error}") from None
        if group_count not in (None, 1, 2):
            raise Error(r'pattern requires one or two groups, as in r"step (\d+) of (\d+)"')
        if self.total is not None and not group_count:
            raise Error("total requires a pattern; for Avida, pass updates or generations")
        for name in ("total", "updates", "generations"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float | np.number) and value > 0):
                raise Error(f"{name} must be a number above 0, not {value!r}")

    @property
    def is_configured(self) -> bool:
        """Whether the user specified how to measure progress."""
        return bool(self.pattern or self.updates or self.generations)

    def parse_log(self, log_text: str) -> RunProgress:
        """Return the latest progress in `log_text`, or else its last line."""
        if self.pattern:
            for match in reversed(list(re.finditer(self.pattern, log_text, re.MULTILINE))):
                try:
                    numbers = [float(text.replace(",", "")) for text in match.groups("")]
                except ValueError:
                    continue
                logged_total = numbers[1] if len(numbers) > 1 else None
                return _build_progress("", numbers[0], self.total or logged_total)
        elif avida_progress := api.parse_last_progress(log_text):
            if self.generations:
                return _build_progress("generation ", avida_progress.generation, self.generations)
            return _build_progress("update ", avida_progress.update, self.updates)
        return RunProgress(get_last_line(log_text))


def _build_progress(prefix: str, current: float, total: float | None) -> RunProgress:
    text = f"{prefix}{current:,.10g}"
    if not total or not math.isfinite(current / total):
        return RunProgress(text)
    return RunProgress(f"{text} of {total:,.10g}", min(max(current / total, 0), 1))


def read_running_progress(
    snapshot: Snapshot, source: DataSource, parser: ProgressParser, displayed_count: int
) -> dict[int, RunProgress]:
    """Return the progress of the longest-running runs, by row.

    An unconfigured `parser` yields no fractions, so only `displayed_count` logs are then read.
    """
    rows = np.flatnonzero(snapshot.match_states([api.RunStatus.RUNNING]))
    rows = rows[np.argsort(snapshot.get_timestamps("started")[rows], kind="stable")]
    log_count = MAX_LOGS_PER_REFRESH if parser.is_configured else displayed_count
    return {
        row: parser.parse_log(read_log_text(source.get_log_path(snapshot, row)))
        for row in rows[:log_count].tolist()
    }
