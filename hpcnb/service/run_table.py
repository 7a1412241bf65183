"""A ledger's state as columns, which are patched instead of rebuilt when few records change."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.control.executor import StepReport
from hpcnb.control.pack_sizes import get_pack_key
from hpcnb.control.strategies import get_strategy
from hpcnb.control.watchdog_schedule import get_watchdog_subject
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.settings import AllocationSettings, Settings
from hpcnb.ledger.paths import get_job_tag
from hpcnb.ledger.records import RunRecord
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import Ledger
from hpcnb.runs.dependencies import find_releasable_trials, get_status_overrides
from hpcnb.runs.states import DONE, HELD, QUEUED, RUNNING, STATUS_TEXTS, WAITING
from hpcnb.service.replies import RunDefinitions, RunTable

type Columns = dict[str, np.ndarray]

_TEXT_FIELDS = ("state", "reason", "job_id", "host")
_INTEGER_FIELDS = ("attempt", "segment")
_FLOAT_FIELDS = ("exit_code", "started", "ended", "seconds")


def _to_object_array(values: Iterable[Any], count: int) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=count)


def _to_nullable_array(values: list[Any]) -> Any:
    types = set(map(type, values))
    if types in ({int, type(None)}, {bool, type(None)}):
        return pd.array(values, dtype="Int64" if int in types else "boolean")
    return pd.Series(values, dtype=object if len(types - {type(None)}) > 1 else None).array


def _build_record_columns(records: Sequence[RunRecord]) -> Columns:
    def read_field(field: str) -> np.ndarray:
        return _to_object_array(map(attrgetter(field), records), len(records))

    columns = {field: read_field(field) for field in _TEXT_FIELDS}
    columns |= {field: read_field(field).astype(np.int64) for field in _INTEGER_FIELDS}
    columns |= {field: read_field(field).astype(float) for field in _FLOAT_FIELDS}
    states = columns["state"]
    columns["is_done"] = states == DONE.value
    file_versions = map(attrgetter("file_versions"), records)
    columns["has_file_versions"] = np.fromiter(map(bool, file_versions), bool, len(records))
    columns["is_waiting"] = states == WAITING.value
    columns["is_in_job"] = (states == QUEUED.value) | (states == RUNNING.value)
    return columns


class CachedTable:
    def __init__(self, state: LedgerState, dest_dir: str) -> None:
        self.state, self.plan_count, self._dest_dir = state, len(state.plans), dest_dir
        self.removed_indexes = sorted(state.removed_indexes)
        self.release_count = state.release_count
        self.trial_indexes = list(map(state.run_indexes.__getitem__, state.trials))
        self._change_offset = len(state.change_log)
        plans = list(state.plans.values())
        plan_indexes = np.searchsorted([plan.number for plan in plans], self._read_integers("plan"))
        self._settings = [group.settings for plan in plans for group in plan.groups]
        group_offsets = np.cumsum([0] + [len(plan.groups) for plan in plans])
        self._group_indexes = group_offsets[plan_indexes] + self._read_integers("group_index")
        program_offsets = np.cumsum([0] + [len(plan.programs) for plan in plans])
        program_indexes = program_offsets[plan_indexes] + self._read_integers("program_index")
        commands = [program.command for plan in plans for program in plan.programs]
        defining_columns = {"command": _to_nullable_array(commands).take(program_indexes)}
        defining_columns |= self._build_parameter_columns()
        self.defining_columns = list(defining_columns)
        self.frame = self._build_definition_frame(defining_columns, dest_dir)
        self._fixed_columns = {
            "submitted": np.array([plan.time for plan in plans])[plan_indexes],
            "path": _to_object_array(map(f"{dest_dir}/".__add__, state.runs), len(state.runs)),
        }
        self._record_columns = _build_record_columns(state.records)

    def _read_integers(self, field: str) -> np.ndarray:
        specs = self.state.specs
        return np.fromiter(map(attrgetter(field), specs), dtype=np.int64, count=len(specs))

    def _build_parameter_columns(self) -> dict[str, Any]:
        rows = list(map(attrgetter("parameters"), self.state.specs))
        for index in self.removed_indexes:
            rows[index] = {}
        names = dict.fromkeys([*names for names in dict.fromkeys(map(tuple, rows))])
        return {name: _to_nullable_array([row.get(name) for row in rows]) for name in names}

    def _build_definition_frame(
        self, defining_columns: dict[str, Any], dest_dir: str
    ) -> pd.DataFrame:
        specs = self.state.specs
        columns = {
            "name": pd.Index(list(map(attrgetter("name"), specs)), dtype=str).array,
            "seed": self._read_integers("seed"),
            **defining_columns,
        }
        for field in ("as_typed", "after"):
            if any(texts := list(map(attrgetter(field), specs))):
                columns[field] = _to_nullable_array([text or None for text in texts])
        used_groups = np.flatnonzero(np.bincount(self._group_indexes, minlength=1))
        defaults = Settings().to_values()
        # `dest_dir` is where the ledger is now, which may not be where it was created.
        group_values = [
            settings.to_values() | {"dest_dir": dest_dir} for settings in self._settings
        ]
        for key in SETTING_COLUMNS.keys() - {"cpr", "resubmit"}:
            if any(group_values[group][key] != defaults[key] for group in used_groups):
                values = [None if group[key] == "" else group[key] for group in group_values]
                columns[key] = _to_nullable_array(values).take(self._group_indexes)
        order = [key for key in columns if key not in SETTING_COLUMNS]
        order += [key for key in SETTING_COLUMNS if key in columns]
        index = pd.Index(self.state.runs, name="run", dtype=str)
        return pd.DataFrame({key: columns[key] for key in order}, index=index, copy=False)

    @functools.cached_property
    def source_keys(self) -> np.ndarray:
        """A number for each run, equal for those with the same snapshot and `RunSources`."""
        source_indexes = self._read_integers("sources_index") + 1
        return np.asarray(
            self._group_indexes * (source_indexes.max(initial=0) + 1) + source_indexes
        )

    @property
    def is_done(self) -> np.ndarray:
        """Whether each run's stored status is `done`."""
        return self._record_columns["is_done"]

    @property
    def has_file_versions(self) -> np.ndarray:
        return self._record_columns["has_file_versions"]

    @property
    def has_runs_in_jobs(self) -> bool:
        return bool(self._record_columns["is_in_job"].any())

    def apply_changes(self) -> None:
        indexes = list(set(self.state.change_log[self._change_offset :]))
        self._change_offset = len(self.state.change_log)
        if indexes:
            records = [self.state.records[index] for index in indexes]
            for key, values in _build_record_columns(records).items():
                self._record_columns[key][indexes] = values

    def build_status_columns(self, report: StepReport) -> Columns:
        """Return copies of the records' columns, adjusted for dependencies and for the queue."""
        all_columns = self._fixed_columns | self._record_columns
        columns = {key: values.copy() for key, values in all_columns.items()}
        is_ready, is_in_job = columns.pop("is_waiting"), columns.pop("is_in_job")
        del columns["is_done"], columns["has_file_versions"]
        overrides = get_status_overrides(self.state)
        overridden_indexes = np.fromiter(overrides, dtype=np.intp, count=len(overrides))
        is_ready[overridden_indexes] = False
        self._describe_ready_runs(columns, is_ready, report)
        self._describe_runs_in_jobs(columns, np.flatnonzero(is_in_job).tolist(), report)
        if overrides:
            statuses = (STATUS_TEXTS[status] for status, _ in overrides.values())
            columns["state"][overridden_indexes] = _to_object_array(statuses, len(overrides))
            reasons = (reason for _, reason in overrides.values())
            columns["reason"][overridden_indexes] = _to_object_array(reasons, len(overrides))
        if self.state.unreleased_trials:
            self._describe_held_searches(columns)
        return columns

    def _describe_held_searches(self, columns: Columns) -> None:
        """A search whose slots all have held jobs makes no progress, so `wait` must return."""
        state, is_held = self.state, columns["state"] == HELD.value
        held_counts = Counter(
            state.specs[index].name
            for index in self.trial_indexes
            if is_held[index] and index not in state.unreleased_trials
        )
        for index in find_releasable_trials(state) if held_counts else ():
            name = state.specs[index].name
            if held_counts[name] >= state.searches[name].max_parallel:
                columns["state"][index] = HELD.value
                columns["reason"][index] = "the trials that have its search's slots are held"

    def _describe_ready_runs(
        self, columns: Columns, is_ready: np.ndarray, report: StepReport
    ) -> None:
        state, ready_groups = self.state, self._group_indexes[is_ready]
        pool_jobs: dict[AllocationSettings, list[str]] = {}
        for job, submission in state.get_live_jobs().items() if len(ready_groups) else ():
            if submission.kind == "pool" and not submission.is_for_other_path(self._dest_dir):
                pool_key = _get_pool_key(state.get_group(submission).settings)
                pool_jobs.setdefault(pool_key, []).append(job)
        status_by_group = np.full((len(self._settings), 2), "", dtype=object)
        for group in np.flatnonzero(np.bincount(ready_groups, minlength=1)):
            settings = self._settings[group]
            jobs = pool_jobs.get(_get_pool_key(settings), [])
            status_by_group[group] = _describe_ready_run(
                state, self._dest_dir, settings, jobs, report
            )
        columns["state"][is_ready], reasons = status_by_group[ready_groups].T
        columns["reason"][is_ready] = np.where(reasons == "", columns["reason"][is_ready], reasons)

    def _describe_runs_in_jobs(
        self, columns: Columns, indexes: list[int], report: StepReport
    ) -> None:
        state, reasons = self.state, columns["reason"]
        moved_tags = {
            tag for tag, item in state.submissions.items() if item.is_for_other_path(self._dest_dir)
        }
        has_notices = any(state.notices.values())
        for index in indexes:
            record = state.records[index]
            job_status = report.job_statuses.get(record.job)
            columns["job_id"][index] = record.job_id or state.job_ids.get(record.job, "")
            if report.is_unwritable:
                reasons[index] = f"stale: {report.problem}"
            elif report.problem:
                reasons[index] = f"stale: the scheduler can't be reached ({report.problem})"
            elif moved_tags and get_job_tag(record.job) in moved_tags:
                reasons[index] = "dest_dir has been moved; wait or advance replaces its job"
            elif record.job in state.missing_jobs:
                reasons[index] = "its job has left the queue; waiting for its record"
            elif job_status and job_status.state in ("queued", "held"):
                columns["state"][index] = HELD.value if job_status.state == "held" else record.state
                reasons[index] = job_status.detail or record.reason
            if has_notices and not report.problem:
                backend_name = state.get_settings(index).allocation.backend
                notices = [reasons[index], state.notices.get(get_watchdog_subject(backend_name))]
                if record.job not in state.job_ids:  # its submission got no reply
                    notices[0] = state.notices.get(backend_name) or notices[0]
                reasons[index] = "; ".join(filter(None, notices))


