"""The handlers of an executor's requests, none of which builds a table of all runs."""

import os
from typing import Any

from hpcnb.control.site_settings import apply_profile, load_profile
from hpcnb.control.strategies import get_strategy
from hpcnb.engine.executor_call import EXCEPTION_FILE
from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.function_calls import FunctionCall
from hpcnb.ledger.records import CancelRequested
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.dependencies import get_status_overrides
from hpcnb.runs.layout import find_result_path
from hpcnb.runs.states import DONE, FAILED, QUEUED, WAITING
from hpcnb.service.fencing import fence_runs
from hpcnb.service.replies import CallOutcomes, CancelledRuns, Reply
from hpcnb.service.requests import Submit, SubmitCalls
from hpcnb.service.settings_resolution import SettingsResolver
from hpcnb.service.sources.project import Project
from hpcnb.service.submit import plan_and_launch
from hpcnb.system.client_cache import refresh_directory

_CANCEL_REASON = "its future was cancelled"


def _limit_workers(overrides: dict[str, Any], max_workers: int | None) -> dict[str, Any]:
    """On a cluster each worker is an allocation, and on this machine it is `ppn` slots."""
    if not max_workers:
        return overrides
    values = apply_profile(load_profile(), overrides)
    if get_strategy(values["backend"]).uses_compute_nodes:
        return overrides | {"pack": max_workers, "slots": 1}
    return overrides | {"slots": max_workers * (values.get("ppn") or 1)}


def submit_calls(request: SubmitCalls) -> Reply:
    overrides = _limit_workers(request.overrides, request.max_workers)
    if request.batch.runs:
        submission = Submit(request.dest_dir, request.batch, overrides, "refuse", "submit")
        return plan_and_launch(submission, lambda _draft, _report: Reply(), compares_siblings=False)
    project = Project(ledger := open_ledger(request.dest_dir))
    with ledger.thread_lock:
        SettingsResolver(project, request.batch, overrides, dry_run=False).resolve_run(
            RunDefinition("call_0", "call", 0, "", {}, "", "", 0, FunctionCall(frozenset()))
        )
    return Reply()


def cancel_unstarted_runs(dest_dir: str, runs: list[str]) -> CancelledRuns:
    """Cancel those runs that no engine has started or can start. The next step ends their jobs."""
    ledger = open_ledger(dest_dir)
    with ledger.lock_for_update() as state:
        indexes = [
            index
            for index in map(state.find_index, runs)
            if index is not None
            and (record := state.records[index]).state in (WAITING, QUEUED)
            and (record.attempt, record.segment) == (1, 1)
        ]
        started_indexes = fence_runs(ledger, indexes)
        cancelled_runs = [state.runs[index] for index in indexes if index not in started_indexes]
        if cancelled_runs:
            ledger.commit_entry([CancelRequested(cancelled_runs, _CANCEL_REASON)])
    return CancelledRuns(cancelled_runs)


def _read_own_file(path: str) -> bytes:
    """Return b"" if the file is absent or another user's, whose pickle could run any code."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall() if os.fstat(file.fileno()).st_uid == os.geteuid() else b""
    except FileNotFoundError, NotADirectoryError:
        return b""


def read_call_outcomes(dest_dir: str, runs: list[str]) -> CallOutcomes:
    ledger, statuses, outcomes = open_ledger(dest_dir), [], []
    with ledger.thread_lock:
        state = ledger.refresh_state()
        overrides = get_status_overrides(state)
        for index in map(state.run_indexes.__getitem__, runs):
            record = state.records[index]
            statuses.append(overrides.get(index) or (record.state, record.reason))
    refresh_directory(dest_dir)
    for run, (status, reason) in zip(runs, statuses, strict=True):
        path = ""
        if status == DONE:
            path = find_result_path(f"{dest_dir}/{run}")
        elif status == FAILED:
            path = f"{dest_dir}/{run}/{EXCEPTION_FILE}"
        outcomes.append((str(status), reason, _read_own_file(path)))
    return CallOutcomes(outcomes)
