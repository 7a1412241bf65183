"""Slurm's job ids, and the job lists that `squeue` and `sacct` print."""

import re
lazy from collections.abc import Iterable, Iterator

lazy from hpcnb.backends.job import Cause, JobStatus

# A job that is pending for one of these reasons cannot start without manual intervention.
_BLOCKING_REASON_PATTERN = re.compile(
    r"JobHeld|PartitionConfig|Partition(Time|Node)Limit|BadConstraints|Invalid|requeued.held"
    r"|Max\w*Per(Job|Node)|MaxWall|QOSMin|DependencyNeverSatisfied"
)
_CAUSES_BY_FINAL_STATE: dict[str, Cause] = {
    "COMPLETED": "exited",
    "FAILED": "exited",
    "CANCELLED": "cancelled",
    "DEADLINE": "cancelled",
    "TIMEOUT": "timeout",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node",
    "BOOT_FAIL": "node",
    "OUT_OF_MEMORY": "memory",
}


def group_ids_by_cluster(ids: Iterable[str]) -> dict[str, list[str]]:
    """Return the ids without their suffix, by cluster name. The default cluster's name is ""."""
    ids_by_cluster: dict[str, list[str]] = {}
    for job_id in ids:
        local_id, _, cluster = job_id.partition(";")
        ids_by_cluster.setdefault(cluster, []).append(local_id)
    return ids_by_cluster


def format_cluster_suffix(cluster: str) -> str:
    return f";{cluster}" if cluster else ""


def get_array_id(job_id: str) -> str:
    return re.split("[_;]", job_id)[0]


def split_rows(output: str, field_count: int) -> list[list[str]]:
    """Split lines at `|`. One with too few fields is a site's banner, or a cluster's name."""
    rows = (line.strip().split("|", field_count - 1) for line in output.splitlines())
    return [row for row in rows if len(row) == field_count]


def _expand_index_ranges(index_ranges: str) -> Iterator[int]:
    """Yield the indexes in an array expression such as `[0,2-8:2%4]`."""
    without_throttle = index_ranges.split("%")[0]
    for first, last, step in re.findall(r"([0-9]+)(?:-([0-9]+))?(?::([0-9]+))?", without_throttle):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def parse_statuses(output: str, cluster: str) -> Iterator[JobStatus]:
    """Parse ID|STATE|REASON|NAME lines. Elements that never started can share one, as 7_[2-5]."""
    suffix = format_cluster_suffix(cluster)
    for line_id, state_text, reason, name in split_rows(output, 4):
        state = state_text.partition(" ")[0].rstrip("+")
        array_id, _, index_ranges = line_id.partition("_")
        for index in _expand_index_ranges(index_ranges or "0"):
            job_id = (f"{array_id}_{index}" if index_ranges else array_id) + suffix
            if cause := _CAUSES_BY_FINAL_STATE.get(state):
                exit_code = 0 if state == "COMPLETED" else None
                detail = f"Slurm says {state_text}"
                yield JobStatus(job_id, name, index, "ended", cause, detail, exit_code)
            elif state in ("PENDING", "REQUEUED", "SPECIAL_EXIT") or "HOLD" in state:
                is_pending = state in ("PENDING", "REQUEUED")
                can_start = is_pending and not _BLOCKING_REASON_PATTERN.search(reason)
                detail = "" if reason == "None" else reason
                yield JobStatus(job_id, name, index, "queued" if can_start else "held", "", detail)
            else:
                yield JobStatus(
                    job_id, name, index, "ending" if state == "COMPLETING" else "running"
                )
