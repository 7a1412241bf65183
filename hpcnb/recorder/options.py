"""The options of one node's logger."""

from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.recorder.paths import DEFAULT_TEMPLATE
from hpcnb.recorder.records import JobIdentity

OUTPUT_DIRECTORY_VARIABLE = "HPC_DASHBOARD_DIR"


class LoggerOptions(JobIdentity, frozen=True, kw_only=True):
    """A logger's configuration. Each field is also an option of `hpcnb telemetry log`."""

    output: str = DEFAULT_TEMPLATE
    interval: float = 0.5
    gpu_interval: float = 5.0
    summary_every: float = 30.0
    hostname: str | None = None
    node_rank: int | None = None
    num_nodes: int = 1
    tree_pid: int | None = None
    procs_from: str = "auto"
    cgroup: str | None = None
    mark: str | None = None  # NAME=VALUE in the environment of the job's processes
    exit_status_file: str | None = None
    booked_walltime: int = 0  # seconds
    booked_mem: int = 0  # bytes, summed over all nodes
    booked_cpus: int = 0

    def validate_intervals(self) -> None:
        """Raise `TelemetryError` if an interval is out of range."""
        if not 0.1 <= self.interval <= 3600:
            raise TelemetryError(f"the interval must be 0.1 to 3600 seconds, not {self.interval}")
        for name in ("gpu_interval", "summary_every"):
            if not 0 <= (value := getattr(self, name)) <= 86400:
                raise TelemetryError(f"{name} must be 0 to 86400 seconds, not {value}")
