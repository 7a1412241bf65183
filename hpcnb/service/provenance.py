"""What each run was executed with."""

import functools
from collections.abc import Sequence
from typing import Any

from hpcnb.ledger.records import RunRecord, RunSpec
from hpcnb.ledger.state import LedgerState
from hpcnb.results.history import read_histories
from hpcnb.runs.parents import find_parent_indexes
from hpcnb.runs.states import DONE
from hpcnb.service.monitoring import require_ledger
from hpcnb.service.replies import Provenance, RunVersions
from hpcnb.service.software import read_software
from hpcnb.service.sources.comparison import DIRECTORY_ENTRIES
from hpcnb.service.sources.figures import is_figure
from hpcnb.service.sources.format1 import Baseline, is_format1_function
from hpcnb.service.sources.project import Project, has_project_as_config_dir


class _SourceLister:
    def __init__(self, project: Project, state: LedgerState) -> None:
        self._project, self._state = project, state
        self.baseline = Baseline(project, state)
        self._versions: dict[tuple[object, ...], dict[str, str]] = {}

    def list_versions(self, spec: RunSpec, record: RunRecord) -> dict[str, str]:
        """Return each source file's version. The path of one in config_dir is relative to that."""
        sources, group = self.baseline.get_sources(spec), self._state.get_group(spec)
        if (key := (group.snapshot, id(sources), record.file_versions)) not in self._versions:
            manifest = self.baseline.get_manifest(group)
            versions = {
                path: item for path, item in manifest.items() if item not in DIRECTORY_ENTRIES
            }
            for path, version in (sources.files | dict(record.file_versions)).items():
                if version:
                    versions[self._project.get_full_path(path)] = version
            if sources.image_version:
                versions["container_image"] = sources.image_version
            self._versions[key] = versions | dict(sources.modules.values())
        return self._versions[key]


def _parse_claim_name(claim_name: str) -> tuple[int, str]:
    plan, _, run = claim_name.split(".", 2)
    return int(plan), run


def read_provenance(dest_dir: str, runs: Sequence[str]) -> Provenance:
    ledger = require_ledger(dest_dir)
    with ledger.thread_lock:
        state = ledger.refresh_state()
        indexes = [state.run_indexes[run] for run in runs]
        origins = {
            index: _parse_claim_name(origin)
            for index in indexes
            if (origin := state.records[index].origin)
        }
        histories = read_histories(dest_dir, list({run for _, run in origins.values()}))
        lister = _SourceLister(Project(ledger), state)
        get_software = functools.cache(functools.partial(read_software, ledger))
        rows: list[dict[str, Any]] = []
        for index in indexes:
            spec, record, decisions = state.specs[index], state.records[index], []
            if index in origins:
                plan, run = origins[index]
                decisions.append("restored" if run == spec.run else f"renamed from {run}")
                spec = histories[run].specs.get(plan, spec)
                record = histories[run].outcomes.get(record.origin, record)
            decisions += _describe_decisions(state, index)
            software = get_software(state.plans[spec.plan].software)
            rows.append(
                {
                    "command": state.get_program(spec).command,
                    "parameters": dict(spec.parameters),
                    "sources": lister.list_versions(spec, record),
                    "parents": [state.runs[parent] for parent in find_parent_indexes(state, index)],
                    "git_commit": software.git_commit,
                    "git_dirty": software.git_dirty,
                    "python": software.python,
                    "packages": software.packages,
                    "decisions": "; ".join(decisions),
                }
            )
        return Provenance(rows)


def _describe_decisions(state: LedgerState, index: int) -> list[str]:
    record = state.records[index]
    decisions = [
        f"kept, although {text}" for text in state.accepted_changes.get(index, {}).values()
    ]
    if index in state.kept_digests:
        decisions.append("kept, although it had changed")
    if record.state == DONE and record.reason:  # only `accept` gives a finished run a reason
        decisions.append(record.reason)
    return decisions


def number_versions(dest_dir: str, runs: Sequence[str]) -> RunVersions:
    """Two runs of a name differ in version if they had different commands or versions of a file."""
    ledger = require_ledger(dest_dir)
    with ledger.thread_lock:
        state, indexes_by_name = ledger.state, dict[str, list[int]]()
        for index in map(state.run_indexes.__getitem__, runs):
            indexes_by_name.setdefault(state.specs[index].name, []).append(index)
        lister, by_run = _SourceLister(Project(ledger), state), dict[str, int]()
        for indexes in indexes_by_name.values():
            if len({(state.specs[i].plan, state.records[i].file_versions) for i in indexes}) > 1:
                numbers = _number_name(state, lister, indexes)
                if max(numbers.values()) > 1:
                    by_run |= numbers
        return RunVersions(by_run)


def _number_name(state: LedgerState, lister: _SourceLister, indexes: list[int]) -> dict[str, int]:
    versions: list[dict[str, str]] = []
    number_by_key: dict[tuple[object, ...], int] = {}
    commands_by_plan: dict[int, set[str]] = {}
    for index in indexes:
        spec = state.specs[index]
        command = lister.baseline.get_sources(spec).function_text or state.get_program(spec).command
        commands_by_plan.setdefault(spec.plan, set()).add(command)
    # Seeds that one plan gave different commands differ by design, and not as versions.
    compares_commands = all(len(commands) == 1 for commands in commands_by_plan.values())
    numbers = {}
    for index in sorted(
        indexes, key=lambda i: (state.specs[i].plan, state.records[i].started or 0)
    ):
        spec, record = state.specs[index], state.records[index]
        files = lister.list_versions(spec, record)
        if (key := (spec.plan, id(files))) not in number_by_key:
            is_project = has_project_as_config_dir(state.get_group(spec))
            sources = {
                path: item for path, item in files.items() if not (is_project and is_figure(path))
            }
            if compares_commands:
                [command] = commands_by_plan[spec.plan]
                sources["\0format 1" if is_format1_function(command) else "\0"] = command
            number_by_key[key] = _merge_version(versions, sources)
        numbers[spec.run] = number_by_key[key]
    return numbers


def _merge_version(versions: list[dict[str, str]], sources: dict[str, str]) -> int:
    """Add `sources` to the first version that it does not contradict, and return its number."""
    for number, version in enumerate(versions, 1):
        if all(version.get(path, item) == item for path, item in sources.items()):
            version.update(sources)
            return number
    versions.append(sources)
    return len(versions)
