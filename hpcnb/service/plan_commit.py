"""Storing a plan in the ledger, and taking the first step."""

import os
import sys
import time
from collections.abc import Callable
from io import BytesIO

from hpcnb.control.advance import add_queue_statuses, run_step
from hpcnb.control.executor import StepReport
from hpcnb.control.strategies import get_strategy
from hpcnb.control.view import Caller
from hpcnb.errors import Error
from hpcnb.experiment.function_calls import FunctionCall
from hpcnb.experiment.pickling import read_shared_names
from hpcnb.ledger.compaction import compact_if_due
from hpcnb.ledger.records import (
    FORMAT,
    NO_SOURCES,
    AnyRecord,
    Plan,
    Program,
    RunSources,
    RunSpec,
    SettingsGroup,
)
from hpcnb.ledger.store import Ledger
from hpcnb.runs import environment
from hpcnb.runs.dependencies import get_effective_status, get_status_overrides
from hpcnb.runs.states import ACTIVE_STATUSES, FAILED, NEW, Phase, RunState
from hpcnb.service.fencing import build_dependency_records, fence_runs
from hpcnb.service.planning import PlanDraft
from hpcnb.service.settings_resolution import ResolvedRun, find_enclosing_run
from hpcnb.service.software import store_software
from hpcnb.service.sources.snapshot import store_modules, store_snapshot
from hpcnb.service.upgrade import upgrade_ledger
from hpcnb.system import files
lazy from hpcnb.display.markup import format_count
lazy from hpcnb.service.directory_moves import move_directories
lazy from hpcnb.service.run_control import stop_runs

MAX_STOP_ATTEMPTS = 3


def fence_inactive_runs(ledger: Ledger, indexes: list[int]) -> list[int]:
    """Fence runs that are about to be replaced, and return those that must be stopped first."""
    if not indexes:
        return []
    state, overrides = ledger.state, get_status_overrides(ledger.state)
    active_indexes = [
        index
        for index in indexes
        if get_effective_status(state, overrides, index) in ACTIVE_STATUSES
    ]
    return active_indexes or sorted(fence_runs(ledger, indexes))


def replace_runs[T](
    ledger: Ledger, find_indexes: Callable[[], list[int]], reason: str, commit: Callable[[], T]
) -> T:
    """Call `commit` under the lock, once the runs that `find_indexes` returns have stopped."""
    for _ in range(MAX_STOP_ATTEMPTS):
        with ledger.lock_for_update():
            run_step(ledger, may_submit=False)  # an earlier cancel must not stop these runs too
            if not (active_indexes := fence_inactive_runs(ledger, find_indexes())):
                return commit()
        stop_runs(ledger, active_indexes, reason)
    run = ledger.state.runs[active_indexes[0]]
    raise Error(f"{run} was cancelled, as {reason}, but has not stopped yet")


class _Table[T]:
    """A list of distinct objects, which are told apart by identity."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._indexes: dict[int, int] = {}

    def add_item(self, item: T) -> int:
        if (index := self._indexes.setdefault(id(item), len(self.items))) == len(self.items):
            self.items.append(item)
        return index


class _ProgramTable:
    """A plan's distinct programs. It stores each of their pickles once."""

    def __init__(self, ledger: Ledger, draft: PlanDraft) -> None:
        self._ledger, self._draft = ledger, draft
        self.indexes: dict[Program, int] = {}
        self._pickle_names: dict[int | None, str] = {None: ""}
        self._index_by_command: dict[str, int] = {}
        self._stored_shared_names: set[str] = set()
        self._last_call: tuple[FunctionCall, str, tuple[int, str]] | None = None

    def _store_shared_object(self, name: str) -> None:
        """Its name is already its digest, so it is not hashed again."""
        path, data = self._ledger.get_path("private", name), self._draft.batch.shared_objects[name]
        if os.path.exists(path) and os.path.getsize(path) == len(data):
            files.renew_mtime(path)
        else:
            files.write_atomically(path, data, mode=0o600)
        self._stored_shared_names.add(name)

    def _store_pickle(self, index: int | None) -> str:
        if index is not None and index not in self._pickle_names:
            data = self._draft.batch.pickles[index]
            for name in set(read_shared_names(BytesIO(data))) - self._stored_shared_names:
                self._store_shared_object(name)
            self._pickle_names[index] = self._ledger.store_private_file(data)
        return self._pickle_names[index]

    def _add_program(self, program: Program) -> int:
        return self.indexes.setdefault(program, len(self.indexes))

    def add_run(self, run: ResolvedRun) -> tuple[int, str]:
        """Return the index of the run's program, and the private file of its objects."""
        definition, command = run.definition, run.definition.command
        if call := definition.function:
            if not (last := self._last_call) or last[0] is not call or last[1] != command:
                function_name = self._store_pickle(call.function_index)
                index = self._add_program(Program(command, "", function_name, call.arguments))
                last = call, command, (index, self._store_pickle(call.objects_index))
                self._last_call = last
            return last[2]
        if command not in self._index_by_command:
            if spec := self._draft.find_stored_function(definition):
                return self._add_program(self._ledger.state.get_program(spec)), spec.objects
            script = "" if self._draft.scripts[command] == command else self._draft.scripts[command]
            self._index_by_command[command] = self._add_program(Program(command, script))
        return self._index_by_command[command], ""


