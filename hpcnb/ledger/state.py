"""The state of an experiment: a pure fold of its records.

Entries are applied in order. Journals hold only records that can be applied in any order, at any
time, and more than once.
"""

from operator import attrgetter
lazy from collections.abc import Callable, Hashable, Iterable
lazy from typing import Any, Self

import msgspec
from msgspec.structs import asdict, replace

from hpcnb.ledger.paths import get_job_tag
from hpcnb.ledger.records import (
    NO_SOURCES,
    AnyRecord,
    CancelRequested,
    ChangesAccepted,
    ChangesKept,
    DependencyAdded,
    DispatchNotice,
    EngineStartFailures,
    FinalEmailHandled,
    FormatUpgraded,
    JobEnded,
    JobInterrupted,
    JobMissing,
    Plan,
    Program,
    QueueLimit,
    RunRecord,
    RunSources,
    RunSpec,
    SettingsGroup,
    Submission,
    SubmissionAccepted,
)
from hpcnb.ledger.search_records import (
    SamplerSaved,
    Search,
    SearchDefined,
    Trial,
    TrialConcluded,
    TrialReleased,
)
lazy from hpcnb.experiment.settings import Settings
lazy from hpcnb.ledger.manifest import RunAssignment

# The stored values of `RunRecord.state` that the fold's indexes depend on.
UNFINISHED_STATES = frozenset(("waiting", "queued", "running"))
_DONE_STATE, _REMOVED_STATE = "done", "removed"
MAX_ENGINE_RUN_COUNT = 25_000

_STORED_FIELD_NAMES = {
    "entry_count": "entries",
    "journal_offsets": "offsets",
    "records": "marks",
    "records_without_plan": "early",
    "added_dependencies": "afters",
    "cancel_reasons": "cancels",
    "kept_digests": "kept",
    "job_ids": "ids",
    "missing_jobs": "missing",
    "interrupted_jobs": "interrupted",
    "ended_jobs": "left",
    "queue_limits": "limits",
    "start_failures": "misfires",
    "last_emailed_plan": "mailed",
}


