"""The handlers that change runs which are already in the ledger."""

import os
from collections.abc import Iterable, Sequence

from hpcnb.backends import load_backend
from hpcnb.control.advance import run_step
from hpcnb.control.executor import StepReport
from hpcnb.errors import Error, format_suggestion
from hpcnb.experiment.dependencies import SAME_SEED_SUFFIX
from hpcnb.ledger.records import AnyRecord, CancelRequested
from hpcnb.ledger.state import UNFINISHED_STATES, LedgerState
from hpcnb.ledger.store import Ledger, open_ledger
from hpcnb.runs import dependencies
from hpcnb.runs.parents import find_parent_indexes
from hpcnb.runs.states import DONE, EXTINCT, FAILURE_STATUSES, RUNNING, RunState
from hpcnb.service.fencing import build_dependency_records
from hpcnb.service.monitoring import require_ledger, update_ledger
from hpcnb.service.replies import AddedDependency, RunTable
from hpcnb.service.run_table import build_run_table
from hpcnb.system.files import FULL_DISK_ERRORS
from hpcnb.system.polling import Backoff
lazy from hpcnb.service.changes import group_accepted_changes
lazy from hpcnb.service.requests import FrameRows
lazy from hpcnb.service.staleness import FrameComparison
lazy from hpcnb.service.upgrade import upgrade_ledger

STOP_TIMEOUT_SECONDS = 20
_ACCEPTABLE_STATUSES = FAILURE_STATUSES | {EXTINCT}


def find_indexes(state: LedgerState, runs: list[str] | None) -> list[int]:
    """Return the indexes of those `runs` that are in the experiment, or with None of all."""
    indexes = map(state.find_index, state.runs if runs is None else runs)
    return [index for index in indexes if index is not None]


def cancel_runs(dest_dir: str, runs: list[str] | None) -> RunTable:
    ledger, report = open_ledger(dest_dir), None
    indexes = find_indexes(ledger.refresh_state(), runs)
    if ledger.is_created():
        try:
            report = stop_runs(ledger, indexes, "cancelled by the user", include_descendants=True)
        except OSError as error:
            if error.errno not in FULL_DISK_ERRORS or not _cancel_all_jobs(ledger, indexes):
                raise
            raise Error(
                f"the jobs were cancelled, but that cannot be recorded in {dest_dir}: "
                f"{error.strerror}. Free some space, and cancel again"
            ) from error
    return build_run_table(ledger, report)


def _cancel_all_jobs(ledger: Ledger, indexes: Sequence[int]) -> bool:
    """Stop an experiment that is filling its disk. Return False unless all of it is selected."""
    state = ledger.state
    if not set(indexes).issuperset(state.find_runs(*UNFINISHED_STATES)):
        return False
    ids_by_allocation: dict[tuple[str, str | None], list[str]] = {}
    for job, submission in state.get_live_jobs().items():
        if submission.dest_dir == ledger.dest_dir and job in state.job_ids:  # it may be a copy
            allocation = state.get_group(submission).settings.allocation
            key = allocation.backend, allocation.scheduler_bin
            ids_by_allocation.setdefault(key, []).append(state.job_ids[job])
    for (backend_name, scheduler_bin), job_ids in ids_by_allocation.items():
        load_backend(backend_name, os.environ, scheduler_bin).cancel(job_ids)
    return bool(ids_by_allocation)


def _group_by_cancel_reason(
    state: LedgerState, indexes: Sequence[int], reason: str, include_descendants: bool
) -> dict[str, list[int]]:
    def select_cancellable(nodes: Iterable[int]) -> list[int]:
        return [
            node
            for node in nodes
            if node < len(state.runs)
            and node not in state.cancel_reasons
            and state.records[node].state in UNFINISHED_STATES
        ]

    selected = select_cancellable(indexes)
    # These are now cancelled for their own sake, so resubmitting an ancestor must not start them.
    indexes_by_reason = {reason: [*selected, *state.cascaded_cancels.intersection(indexes)]}
    if include_descendants:
        root_by_node = dict(zip(selected, selected, strict=True))
        for node, parent in dependencies.get_dependency_graph(state).iter_descendants(selected):
            if node not in root_by_node:
                root_by_node[node] = root_by_node[parent]
                cause = f"depends on {state.runs[root_by_node[node]]} (cancelled)"
                indexes_by_reason.setdefault(cause, []).extend(select_cancellable([node]))
    return {cause: group for cause, group in indexes_by_reason.items() if group}


