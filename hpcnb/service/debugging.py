"""The handler of `debug_run`: submit one run to a temporary experiment that resembles its own."""

import itertools
import os
import shlex
import tempfile
from pathlib import Path

from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.experiment.definitions import DefinitionBatch, RunDefinition
from hpcnb.experiment.settings import RESOURCE_KEYS
from hpcnb.ledger.state import LedgerState
from hpcnb.ledger.store import open_ledger
from hpcnb.runs.dependencies import get_effective_status, get_status_overrides
from hpcnb.runs.directory import copy_entry
from hpcnb.runs.parents import PARENTS_VARIABLE, find_parent_indexes
from hpcnb.runs.states import DONE
from hpcnb.runs.variables import get_setting_value, select_argument_values
from hpcnb.service.changes import ChangeFinder
from hpcnb.service.frame_parents import FrameParents
from hpcnb.service.parameter_changes import inherit_number_types
from hpcnb.service.planning import PlanDraft
from hpcnb.service.replies import DebugCall, DebugRun
from hpcnb.service.requests import StartDebugRun, Submit
from hpcnb.service.settings_resolution import ResolvedRun, SettingsResolver
from hpcnb.service.sources.project import Project
from hpcnb.service.submit import submit_runs

_MAX_COPIED_BYTES = 100 * 2**20
_MIN_COUNTED_BYTES = 10_000  # of one file, which limits their number too
_KEPT_SETTINGS = (
    *RESOURCE_KEYS, "config_dir", "inputs", "source_files", "queue", "account", "feature",
)  # fmt: skip


def start_debug_run(request: StartDebugRun) -> DebugRun:
    """A function is not called here: its run only prepares the directory and the environment."""
    ledger, [definition] = open_ledger(request.dest_dir), request.batch.runs
    project = Project(ledger)
    resolver = SettingsResolver(project, request.batch, request.overrides, dry_run=True)
    with ledger.thread_lock:
        state, base_group = ledger.refresh_state(), None
        if (index := state.find_index(definition.run)) is not None:
            base_group = state.get_group(state.specs[index])
            definition = inherit_number_types(definition, state.specs[index])
        run = resolver.resolve_run(definition, base_group)
        parents = _find_finished_parents(state, definition)
        draft = PlanDraft(ChangeFinder(project, state), request.batch)
        root = Path(tempfile.mkdtemp(prefix="hpcnb-debug-")).resolve()
        call = _describe_call(draft, run, root)
    dest_dir = _mirror_experiment(root, Path(ledger.dest_dir), definition.run, parents)
    parents_file = root / ".parents"
    parents_file.write_text("".join(f"{dest_dir}/{parent}\n" for parent in parents))
    keys = _KEPT_SETTINGS if call else (*_KEPT_SETTINGS, "expect_file", "expect_log")
    overrides = {key: value for key in keys if (value := get_setting_value(run.group, key))}
    setup = f"export {PARENTS_VARIABLE}={shlex.quote(str(parents_file))}"
    overrides |= {
        "backend": "local", "setup": f"{setup}\n{run.group.stored_settings.setup}", "nodes": 1,
        "retries": 0, "scratch": False, "checkpoint": "cooperative",
        "max_walltime": None, "max_mem_request": None,
        "slots": 1,  # it must not wait for the cores of the user's experiments
    }  # fmt: skip
    definition = replace(definition, after="", settings_index=0)
    if call:
        command = f"env -0 > {shlex.quote(call.environment_path)}"
        definition = RunDefinition(
            definition.run, definition.name, definition.seed, command, {}, "", "", 0
        )
    submit_runs(
        Submit(dest_dir, DefinitionBatch([definition], [{}]), overrides, "refuse", "submit")
    )
    return DebugRun(dest_dir, parents, call)


def _find_finished_parents(state: LedgerState, definition: RunDefinition) -> list[str]:
    index = state.run_indexes.get(definition.run)
    if index is not None and state.specs[index].after == definition.after:
        indexes = list(find_parent_indexes(state, index))
    else:
        new_runs = [(definition.name, definition.seed)] if index is None else []
        resolver = FrameParents(state, new_runs, [], ()).resolver
        child = len(state.runs) if index is None else index
        indexes = []
        for term, matches in resolver.iter_parent_groups(
            (child, definition.after, len(state.runs))
        ):
            if not (matches := tuple(i for i in matches if i not in state.removed_indexes)):
                raise Error(f"{definition.run} is after {term}, which has not been submitted")
            indexes += matches
    overrides = get_status_overrides(state)
    for parent in indexes:
        if (status := get_effective_status(state, overrides, parent)) != DONE:
            raise Error(
                f"{definition.run} needs its parent {state.runs[parent]}, which is {status}"
            )
    return [state.runs[parent] for parent in dict.fromkeys(indexes)]


def _describe_call(draft: PlanDraft, run: ResolvedRun, root: Path) -> DebugCall | None:
    definition, paths = run.definition, []
    if call := definition.function:
        names, module_names = call.arguments, list(call.modules)
        for name, data in draft.batch.shared_objects.items():
            (root / name).write_bytes(data)
        for index in (call.function_index, call.objects_index):
            paths.append("" if index is None else f"{root}/.pickle-{index}")
            if index is not None:
                Path(paths[-1]).write_bytes(draft.batch.pickles[index])
    elif spec := draft.find_stored_function(definition):
        program, ledger = draft.state.get_program(spec), draft.finder.project.ledger
        names = program.arguments
        module_names = list(draft.finder.files.baseline.get_sources(spec).modules)
        paths = [
            name and ledger.get_path("private", name) for name in (program.function, spec.objects)
        ]
    else:
        return None
    arguments = select_argument_values(definition, run.group, names)
    return DebugCall(paths[0], paths[1], names, arguments, module_names, f"{root}/.environment")


def _mirror_experiment(root: Path, dest_dir: Path, run: str, parents: list[str]) -> str:
    """Return a dest_dir in `root` from which `../NAME` and `../../NAME` resolve as usual."""
    (mirror := root / dest_dir.name).mkdir()
    for entry in dest_dir.parent.iterdir() if dest_dir.parent.is_dir() else ():
        if not os.path.lexists(root / entry.name):
            (root / entry.name).symlink_to(entry)
    byte_budget, parent_names = _MAX_COPIED_BYTES, set(parents)
    for entry in dest_dir.iterdir() if dest_dir.is_dir() else ():
        if entry.name == run or entry.name.startswith("."):
            continue
        # The run may write to these, and a link would let it change the experiment.
        if entry.name in parent_names or entry.is_file():
            byte_budget -= _count_bytes(entry, byte_budget)
            if byte_budget >= 0:
                copy_entry(str(entry), str(mirror / entry.name))
                continue
        (mirror / entry.name).symlink_to(entry)
    return str(mirror)


def _count_bytes(path: Path, limit: int) -> int:
    """Return the size of a file or a tree, or a partial sum that exceeds `limit`."""
    byte_count = 0
    for entry in itertools.chain([path], path.rglob("*")):
        byte_count += max(entry.lstat().st_size, _MIN_COUNTED_BYTES)
        if byte_count > limit:
            break
    return byte_count