class LedgerState(msgspec.Struct, dict=True, rename=_STORED_FIELD_NAMES):
    """The fields are a summary file's content. A run's index is its order of first submission."""

    entry_count: int = 0
    journal_offsets: dict[str, int] = {}  # how many bytes of each journal have been applied
    plans: dict[int, Plan] = {}  # without their specs
    specs: list[RunSpec] = []
    records: list[RunRecord] = []
    records_without_plan: dict[str, RunRecord] = {}  # read before the entry of their plan
    added_dependencies: dict[int, list[DependencyAdded]] = {}
    cancel_reasons: dict[int, str] = {}
    kept_digests: dict[int, str] = {}
    submissions: dict[str, Submission] = {}
    job_ids: dict[str, str] = {}
    missing_jobs: dict[str, JobMissing] = {}
    interrupted_jobs: set[str] = set()
    ended_jobs: set[str] = set()
    notices: dict[str, str] = {}
    queue_limits: dict[str, QueueLimit] = {}
    start_failures: dict[str, EngineStartFailures] = {}
    last_emailed_plan: int = 0
    accepted_changes: dict[int, dict[str, str]] = {}
    cascaded_cancels: set[int] = set()
    removed_indexes: set[int] = set()  # a removed run keeps its index
    upgraded_python: str = ""
    submit_failures: dict[str, DispatchNotice] = {}  # the records behind `notices`
    searches: dict[str, Search] = {}
    sampler_files: dict[str, str] = {}  # by the search's name
    trials: dict[str, Trial] = {}  # by run. The sampled ones are in the order of their sampling
    unreleased_trials: set[int] = set()  # these must not start
    release_count: int = 0

    def __post_init__(self) -> None:
        self.runs: list[str] = list(map(attrgetter("run"), self.specs))
        self.run_indexes = dict(zip(self.runs, range(len(self.runs)), strict=True))
        self._unfinished_indexes = {
            index for index, record in enumerate(self.records) if record.state in UNFINISHED_STATES
        }
        # For incremental readers: the indexes whose records changed, in order, and a counter of
        # the changes to the set of runs, to their dependencies, or to a finished parent.
        self.change_log: list[int] = []
        self.graph_version = 0
        self._cache: dict[Hashable, Any] = {}
        self._graph_cache: dict[Hashable, Any] = {}

    @property
    def is_large(self) -> bool:
        """Whether it needs more memory than an engine may use."""
        return len(self.runs) > MAX_ENGINE_RUN_COUNT

    def get_cached[T](self, key: Hashable, compute_value: Callable[[Self], T]) -> T:
        """Memoize a pure function of the state until the next record is applied."""
        if key not in self._cache:
            self._cache[key] = compute_value(self)
        value: T = self._cache[key]
        return value

    def get_graph_cached[T](self, key: Hashable, compute_value: Callable[[Self], T]) -> T:
        """Memoize a pure function of the state until `graph_version` changes."""
        if key not in self._graph_cache:
            self._graph_cache[key] = compute_value(self)
        value: T = self._graph_cache[key]
        return value

    def preview_records(self, records: Iterable[RunRecord]) -> LedgerState:
        """Return a read-only copy of the state with `records` applied."""
        preview = LedgerState(**asdict(self))
        preview.records, preview.removed_indexes = list(self.records), set(self.removed_indexes)
        preview.trials, preview.unreleased_trials = dict(self.trials), set(self.unreleased_trials)
        preview.apply_records(records)
        return preview

    def apply_records(self, records: Iterable[AnyRecord]) -> None:
        for record in records:
            self._cache.clear()
            match record:
                case RunRecord():
                    self._apply_run_record(record)
                case JobEnded():
                    self.ended_jobs.add(record.job)
                    self.missing_jobs.pop(record.job, None)
                case Plan():
                    self._apply_plan(record)
                case DependencyAdded():
                    index = self.run_indexes[record.run]
                    self.added_dependencies.setdefault(index, []).append(record)
                    self._invalidate_graph()
                case CancelRequested():
                    self._apply_cancellation(record)
                case ChangesAccepted():
                    for index in map(self.run_indexes.__getitem__, record.runs):
                        accepted = self.accepted_changes.get(index, {})
                        self.accepted_changes[index] = accepted | record.descriptions
                case FormatUpgraded():
                    self.upgraded_python = record.python
                case ChangesKept():
                    for run, digest in record.digests.items():
                        self.kept_digests[self.run_indexes[run]] = digest
                case Submission():
                    self.submissions[record.tag] = record
                case SubmissionAccepted():
                    self.job_ids.update(record.job_ids)
                case JobMissing() if record.since is None or record.job in self.ended_jobs:
                    self.missing_jobs.pop(record.job, None)
                case JobMissing():
                    self.missing_jobs[record.job] = record
                case JobInterrupted():
                    self.interrupted_jobs.add(record.job)
                case DispatchNotice():
                    self.notices[record.subject] = record.text
                    self.submit_failures[record.subject] = record
                case QueueLimit():
                    self.queue_limits[record.backend] = record
                case EngineStartFailures():
                    self.start_failures[record.backend] = record
                case FinalEmailHandled():
                    self.last_emailed_plan = record.plan
                case SearchDefined():
                    self.searches[record.search.name] = record.search
                    self.trials |= dict.fromkeys(record.new_runs, Trial())
                    self.unreleased_trials.update(self.run_indexes[run] for run in record.new_runs)
                case TrialReleased():
                    self._apply_release(record)
                case TrialConcluded():
                    self.trials[record.run] = replace(
                        self.trials[record.run],
                        outcome_key=record.outcome_key,
                        result=record.result,
                    )
                case SamplerSaved():
                    self.sampler_files[record.search_name] = record.file_name

    def _apply_release(self, record: TrialReleased) -> None:
        self.unreleased_trials.discard(index := self.run_indexes[record.run])
        if record.sampled:
            del self.trials[record.run]
            self.trials[record.run] = record.sampled
            self._assign_trial_parameters(index)
        self.release_count += 1
        self._invalidate_graph()

    def _assign_trial_parameters(self, index: int) -> None:
        spec = self.specs[index]
        if (trial := self.trials[spec.run]).parameters is not None:
            parameters = spec.parameters | trial.parameters
            self.specs[index] = replace(spec, parameters=parameters, as_typed=trial.as_typed)

    def _invalidate_graph(self) -> None:
        self.graph_version += 1
        self._graph_cache.clear()

    def _apply_cancellation(self, record: CancelRequested) -> None:
        indexes = list(map(self.run_indexes.__getitem__, record.runs))
        self.cancel_reasons.update(dict.fromkeys(indexes, record.reason))
        if record.is_cascaded:
            self.cascaded_cancels.update(indexes)
        else:
            self.cascaded_cancels.difference_update(indexes)

    def _apply_run_record(self, record: RunRecord) -> None:
        index = self.run_indexes.get(record.run)
        if index is None or record.plan > self.specs[index].plan:
            previous = self.records_without_plan.get(record.run)
            if previous is None or record.supersedes_record(previous):
                self.records_without_plan[record.run] = record
        elif record.supersedes_record(previous := self.records[index]):
            self.records[index] = record
            self.change_log.append(index)
            if record.state in UNFINISHED_STATES:
                self._unfinished_indexes.add(index)
            else:
                self._unfinished_indexes.discard(index)
            if record.state == _REMOVED_STATE:
                self.removed_indexes.add(index)
                self.trials.pop(record.run, None)
                self.unreleased_trials.discard(index)
                self._invalidate_graph()
            elif previous.state in (_DONE_STATE, _REMOVED_STATE):
                self.removed_indexes.discard(index)
                self._invalidate_graph()

    def _apply_plan(self, plan: Plan) -> None:
        self.plans[plan.number] = replace(plan, specs=[])
        for spec in plan.specs:
            record = RunRecord(spec.run, plan.number)
            index = self.run_indexes.setdefault(spec.run, len(self.runs))
            self._unfinished_indexes.add(index)
            if index == len(self.runs):
                self.runs.append(spec.run)
                self.specs.append(spec)
                self.records.append(record)
            else:
                self.specs[index], self.records[index] = spec, record
                for superseded in (
                    self.added_dependencies, self.cancel_reasons, self.kept_digests,
                    self.accepted_changes,
                ):  # fmt: skip
                    superseded.pop(index, None)
                self.cascaded_cancels.discard(index)
                if spec.run in self.trials:  # it keeps its parameters, but needs a slot again
                    self.unreleased_trials.add(index)
                    self._assign_trial_parameters(index)
                self.removed_indexes.discard(index)
        deferred_records, self.records_without_plan = self.records_without_plan, {}
        self.apply_records(deferred_records.values())
        self._invalidate_graph()

    def get_group(self, owner: RunSpec | Submission) -> SettingsGroup:
        group = self.plans[owner.plan].groups[owner.group_index]
        return group.apply_limits(owner.raised_limits) if isinstance(owner, Submission) else group

    def get_settings(self, index: int) -> Settings:
        """Return the settings of a run's next turn."""
        spec = self.specs[index]
        group = self.plans[spec.plan].groups[spec.group_index]
        return group.apply_limits(self.records[index].raised_limits).settings

    def get_settings_key(self, index: int) -> Hashable:
        """Return a value that is cheap to hash, and equal only for runs with equal settings."""
        spec = self.specs[index]
        return spec.plan, spec.group_index, self.records[index].raised_limits

    def get_program(self, spec: RunSpec) -> Program:
        return self.plans[spec.plan].programs[spec.program_index]

    def get_sources(self, spec: RunSpec) -> RunSources:
        if spec.sources_index < 0:
            return NO_SOURCES
        return self.plans[spec.plan].sources[spec.sources_index]

    def find_index(self, run: str) -> int | None:
        """Return the index of a run that is in the experiment, and has not been removed."""
        index = self.run_indexes.get(run)
        return None if index in self.removed_indexes else index

    def get_engine_python(self, plan: Plan) -> str:
        return (plan.format == 1 and self.upgraded_python) or plan.python

    def build_assignment(self, index: int, record: RunRecord) -> RunAssignment:
        spec = self.specs[index]
        plan = self.plans[spec.plan]
        program = plan.programs[spec.program_index]
        group = plan.groups[spec.group_index].apply_limits(record.raised_limits)
        assignment = RunAssignment(
            record, spec, program, group, plan.python, plan.environment, self.get_sources(spec)
        )
        if spec.run in self.trials:
            return replace(assignment, search=self.searches[spec.name])
        return assignment

    def find_runs(self, *states: str) -> list[int]:
        """Return the indexes of the runs whose stored state is one of `states`, in order."""
        records, selected_states = self.records, frozenset(map(str, states))
        only_unfinished = selected_states <= UNFINISHED_STATES
        candidates = sorted(self._unfinished_indexes) if only_unfinished else range(len(records))
        return [index for index in candidates if records[index].state in selected_states]

    def get_live_jobs(self) -> dict[str, Submission]:
        """Return each job that is not recorded as ended."""
        return self.get_cached("live_jobs", LedgerState._find_live_jobs)

    def _find_live_jobs(self) -> dict[str, Submission]:
        return {
            job: submission
            for submission in self.submissions.values()
            for job in submission.list_jobs()
            if job not in self.ended_jobs
        }

    def has_job_ended(self, job: str) -> bool:
        return job in self.ended_jobs or get_job_tag(job) not in self.submissions

    def drop_ended_submissions(self) -> list[str]:
        """Remove the submissions whose jobs have all ended, and return their tags."""
        tags = [
            tag
            for tag, submission in self.submissions.items()
            if self.ended_jobs.issuperset(submission.list_jobs())
        ]
        for tag in tags:
            del self.submissions[tag]
        self.ended_jobs = {job for job in self.ended_jobs if get_job_tag(job) in self.submissions}
        self.interrupted_jobs = {
            job for job in self.interrupted_jobs if not self.has_job_ended(job)
        }
        self.job_ids = {
            job: job_id for job, job_id in self.job_ids.items() if not self.has_job_ended(job)
        }
        return tags