def stop_runs(
    ledger: Ledger, indexes: Sequence[int], reason: str, include_descendants: bool = False
) -> StepReport:
    """Cancel runs, and wait up to STOP_TIMEOUT_SECONDS for the running ones to end."""
    with ledger.lock_for_update() as state:
        indexes_by_reason = _group_by_cancel_reason(state, indexes, reason, include_descendants)
        ledger.commit_entry(
            [
                CancelRequested([state.runs[index] for index in group], cause, cause != reason)
                for cause, group in indexes_by_reason.items()
            ]
        )
        report = run_step(ledger)
    awaited_indexes, backoff = (
        set(indexes).union(*indexes_by_reason.values()),
        Backoff(STOP_TIMEOUT_SECONDS),
    )
    while not report.problem:
        report = update_ledger(ledger, may_submit=True)
        have_stopped = awaited_indexes.isdisjoint(ledger.state.find_runs(RUNNING))
        if have_stopped or not backoff.wait_for_next_poll(max_interval=0.5):
            break
    return report


def _accept_changes(ledger: Ledger, indexes: list[int], rows: FrameRows) -> None:
    changes = FrameComparison(ledger, rows).changes_by_index
    changes_by_run = {
        ledger.state.runs[index]: changes[index] for index in indexes if index in changes
    }
    if changes_by_run:
        upgrade_ledger(ledger)
        ledger.commit_entry(group_accepted_changes(changes_by_run))


def accept_runs(dest_dir: str, runs: list[str] | None, rows: FrameRows | None) -> RunTable:
    if not (ledger := open_ledger(dest_dir)).is_created():
        ledger.refresh_state()
        return build_run_table(ledger)
    with ledger.lock_for_update() as state:
        overrides = dependencies.get_status_overrides(state)
        records: list[AnyRecord] = []
        for index in (indexes := find_indexes(state, runs)):
            record = state.records[index]
            status, reason = overrides.get(index) or (record.state, record.reason)
            if status not in _ACCEPTABLE_STATUSES:
                continue
            if record.started is not None and record.state not in UNFINISHED_STATES:
                run = RunState.from_record(record).update_attempt(basis_entry=state.entry_count + 1)
                run = run.override_outcome(DONE, f"accepted, although {status}: {reason}")
                records.append(run.to_record())
        ledger.commit_entry(records)
        if rows:
            _accept_changes(ledger, indexes, rows)
        return build_run_table(ledger, run_step(ledger))


def add_dependency(dest_dir: str, parent: str, child: str) -> AddedDependency:
    ledger = require_ledger(dest_dir)
    with ledger.lock_for_update() as state:
        resolver, run_count = dependencies.get_term_resolver(state), len(state.runs)
        matches = resolver.find_matching_runs(child, run_count)
        children = [index for index in matches if index not in state.removed_indexes]
        if not children or child.endswith(SAME_SEED_SUFFIX) or len(parent.split()) != 1:
            unknown_name = parent if children else child
            suggestion = format_suggestion(unknown_name, state.runs[:2000])
            raise Error(f"no run in {dest_dir} is named {unknown_name!r}{suggestion}")
        existing_terms = dependencies.get_dependencies(state)
        resolver.build_graph([*existing_terms, *((index, parent, run_count) for index in children)])
        # A run that is retried repeats its calls, so an existing dependency is not an error.
        terms_by_child = {
            index: parent
            for index in children
            if not state.removed_indexes.union(find_parent_indexes(state, index)).issuperset(
                resolver.find_parents(index, parent, run_count)
            )
        }
        additions, requeued_records = build_dependency_records(ledger, terms_by_child, run_count)
        if started_runs := [addition.run for addition in additions if addition.since_entry]:
            ledger.commit_entry(requeued_records)
            raise Error(f"{started_runs[0]} has already started, so it cannot wait for {parent}")
        ledger.commit_entry([*additions, *requeued_records])
        return AddedDependency(build_run_table(ledger), list(children))
