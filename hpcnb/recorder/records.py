"""The stored records. Their field names are those of logger-rs."""

import msgspec

LOGGER_VERSION = "hpcnb-1"  # identifies this logger's extensions of the format
MANIFEST_SCHEMA = "manifest-v1"
UTF8_BOM = b"\xef\xbb\xbf"


class JobIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that identify the job in every record."""

    user_id: str = "unknown"
    job_id: str = "unknown"
    queue: str = "unknown"
    job_name: str = "unknown"
    project: str = "unknown"

    def get_identity_fields(self) -> dict[str, str]:
        """Return the fields of `JobIdentity`, without those of a subclass."""
        return {name: getattr(self, name) for name in JobIdentity.__struct_fields__}


class ManifestEntry(msgspec.Struct, frozen=True):
    """The file names of one node's stream (`log`) and summary."""

    hostname: str
    node_rank: int | None
    log: str
    summary: str


class Manifest(JobIdentity, frozen=True, kw_only=True):
    """The nodes of a recording and their files."""

    event: str = "job_manifest"
    schema: str = MANIFEST_SCHEMA
    created: str = ""
    logger_version: str = LOGGER_VERSION
    nodes_expected: int = 0
    merged_summary: str = ""
    files: list[ManifestEntry]


class NodeSummary(JobIdentity, frozen=True, kw_only=True):
    """The fields of one node's summary that readers use."""

    hostname: str
    duration_sec: float
    cpu_core_seconds: float
    node_rank: int | None = None
    num_nodes_allocated: int | None = None
    allowed_cpus: tuple[int, ...] = ()
    t_start: str = ""
    t_end: str = ""
    samples: int = 0
    partial: bool = False
    exit_status: int | None = None
    booked_walltime_sec: int = 0
    booked_mem_bytes: int = 0
    booked_mem_is_per_node: bool = False
    cpu_pct_sum_peak: float = 0
    rss_bytes_peak: int = 0
    cgroup_mem_peak_bytes: int | None = None
    n_procs_peak: int = 0
    n_threads_peak: int = 0
    io_read_bytes_total: int = 0
    io_write_bytes_total: int = 0
    cgroup_io_read_bytes_total: int | None = None
    cgroup_io_write_bytes_total: int | None = None
    net_recv_bytes_total: int = 0
    net_sent_bytes_total: int = 0
    major_faults_total: int = 0
    minor_faults_total: int = 0
    gpu_is_node_scoped: bool = True
    # logger-rs does not write the remaining fields.
    booked_cpus: int = 0
    mem_held_bytes_peak: int | None = None
    busy_procs_avg: float = 0

    @property
    def cpus(self) -> int:
        """The CPU count. `allowed_cpus` is a fallback: an unconfined job is allowed every CPU."""
        return self.booked_cpus or len(self.allowed_cpus)

    @property
    def mem_peak_bytes(self) -> int:
        """The cgroup's peak memory, or else the peak resident memory of the processes."""
        return self.cgroup_mem_peak_bytes or self.rss_bytes_peak

    @property
    def booked_node_bytes(self) -> float:
        """This node's share of the requested memory."""
        node_count = 1 if self.booked_mem_is_per_node else self.num_nodes_allocated or 1
        return self.booked_mem_bytes / node_count
