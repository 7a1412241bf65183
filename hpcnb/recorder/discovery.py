"""Finding one job's files in a directory that may contain those of many jobs."""

import os
import re
from pathlib import Path

import msgspec

from hpcnb.recorder.diagnostics import TelemetryError, WarningHandler
from hpcnb.recorder.paths import (
    SUMMARY_SUFFIX,
    get_manifest_path,
    get_merged_summary_path,
    sanitize_name,
    shorten_hostname,
)
from hpcnb.recorder.records import MANIFEST_SCHEMA, UTF8_BOM, Manifest, NodeSummary
from hpcnb.system.log import log_os_errors

_MAX_RECORD_BYTES = 16 << 20
_MAX_LISTED_JOBS = 10
_STREAM_SUFFIXES = (".log", ".ndjson", ".jsonl")


class _RecordHeader(msgspec.Struct):
    """The fields that identify the job and the type of any record."""

    job_id: str
    event: str = ""
    schema: str = ""


def _list_file_names(directory: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(directory) if not name.startswith("."))
    except OSError as error:
        raise TelemetryError(f"cannot read the directory {directory}: {error.strerror}") from None


def _list_names_with_job_id(directory: Path, job_id: str) -> list[str]:
    """Return the file names that contain `job_id`, other than as a part of a longer number."""
    pattern = re.compile(rf"(?<!\d){re.escape(sanitize_name(job_id))}(?!\d)")
    return [name for name in _list_file_names(directory) if pattern.search(name)]


def _read_record[T](path: Path, record_type: type[T]) -> T:
    with path.open("rb") as file:
        content = file.read(_MAX_RECORD_BYTES).removeprefix(UTF8_BOM)
    return msgspec.json.decode(content, type=record_type, strict=False)


def _is_same_job(first_id: str, second_id: str) -> bool:
    return sanitize_name(first_id) == sanitize_name(second_id)


def read_manifest(directory: Path, job_id: str, warn: WarningHandler) -> Manifest | None:
    """Return the job's manifest, or None if it is absent or unreadable."""
    path = get_manifest_path(directory, job_id)
    try:
        if not path.stat().st_size:  # the job id is reserved, and the content is not yet written
            return None
        manifest = _read_record(path, Manifest)
    except FileNotFoundError, NotADirectoryError:
        return None
    except (OSError, ValueError) as error:
        warn(f"skipped {path}: {error}")
        return None
    if manifest.schema != MANIFEST_SCHEMA:
        raise TelemetryError(
            f"{path} has schema {manifest.schema}, and this release reads {MANIFEST_SCHEMA}"
        )
    return manifest


def _list_summary_candidates(directory: Path, job_id: str, manifest: Manifest | None) -> list[str]:
    job_names = _list_names_with_job_id(directory, job_id)
    names = {name for name in job_names if name.endswith(SUMMARY_SUFFIX)}
    if manifest:
        names |= {Path(entry.summary).name for entry in manifest.files}
    if not names:
        names = {name for name in _list_file_names(directory) if name.endswith(SUMMARY_SUFFIX)}
    return sorted(names - {get_merged_summary_path(directory, job_id).name})


def read_node_summaries(
    directory: Path, job_id: str, manifest: Manifest | None, warn: WarningHandler
) -> list[NodeSummary]:
    """Return one summary for each host. A file's content, not its name, identifies its job."""
    summaries: dict[str, NodeSummary] = {}
    for name in _list_summary_candidates(directory, job_id, manifest):
        path = directory / name
        try:
            header = _read_record(path, _RecordHeader)
            if header.schema or not _is_same_job(header.job_id, job_id):
                continue
            summary = _read_record(path, NodeSummary)
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            warn(f"skipped {path}: {error}")
            continue
        hostname = shorten_hostname(summary.hostname)
        if duplicate := summaries.get(hostname):
            warn(f"{hostname} has more than one summary of job {job_id}; the longest is counted")
            summary = max(duplicate, summary, key=lambda node: node.duration_sec)
        summaries[hostname] = msgspec.structs.replace(summary, hostname=hostname)
    return list(summaries.values())


def _read_stream_job_id(path: Path) -> str | None:
    """Return the id of the job that wrote the stream, or None if `path` is not a stream."""
    lines = []
    with (
        log_os_errors(f"read {path}", FileNotFoundError, IsADirectoryError),
        path.open("rb") as file,
    ):
        lines = file.read(65536).removeprefix(UTF8_BOM).splitlines()
    for line in lines[:20]:
        try:
            header = msgspec.json.decode(line, type=_RecordHeader, strict=False)
        except ValueError:
            continue
        if header.event in ("job_start", "job_log"):
            return header.job_id
    return None


def find_stream_paths(
    directory: Path, job_id: str, manifest: Manifest | None, excluded_paths: set[Path]
) -> list[Path]:
    """Return the paths of the job's streams, other than `excluded_paths`."""
    names = set(_list_names_with_job_id(directory, job_id))
    if manifest:
        names |= {Path(entry.log).name for entry in manifest.files}
    names = {name for name in names if not name.endswith(".json")}
    if not names:
        names = {name for name in _list_file_names(directory) if name.endswith(_STREAM_SUFFIXES)}
    return [
        path
        for path in sorted({directory / name for name in names} - excluded_paths)
        if (stream_job_id := _read_stream_job_id(path)) and _is_same_job(stream_job_id, job_id)
    ]


def list_manifest_job_ids(directory: Path) -> list[str]:
    """Return the ids of the jobs that have a manifest in `directory`."""
    pattern = re.compile(r"psutil_(.+)\.manifest\.json")
    return [match[1] for match in map(pattern.fullmatch, _list_file_names(directory)) if match]


def _list_job_ids(directory: Path) -> list[str]:
    if job_ids := list_manifest_job_ids(directory):
        return job_ids
    names = [name for name in _list_file_names(directory) if name.endswith(_STREAM_SUFFIXES)]
    return sorted({job_id for name in names if (job_id := _read_stream_job_id(directory / name))})


def build_lookup_error(directory: Path, description: str) -> TelemetryError:
    """Return the error "`directory` contains `description`", with the ids of its jobs."""
    message = f"{directory} contains {description}"
    if job_ids := _list_job_ids(directory):
        message += f". Available jobs: {', '.join(job_ids[-_MAX_LISTED_JOBS:])}"
        if len(job_ids) > _MAX_LISTED_JOBS:
            message += f" and {len(job_ids) - _MAX_LISTED_JOBS} more"
    return TelemetryError(message)


def resolve_job_id(directory: Path, job_id: str | int | None) -> str:
    """Return `job_id` as a string, or if it is None, the id of the only job in `directory`."""
    if job_id is not None:
        return str(job_id)
    job_ids = _list_job_ids(directory)
    if not job_ids:
        raise build_lookup_error(directory, "no telemetry")
    if len(job_ids) > 1:
        raise build_lookup_error(directory, "several jobs, so job_id is required")
    return job_ids[0]
