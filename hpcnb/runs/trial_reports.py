"""The files through which a trial's program reports values, and receives the pruner's verdicts.

Files work alike in a container, on a scratch disk and after a DMTCP restore, and the program needs
no Optuna: the engine, which imports it once, evaluates the pruner.
"""

import json
import operator
import os
import sys
lazy from typing import Any

from hpcnb.errors import Error
from hpcnb.system import files
from hpcnb.system.polling import wait_until

REPORTS_FILE = ".hpcnb-reports"  # a JSON object on each line
# "OFFSET IS_PRUNED": the verdict on the reports up to that byte. Only a pruner needs it.
VERDICT_FILE = ".hpcnb-verdict"
RESULT_FILE = ".hpcnb-trial"

_VERDICT_TIMEOUT_SECONDS = 120
_VERDICT_POLL_SECONDS = 0.004


class TrialPruned(SystemExit):
    """Raised by `report_metric`. `except Exception` does not catch it, and a script exits 0."""


def convert_number(value: Any) -> float | None:
    """Return a number, or a scalar array or tensor, as a float. Return None for anything else."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except TypeError, ValueError, OverflowError, RuntimeError:
        return None


def append_report(run_directory: str, **fields: Any) -> int:
    """Return the offset of the report's end."""
    fields["segment"] = os.environ.get("HPCNB_SEGMENT", "")
    with open(f"{run_directory}/{REPORTS_FILE}", "ab") as file:
        file.write(f"\n{json.dumps(fields)}\n".encode())  # a crash may have left a partial line
        file.flush()
        return file.tell()


class Reports:
    """The fold of a reports file, which is read incrementally."""

    def __init__(self) -> None:
        self.offset = 0
        self.intermediate_values: dict[int, float] = {}
        self.last_value: float | None = None  # the final one, once the function has returned
        self.is_pruned = False  # the function raised `TrialPruned`, ours or Optuna's
        self._segment = ""

    def read_new_reports(self, run_directory: str) -> Reports:
        try:
            with open(f"{run_directory}/{REPORTS_FILE}", "rb") as file:
                file.seek(self.offset)
                data = file.read()
        except FileNotFoundError, NotADirectoryError:
            return self
        self.offset += (length := data.rfind(b"\n") + 1)
        for line in filter(None, data[:length].split(b"\n")):
            try:
                fields = json.loads(line)
            except ValueError:
                continue
            self._apply_report(fields)
        return self

    def _apply_report(self, fields: dict[str, Any]) -> None:
        self.is_pruned = fields.get("is_pruned", False)
        self.last_value = fields.get("value", self.last_value)
        if (step := fields.get("step")) is None:
            return
        if fields["segment"] != self._segment:  # it repeats the steps after its checkpoint
            self._segment = fields["segment"]
            values = self.intermediate_values.items()
            self.intermediate_values = {key: value for key, value in values if key < step}
        self.intermediate_values[step] = fields["value"]


def write_verdict(run_directory: str, offset: int, is_pruned: bool) -> None:
    temporary_path = files.make_temporary_path(path := f"{run_directory}/{VERDICT_FILE}")
    with open(temporary_path, "w") as file:
        file.write(f"{offset} {is_pruned:d}")
    os.replace(temporary_path, path)


def _wait_for_verdict(run_directory: str, offset: int) -> bool:
    """Return whether the trial is pruned."""
    is_pruned = False

    def read_verdict() -> bool:
        nonlocal is_pruned
        try:
            fields = files.retry_transient_errors(
                files.read_bytes, f"{run_directory}/{VERDICT_FILE}"
            )
        except FileNotFoundError:
            return True
        evaluated_offset, is_pruned = int(fields.split()[0]), fields.endswith(b" 1")
        return is_pruned or evaluated_offset >= offset

    if not wait_until(read_verdict, _VERDICT_TIMEOUT_SECONDS, _VERDICT_POLL_SECONDS):
        message = f"hpcnb: no verdict of the pruner in {_VERDICT_TIMEOUT_SECONDS} s; continuing"
        print(message, file=sys.stderr)
    return is_pruned


def report_metric(step: int, value: float) -> None:
    """Report a trial's intermediate `value` after `step`, such as the loss after an epoch.

    If the search's pruner stops the trial, this raises a `SystemExit` that ends it as `done`,
    with the reason "pruned at step N". Outside a run it has no effect, so the same code works
    in the notebook.
    """
    if not hasattr(step, "__index__") or operator.index(step) < 0:
        raise Error(f"report_metric: step must be an integer of at least 0, not {step!r}")
    if (number := convert_number(value)) is None:
        raise Error(f"report_metric: value must be a number, not {value!r}")
    if run_directory := os.environ.get("HPCNB_RUN_DIR"):
        offset = append_report(run_directory, step=operator.index(step), value=number)
        if _wait_for_verdict(run_directory, offset):
            raise TrialPruned
