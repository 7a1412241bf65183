"""Reading a run list into an experiment's DataFrame."""

import os
from pathlib import Path

import pandas as pd

from hpcnb.errors import RunlistError
from hpcnb.experiment.placeholders import Evaluator
from hpcnb.experiment.runlist_expansion import expand_statements
from hpcnb.experiment.runlist_parser import parse_statements

MAX_FILE_BYTES = 500 * 2**20


def read_runlist(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the UTF-8 run list at `path`, and return an experiment with one row for each run.

    The paths that the run list contains are not accessed. An unreadable or invalid file raises
    `RunlistError`, which names the file and the line.
    """
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise RunlistError(f"the file exceeds the limit of {MAX_FILE_BYTES >> 20} MB")
        return parse_runlist(file.read_bytes().decode("utf-8"))
    except OSError as error:
        raise RunlistError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        runlist_error = RunlistError("invalid UTF-8; save the file as UTF-8", line_number)
    except RunlistError as error:
        runlist_error = error
    runlist_error.args = (f"{path}: {runlist_error}",)
    raise runlist_error from None


def parse_runlist(text: str) -> pd.DataFrame:
    """Parse the `text` of a run list, and return an experiment with one row for each run.

    Invalid text raises `RunlistError`, which names the line.

        parse_runlist("vary rate 0.01 0.1\\n1..30 mut_$rate ./evolve $seed $rate")
    """
    return parse_runlist_cell(text)


def parse_runlist_cell(
    text: str, evaluate: Evaluator | None = None, first_line_number: int = 1
) -> pd.DataFrame:
    """Parse a run list whose first line has the number `first_line_number`.

    `evaluate` returns the value of the expression in a `{{ }}` placeholder. Without it,
    placeholders are literal text.
    """
    return expand_statements(parse_statements(text, evaluate, first_line_number))
