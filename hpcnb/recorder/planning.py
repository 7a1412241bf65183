"""Preparing a recording: its job id, its manifest and the options of each node's logger."""

import os
import time
from pathlib import Path

from msgspec.structs import asdict, replace

from hpcnb.recorder import allocation, paths
from hpcnb.recorder.allocation import Environment, Node
from hpcnb.recorder.diagnostics import TelemetryError, print_warning
from hpcnb.recorder.formats import encode_indented_json, format_timestamp
from hpcnb.recorder.options import OUTPUT_DIRECTORY_VARIABLE, LoggerOptions
from hpcnb.recorder.records import Manifest, ManifestEntry
from hpcnb.system.files import write_atomically


def build_job_options(environment: Environment, pid: int, output: str | None) -> LoggerOptions:
    """Return the default options for recording the job whose script is the process `pid`."""
    walltime_seconds, memory_bytes = allocation.query_job_limits(environment)
    default_directory = environment.get(OUTPUT_DIRECTORY_VARIABLE, "")
    return LoggerOptions(
        **asdict(allocation.get_job_identity(environment, pid)),
        output=paths.resolve_output_template(output, default_directory),
        tree_pid=pid,
        booked_walltime=walltime_seconds,
        booked_mem=memory_bytes,
    )


def _reserve_job_id(directory: Path, base_id: str) -> str:
    """Create an empty manifest under the first unused id of `base_id`, `base_id-2`, and so on."""
    job_id, recording_number = base_id, 1
    while True:
        try:
            paths.get_manifest_path(directory, job_id).touch(exist_ok=False)
        except FileExistsError:
            recording_number += 1
            job_id = f"{base_id}-{recording_number}"
        else:
            return job_id


def _build_name_template(
    directory: Path, requested_name: str, options: LoggerOptions, nodes: list[Node]
) -> str:
    """Extend `requested_name` so that every stream has a distinct, unused file name."""
    stem, extension = os.path.splitext(requested_name)
    if len(nodes) > 1 and "{host}" not in requested_name:
        stem += "_{host}"
    if (directory / paths.expand_template(stem + extension, nodes[0].name, options)).exists():
        stem += "_{jobid}"
    return stem + extension


def _write_manifest(
    directory: Path, name_template: str, options: LoggerOptions, nodes: list[Node]
) -> None:
    entries = []
    for rank, node in enumerate(nodes):
        stream_name = paths.expand_template(name_template, node.name, options)
        summary_name = stream_name + paths.SUMMARY_SUFFIX
        hostname = paths.shorten_hostname(node.name)
        entries.append(ManifestEntry(hostname, rank, stream_name, summary_name))
    manifest = Manifest(
        **options.get_identity_fields(),
        created=format_timestamp(time.time()),
        nodes_expected=len(nodes),
        merged_summary=paths.get_merged_summary_path(directory, options.job_id).name,
        files=entries,
    )
    manifest_path = paths.get_manifest_path(directory, options.job_id)
    write_atomically(manifest_path, encode_indented_json(manifest))


def prepare_recording(
    options: LoggerOptions, nodes: list[Node]
) -> tuple[Path, list[LoggerOptions]]:
    """Write the manifest. Return the output directory, and the options of each node's logger."""
    directory_template, requested_name = os.path.split(options.output)
    if "{host}" in directory_template:
        raise TelemetryError(
            f"{{host}} is valid in the file name only, not in the directory: {directory_template}"
        )
    directory = Path(paths.expand_template(directory_template, "", options))
    directory.mkdir(parents=True, exist_ok=True)
    # A second recording in one job, or after a requeue, must not replace the first.
    job_id = _reserve_job_id(directory, options.job_id)
    if job_id != options.job_id:
        print_warning(f"job {options.job_id} already has a recording, so this one is {job_id}")
    options = replace(options, job_id=job_id)
    name_template = _build_name_template(directory, requested_name, options, nodes)
    exit_status_path = paths.get_exit_status_path(directory, job_id)
    exit_status_path.unlink(missing_ok=True)
    _write_manifest(directory, name_template, options, nodes)
    node_options = [
        replace(
            options,
            output=str(directory / name_template),
            exit_status_file=str(exit_status_path),
            num_nodes=len(nodes),
            node_rank=rank,
            booked_cpus=options.booked_cpus or node.cpu_count,
            tree_pid=options.tree_pid if rank == 0 else None,
        )
        for rank, node in enumerate(nodes)
    ]
    node_options[0] = replace(node_options[0], hostname=paths.shorten_hostname(nodes[0].name))
    return directory, node_options
