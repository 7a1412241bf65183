"""A trial's result, which is stored in its directory before its run is recorded as done."""

import functools
import json
import math
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from hpcnb.errors import Error
from hpcnb.runs.layout import find_result_path
from hpcnb.runs.trial_metrics import read_command_metric
from hpcnb.runs.trial_reports import RESULT_FILE, Reports
from hpcnb.system import files
lazy from hpcnb.ledger.manifest import RunAssignment
lazy from hpcnb.runs.outcome import SegmentResult


class TrialResult(msgspec.Struct, frozen=True):
    value: float | None = None
    is_pruned: bool = False
    intermediate_values: dict[int, float] = {}
    attributes: dict[str, Any] = {}  # what the pruner and the sampler stored with the trial


def encode_result(result: TrialResult) -> str:
    return json.dumps(astuple(result))


@functools.lru_cache(maxsize=2**15)
def decode_result(text: str) -> TrialResult:
    """The caller must not modify the result."""
    value, is_pruned, intermediate_values, attributes = json.loads(text)[:4]
    steps = {int(step): number for step, number in intermediate_values.items()}
    return TrialResult(value, is_pruned, steps, attributes)


def write_result(run_directory: str, result: TrialResult) -> None:
    path, data = f"{run_directory}/{RESULT_FILE}", encode_result(result).encode()
    files.retry_transient_errors(files.write_atomically, path, data)


def read_stored_result(run_directory: str) -> TrialResult:
    try:
        data = files.retry_transient_errors(files.read_bytes, f"{run_directory}/{RESULT_FILE}")
    except FileNotFoundError, NotADirectoryError:
        return TrialResult()
    return decode_result.__wrapped__(data.decode())


def read_partial_result(run_directory: str) -> TrialResult:
    """Return what an unfinished or failed trial has reported so far."""
    result = replace(read_stored_result(run_directory), value=None)
    if values := Reports().read_new_reports(run_directory).intermediate_values:
        return replace(result, intermediate_values=values)
    return result


def conclude_trial(segment: SegmentResult, run_directory: str, assignment: RunAssignment) -> None:
    """Store the result of a trial that has finished or was pruned, or fail one that has none."""
    assert assignment.search
    is_function = bool(assignment.program.function)
    if is_function and not (segment.is_successful and find_result_path(run_directory)):
        return
    reports, result = Reports().read_new_reports(run_directory), read_stored_result(run_directory)
    result = replace(
        result,
        value=None,
        is_pruned=result.is_pruned or reports.is_pruned,
        intermediate_values=reports.intermediate_values,
    )
    if result.is_pruned:
        step = max(result.intermediate_values, default=None)
        segment.pruned_reason = "pruned" if step is None else f"pruned at step {step}"
    elif not segment.is_successful:
        return
    else:
        try:
            result = replace(result, value=_read_value(run_directory, assignment, reports))
        except Error as error:
            segment.error_message = str(error)
            return
    write_result(run_directory, result)


def _read_value(run_directory: str, assignment: RunAssignment, reports: Reports) -> float:
    assert assignment.search
    metric, value = assignment.search.metric, reports.last_value
    if not assignment.program.function:
        value = read_command_metric(run_directory, metric, value)
    if value is None:
        raise Error("the function returned None and reported no value; return the metric")
    if math.isnan(value):
        raise Error(f"its {metric or 'objective value'} is nan")
    return value