def _store_context(ledger: Ledger, draft: PlanDraft) -> tuple[str, str, str]:
    """Return the plan's environment file, the user's state directory, and its software file."""
    if (parent := find_enclosing_run(ledger)) is not None:
        plan = ledger.state.plans[ledger.state.specs[parent].plan]
        return plan.environment, plan.state_directory, plan.software
    backend_names = {run.group.stored_settings.backend or "" for run in draft.runs}
    uses_nodes = any(get_strategy(name).uses_compute_nodes for name in backend_names)
    data = environment.encode_environment(environment.capture_environment(uses_nodes))
    state_directory = environment.get_state_directory()
    software = store_software(ledger, draft.runs[0].group.project_directory)
    return environment.store_environment(state_directory, data), state_directory, software


def _store_files(ledger: Ledger, draft: PlanDraft) -> None:
    snapshots = {id(run.snapshot): run.snapshot for run in draft.runs if run.snapshot}
    for snapshot in snapshots.values():
        store_snapshot(ledger.dest_dir, snapshot, draft.finder.project.reader)
    all_sources = {id(run.sources): run.sources for run in draft.runs if run.sources}
    store_modules(ledger.dest_dir, list(all_sources.values()))


def _commit_plan(ledger: Ledger, draft: PlanDraft) -> list[AnyRecord]:
    """Store the plan's files and move its directories. Return its records."""
    _store_files(ledger, draft)
    environment_path, state_directory, software = _store_context(ledger, draft)
    programs = _ProgramTable(ledger, draft)
    program_references = list(map(programs.add_run, draft.runs))
    if draft.directory_moves:
        move_directories(ledger, draft.removed_indexes, draft.directory_moves)
    number, specs = ledger.state.entry_count + 1, []
    groups, sources = _Table[SettingsGroup](), _Table[RunSources]()
    parent_lists = _Table[tuple[int, ...]]()
    for run, (program_index, objects) in zip(draft.runs, program_references, strict=True):
        definition, parents = run.definition, draft.parent_lists.get(run.definition.run)
        run_sources = run.sources or NO_SOURCES
        specs.append(
            RunSpec(
                definition.run, number, definition.name, definition.seed,
                groups.add_item(run.group), program_index, definition.parameters, definition.after,
                definition.as_typed, objects,
                -1 if run_sources is NO_SOURCES else sources.add_item(run_sources),
                parent_lists.add_item(parents) if parents else -1,
            )
        )  # fmt: skip
    plan = Plan(
        number, time.time(), sys.executable, environment_path, state_directory, draft.run_count,
        groups.items, list(programs.indexes), specs, FORMAT, sources.items,
        [[draft.all_runs[index] for index in parents] for parents in parent_lists.items], software,
    )  # fmt: skip
    return [plan, *draft.build_initial_records(number), *draft.carried_dependencies]


def _commit_draft(ledger: Ledger, draft: PlanDraft) -> None:
    if draft.runs or draft.accepted_changes:
        upgrade_ledger(ledger)
    records = _commit_plan(ledger, draft) if draft.runs else []
    records += draft.additional_records
    additions, requeued_records = build_dependency_records(
        ledger, draft.added_terms, draft.run_count, is_from_frame=True
    )
    ledger.commit_entry([*records, *additions, *requeued_records, *draft.accepted_changes])
    draft.finder.save_caches()


def launch_plan(ledger: Ledger, draft: PlanDraft) -> StepReport:
    """Commit a plan and run a step. The caller holds the lock, and has fenced the plan's runs."""
    _commit_draft(ledger, draft)
    caller = Caller(has_new_plan=True)
    if (parent := find_enclosing_run(ledger)) is not None:
        strategy = get_strategy(ledger.state.get_settings(parent).allocation.backend)
        caller = Caller(on_compute_node=strategy.uses_compute_nodes, has_new_plan=True)
    report = run_step(ledger, caller=caller)
    planned_runs = (run.definition.run for run in draft.runs)
    if report.rejected_runs and not report.rejected_runs.isdisjoint(planned_runs):
        unstarted_runs = format_count(_withdraw_plan(ledger, draft), "run")
        message = f"the scheduler rejected the job, and {unstarted_runs} did not start"
        raise Error(f"{message}: {report.rejection}")
    compact_if_due(ledger)
    return add_queue_statuses(ledger, report)


def _withdraw_plan(ledger: Ledger, draft: PlanDraft) -> int:
    """Return the plan's waiting runs to `new`, and count its runs that did not start.

    If they kept waiting, they would count as submitted, and keep the settings that were rejected.
    """
    records = ledger.state.records
    indexes = [ledger.state.run_indexes[run.definition.run] for run in draft.runs]
    waiting = {i for i in indexes if records[i].phase == Phase.READY and records[i].segment == 1}
    reason = "not submitted, as runs beside it were rejected"
    ledger.commit_entry(
        [
            RunState.from_record(records[index]).infer_outcome(NEW, reason).to_record()
            for index in sorted(waiting - fence_runs(ledger, waiting))
        ]
    )
    run_step(ledger)
    return sum(ledger.state.records[index].state in (NEW, FAILED) for index in indexes)