def _get_pool_key(settings: Settings) -> AllocationSettings:
    return get_pack_key(get_strategy(settings.allocation.backend).get_job_allocation(settings))


def _describe_ready_run(
    state: LedgerState, dest_dir: str, settings: Settings, pool_jobs: list[str], report: StepReport
) -> tuple[str, str]:
    """Return the status and reason of a run that could start, given its pool's jobs if any."""
    backend_name = settings.allocation.backend
    watchdog_notice = state.notices.get(get_watchdog_subject(backend_name), "")
    if pool_jobs:
        statuses = map(report.job_statuses.get, pool_jobs)
        held = [status for status in statuses if status and status.state == "held"]
        if len(held) == len(pool_jobs):
            return HELD.value, held[0].detail
        return QUEUED.value, watchdog_notice
    notice = "; ".join(filter(None, (state.notices.get(backend_name), watchdog_notice)))
    submissions = state.get_live_jobs().values()
    if not notice and all(submission.is_for_other_path(dest_dir) for submission in submissions):
        notice = "the experiment has no job; wait or advance submits one, once the queue has a slot"
    return WAITING.value, get_strategy(backend_name).explain_missing_job(settings, notice)


_cached_tables: weakref.WeakKeyDictionary[Ledger, CachedTable] = weakref.WeakKeyDictionary()


def get_cached_table(ledger: Ledger) -> CachedTable:
    """The caller holds the ledger's thread lock."""
    table, state = _cached_tables.get(ledger), ledger.state
    if (
        table is None
        or table.state is not state
        or (table.plan_count, len(table.removed_indexes), table.release_count)
        != (len(state.plans), len(state.removed_indexes), state.release_count)
    ):
        table = _cached_tables[ledger] = CachedTable(state, ledger.dest_dir)
    table.apply_changes()
    return table


def build_definitions(ledger: Ledger) -> RunDefinitions:
    with ledger.thread_lock:
        table = get_cached_table(ledger)
        return RunDefinitions(
            ledger.dest_dir,
            ledger.is_created(),
            table.frame,
            table.defining_columns,
            table.removed_indexes,
            table.trial_indexes,
        )


def build_run_table(ledger: Ledger, report: StepReport | None = None) -> RunTable:
    """Return the status from what has already been read."""
    report = report or StepReport()
    with ledger.thread_lock:
        columns = get_cached_table(ledger).build_status_columns(report)
        return RunTable(build_definitions(ledger), columns, report.problem)
