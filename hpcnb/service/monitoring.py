"""The handlers that report on an experiment."""

import os
from collections.abc import Sequence
lazy from pathlib import Path

import numpy as np

from hpcnb.backends import load_backend
from hpcnb.control.advance import STEP_LOCK_TIMEOUT_SECONDS, add_queue_statuses, try_step
from hpcnb.control.executor import StepReport
from hpcnb.control.strategies import get_strategy
from hpcnb.errors import Error
from hpcnb.ledger.records import COMPUTE_JOB_KINDS
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import Ledger, open_ledger
from hpcnb.runs import layout
from hpcnb.runs.dependencies import (
    get_dependency_graph,
    get_dependent_nodes,
    get_status_overrides,
)
from hpcnb.runs.failure_limit import has_failure_limit
from hpcnb.runs.states import HELD, QUEUED, RUNNING, WAITING
from hpcnb.service import replies
from hpcnb.service.run_table import build_definitions, build_run_table, get_cached_table
from hpcnb.system.files import generate_token
from hpcnb.system.polling import wait_until
lazy from hpcnb.dist_qsub import discovery
lazy from hpcnb.results.history import read_histories
lazy from hpcnb.service.sources.format1 import is_format1_function

MAX_NAME_EDGES = 20_000
_EXIT_TIMEOUT_SECONDS = 2


def update_ledger(ledger: Ledger, may_submit: bool = False, lock_timeout: float = 0) -> StepReport:
    """Run a step. If the ledger cannot be written, as on a full disk, it is only read."""
    with ledger.thread_lock:
        state = ledger.refresh_state()
        if not state.plans or not ledger.is_writable():
            return StepReport()
        if not (may_submit or state.get_live_jobs() or get_cached_table(ledger).has_runs_in_jobs):
            return StepReport()
    try:
        report = try_step(ledger, may_submit, lock_timeout)
        with ledger.thread_lock:
            return add_queue_statuses(ledger, report)
    except OSError as error:
        problem = f"cannot write to {ledger.dest_dir}: {error.strerror}"
        return StepReport(problem=problem, is_unwritable=True)


def read_definitions(dest_dir: str, discover: bool) -> replies.RunDefinitions:
    ledger = open_ledger(dest_dir)
    ledger.refresh_state()
    if ledger.is_created() or not discover:
        return build_definitions(ledger)
    if not os.path.isdir(dest_dir) or (runs := discovery.read_run_directories(dest_dir)).empty:
        raise Error(f"{dest_dir} holds no runs")
    frame = discovery.infer_commands(runs).assign(config_dir=discovery.find_config_dir(dest_dir))
    return replies.RunDefinitions(dest_dir, False, frame, ["command"])


def read_status(dest_dir: str, may_submit: bool, waits_for_lock: bool) -> replies.RunTable:
    ledger = open_ledger(dest_dir)
    report = update_ledger(ledger, may_submit, STEP_LOCK_TIMEOUT_SECONDS if waits_for_lock else 0)
    return build_run_table(ledger, report)


def read_recorded_status(dest_dir: str) -> replies.RunTable:
    (ledger := open_ledger(dest_dir)).refresh_state()
    return build_run_table(ledger)


def read_format(dest_dir: str) -> replies.LedgerFormat:
    """A later plan may repeat a program of format 1, with its digest."""
    plans = open_ledger(dest_dir).refresh_state().plans.values()
    programs = (*plan.programs for plan in plans)
    return replies.LedgerFormat(
        any(plan.format == 1 for plan in plans)
        and any(program.function and is_format1_function(program.command) for program in programs)
    )


def poll_runs(dest_dir: str) -> replies.PollResult:
    ledger = open_ledger(dest_dir)
    report = update_ledger(ledger, may_submit=True)
    with ledger.thread_lock:
        state, table = ledger.state, build_run_table(ledger, report)
        statuses = table.columns["state"]
        is_progressing = (statuses == WAITING.value) | (statuses == QUEUED.value)
        is_progressing |= statuses == RUNNING.value
        if held_indexes := np.flatnonzero(statuses == HELD.value).tolist():
            descendants = get_dependency_graph(state).iter_descendants(held_indexes)
            is_progressing[[node for node, _ in descendants if node < len(statuses)]] = False
        has_running_runs = bool((statuses == RUNNING.value).any())
        return replies.PollResult(
            table, is_progressing, has_running_runs, _find_awaitable_jobs(state)
        )


def poll_changes(
    dest_dir: str, cursor: replies.ChangeCursor | None, may_submit: bool
) -> replies.RunChanges:
    """Without a step, the cost follows the new records and not the number of runs."""
    ledger = open_ledger(dest_dir)
    if may_submit:
        update_ledger(ledger, may_submit=True)
    with ledger.thread_lock:
        state = ledger.refresh_state()
        # A state that is loaded from another process's summary starts a new change log.
        state_id = vars(state).setdefault("change_log_id", generate_token())
        new_cursor = state_id, len(state.change_log), state.entry_count
        is_complete = not cursor or cursor[0] != state_id
        indexes = _find_changed_indexes(state, None if is_complete else cursor)
        overrides, records = get_status_overrides(state) if indexes else {}, state.records
        statuses = [
            overrides[index][0].value if index in overrides else records[index].state
            for index in indexes
        ]
        return replies.RunChanges(
            new_cursor,
            is_complete,
            indexes,
            [state.runs[index] for index in indexes],
            statuses,
            any(job.kind in COMPUTE_JOB_KINDS for job in state.get_live_jobs().values()),
            may_submit and bool(state.find_runs(RUNNING)),
            _find_awaitable_jobs(state),
        )


