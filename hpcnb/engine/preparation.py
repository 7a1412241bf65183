"""Preparing a run's directory for a segment."""

import msgspec

from hpcnb.ledger.manifest import RunAssignment
from hpcnb.ledger.paths import get_ledger_path, get_module_snapshot_path
from hpcnb.runs import layout
from hpcnb.runs.directory import copy_to_backup, create_run_directory
from hpcnb.runs.variables import select_argument_values
from hpcnb.system import files
lazy from hpcnb.runs.snapshots import StoredSnapshot

_MAX_CALL_VARIABLE_LENGTH = 8192


def describe_call(dest_dir: str, assignment: RunAssignment) -> tuple[str, bytes]:
    """Return a function's `CallDescription`: as a variable's value, or else as a file's content."""
    spec, program, group = assignment.spec, assignment.program, assignment.group
    if not program.function:
        return "", b""
    private_directory = get_ledger_path(dest_dir, "private")
    modules = {
        name: (get_module_snapshot_path(dest_dir, path, version), path)
        for name, (path, version) in assignment.sources.modules.items()
    }
    data = msgspec.json.encode((
        f"{private_directory}/{program.function}",
        spec.objects and f"{private_directory}/{spec.objects}",
        select_argument_values(spec, group, program.arguments),
        modules,
        spec.seed,
        group.project_directory,
        group.stored_settings.config_dir or "",
    ))  # fmt: skip
    return ("", data) if len(data) > _MAX_CALL_VARIABLE_LENGTH else (data.decode(), b"")


def prepare_run_directory(
    dest_dir: str,
    assignment: RunAssignment,
    script: str,
    call_data: bytes,
    snapshot: StoredSnapshot | None,
) -> str:
    """Create or reuse the directory, and write the script. Return the attempt's backup name.

    Nothing is synced: only this host reads these files, and each segment writes them again.
    """
    record = assignment.record
    run_directory, backup_name = f"{dest_dir}/{record.run}", record.backup_name
    if record.adopts_directory:  # the program may miss its checkpoint, and overwrite its output
        backup_name = copy_to_backup(dest_dir, record)
    if record.segment == 1:
        backup_name = create_run_directory(dest_dir, record)
        if snapshot:
            snapshot.copy_entries(run_directory)
    else:
        for name in (layout.STOP_FILE, layout.RESTORE_FAILED_FILE, layout.CALL_FILE):
            files.remove_if_exists(f"{run_directory}/{name}")
    contents = [(layout.SCRIPT_FILE, script.encode(), 0o777)]
    if assignment.program.function:
        contents.append((layout.RESULT_NAME_FILE, b"", 0o666))
    if call_data:
        contents.append((layout.CALL_FILE, call_data, 0o666))
    for name, data, mode in contents:
        files.retry_transient_errors(files.write_in_place, f"{run_directory}/{name}", data, mode)
    return backup_name