def _find_changed_indexes(state: LedgerState, cursor: replies.ChangeCursor | None) -> list[int]:
    if not cursor:
        return list(range(len(state.runs)))
    _, change_offset, entry_count = cursor
    indexes = state.change_log[change_offset:]
    # A run is cancelled, blocked or held without a record of its own.
    has_indirect_changes = indexes and (get_dependent_nodes(state) or has_failure_limit(state))
    if has_indirect_changes or entry_count != state.entry_count:
        overrides = get_status_overrides(state).items()
        indexes += (index for index, (status, _) in overrides if status != WAITING)
    return list(dict.fromkeys(indexes))


def _find_awaitable_jobs(state: LedgerState) -> dict[str, list[str]]:
    job_ids_by_backend: dict[str, list[str]] = {}
    for submission in state.submissions.values():
        backend_name = state.get_group(submission).settings.allocation.backend
        if get_strategy(backend_name).has_awaitable_jobs:
            job_ids = (state.job_ids[job] for job in submission.list_jobs() if job in state.job_ids)
            job_ids_by_backend.setdefault(backend_name, []).extend(job_ids)
    return job_ids_by_backend


def await_job_exit(job_ids_by_backend: dict[str, list[str]]) -> replies.Reply:
    """A caller may delete `dest_dir` as soon as `wait` returns, so nothing should still write."""
    queries = [(load_backend(name, {}), job_ids) for name, job_ids in job_ids_by_backend.items()]

    def have_jobs_exited() -> bool:
        statuses = (*backend.query(job_ids) for backend, job_ids in queries)
        return all(status.state != "running" for status in statuses)

    wait_until(have_jobs_exited, _EXIT_TIMEOUT_SECONDS, interval_seconds=0.005)
    return replies.Reply()


def require_ledger(dest_dir: str) -> Ledger:
    if not (ledger := open_ledger(dest_dir)).is_created():
        raise Error(f"nothing has been submitted in {dest_dir}")
    return ledger


def read_run_histories(dest_dir: str, runs: Sequence[str]) -> replies.Histories:
    run_indexes = require_ledger(dest_dir).refresh_state().run_indexes
    if unknown_runs := [run for run in runs if run not in run_indexes]:
        raise Error(f"{dest_dir} has no run {unknown_runs[0]!r}")
    histories = read_histories(dest_dir, runs)
    return replies.Histories({run: histories[run].locate_segments(dest_dir, run) for run in runs})


def describe_checkpoints(run_directory: str) -> replies.Checkpoints:
    checkpoints = []
    for kind in ("dmtcp", "state"):
        for _, path_text in layout.list_checkpoints(run_directory, kind):
            path = Path(path_text)
            paths = [path, *Path(f"{path}.images").rglob("*")]
            byte_count = sum(part.stat().st_size for part in paths if part.is_file())
            checkpoints.append(replies.Checkpoint(path.name, byte_count, path.stat().st_mtime))
    return replies.Checkpoints(checkpoints, layout.has_checkpoint(run_directory))


def read_version(dest_dir: str) -> replies.LedgerVersion:
    state = open_ledger(dest_dir).refresh_state()
    return replies.LedgerVersion((id(state), state.entry_count, len(state.change_log)))


def read_name_graph(dest_dir: str) -> replies.NameGraph:
    ledger = open_ledger(dest_dir)
    with ledger.thread_lock:
        return replies.NameGraph(ledger.state.get_graph_cached("name_edges", _find_name_edges))


def _find_name_edges(state: LedgerState) -> frozenset[tuple[str, str]]:
    graph, specs = get_dependency_graph(state), state.specs
    edges: set[tuple[str, str]] = set()
    names_by_barrier: dict[int, set[str]] = {}
    visited: set[tuple[object, ...]] = set()
    for node in get_dependent_nodes(state):
        parents, is_run = graph.get_parents(node), node < len(specs)
        if is_run:
            # A name's runs usually wait for the same barrier, which is then examined once.
            if (key := (specs[node].name, *parents)) in visited or len(edges) > MAX_NAME_EDGES:
                continue
            visited.add(key)
        names = {specs[parent].name for parent in parents if parent < len(specs)}
        names.update(*(names_by_barrier.get(parent, ()) for parent in parents))
        if is_run:
            edges.update((name, specs[node].name) for name in names)
        else:
            names_by_barrier[node] = names
    return frozenset(edges)


def describe_site(dest_dir: str) -> replies.SiteDescription:
    state = require_ledger(dest_dir).refresh_state()
    group = state.get_group(state.specs[0])
    allocation = group.settings.allocation
    return replies.SiteDescription(allocation.backend, group.site, allocation.requires_file_staging)
