"""Finding the job's cgroup, in version 1 or 2, and reading its counters."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from hpcnb.recorder.block_devices import sum_device_counters
from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.system.process_procfs import parse_table_value, read_kernel_file

UNIFIED = ""  # the controller name of the version 2 hierarchy in /proc/PID/cgroup
CONTROLLERS = ("cpuacct", "memory", "cpuset", "blkio", "freezer", "pids", UNIFIED)
IO_COUNTERS = (
    "cgroup_io_read_bytes",
    "cgroup_io_write_bytes",
    "cgroup_io_read_ops",
    "cgroup_io_write_ops",
)


def parse_mounts(mountinfo: str) -> dict[str, tuple[str, str]]:
    """Return the root cgroup and the mount point of each controller in /proc/self/mountinfo."""
    mounts: dict[str, tuple[str, str]] = {}
    for line in mountinfo.splitlines():
        mount_fields, _, source_fields = (part.split() for part in line.partition(" - "))
        file_system = source_fields[0] if source_fields else ""
        if file_system in ("cgroup", "cgroup2"):
            controllers = source_fields[-1].split(",") if file_system == "cgroup" else [UNIFIED]
            for controller in controllers:
                mounts.setdefault(controller, (mount_fields[3], mount_fields[4]))
    return {controller: mounts[controller] for controller in CONTROLLERS if controller in mounts}


def _is_job_sluid(name: str, parent_name: str) -> bool:
    """Since Slurm 26.05, a job's cgroup is named by its SLUID instead of its id."""
    if sluid := os.environ.get("SLURM_JOB_SLUID"):
        return name == sluid
    return parent_name.endswith("slurmstepd.scope") and bool(re.fullmatch("s[0-9A-Z]{13}", name))


def _find_job_ancestor(cgroup_path: str, job_id: str) -> PurePosixPath | None:
    """Return the prefix of `cgroup_path` whose last component is named for the job."""
    components = PurePosixPath(cgroup_path).parts
    # Match whole components: users and sessions are numbered too, as in `user-1000.slice`.
    exact_names = (f"job_{job_id}", job_id, job_id.partition(".")[0])
    for depth, escaped_name in enumerate(components):
        # systemd writes special characters as \xNN.
        name = re.sub(r"\\x(\w\w)", lambda match: chr(int(match[1], 16)), escaped_name)
        is_job_slice = "." in job_id and name.endswith(f"-{job_id}.slice")
        if name in exact_names or is_job_slice or _is_job_sluid(name, components[depth - 1]):
            return PurePosixPath(*components[: depth + 1])
    return None


def find_job_directories(membership: str, mountinfo: str, job_id: str) -> dict[str, Path]:
    """Return the job's directory under each controller. `membership` is /proc/PID/cgroup.

    Any other cgroup, such as a login session's or a container's, contains more than the job.
    """
    mounts, directories = parse_mounts(mountinfo), {}
    for line in membership.splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        job_path = _find_job_ancestor(cgroup_path, job_id)
        for controller in mounts.keys() & controllers.split(","):
            root, mount_point = mounts[controller]
            if job_path and job_path.is_relative_to(root):
                directories[controller] = Path(mount_point, job_path.relative_to(root))
    return directories


def find_controller_directories(directory: Path, mountinfo: str) -> dict[str, Path]:
    """Return `directory`, and in version 1 the same cgroup under the other controllers."""
    if not (directory / "cgroup.procs").exists():
        raise TelemetryError(f"{directory} is not a cgroup: it has no cgroup.procs")
    mount_points = {name: Path(path) for name, (_, path) in parse_mounts(mountinfo).items()}
    if directory in mount_points.values():
        raise TelemetryError(f"{directory} is the root cgroup, which contains the whole node")
    for controller, mount_point in mount_points.items():
        if controller != UNIFIED and directory.is_relative_to(mount_point):
            relative_path = directory.relative_to(mount_point)
            return {name: path / relative_path for name, path in mount_points.items()}
    return {UNIFIED: directory}


def find_cgroup(pid: int, job_id: str, explicit_directory: str | None = None) -> Cgroup | None:
    """Return the cgroup at `explicit_directory`, or else that of `pid` if named for `job_id`."""
    mountinfo = os.fsdecode(read_kernel_file("/proc/self/mountinfo"))
    if explicit_directory:
        directories = find_controller_directories(Path(explicit_directory).resolve(), mountinfo)
    elif job_id:
        membership = os.fsdecode(read_kernel_file(f"/proc/{pid}/cgroup"))
        directories = find_job_directories(membership, mountinfo, job_id)
    else:
        return None
    directories = {name: path for name, path in directories.items() if path.is_dir()}
    return Cgroup(directories) if directories else None


class Cgroup:
    """A cgroup's usage since this object was created. Unavailable values are omitted."""

    def __init__(self, directories: Mapping[str, Path]) -> None:
        self.directories = {name: directories[name] for name in CONTROLLERS if name in directories}
        self.version = "cgroup-v2" if list(directories) == [UNIFIED] else "cgroup-v1"
        self._initial_counters = self._read_counters()
        self._initial_peak_bytes = self._read_peak_bytes()

    def _read_file(self, controller: str, name: str) -> bytes:
        directory = self.directories.get(controller)
        return read_kernel_file(f"{directory}/{name}").strip() if directory else b""

    def _read_memory_value(self, v1_name: str, v2_name: str) -> int | None:
        text = self._read_file("memory", f"memory.{v1_name}")
        text = text or self._read_file(UNIFIED, f"memory.{v2_name}")
        return int(text) if text.isdigit() else None

    def _read_peak_bytes(self) -> int:
        return self._read_memory_value("max_usage_in_bytes", "peak") or 0

    def _read_counters(self) -> dict[str, float]:
        counters: dict[str, float] = {}
        if nanoseconds := self._read_file("cpuacct", "cpuacct.usage"):
            counters["cpu"] = int(nanoseconds) / 1e9
        elif table := self._read_file(UNIFIED, "cpu.stat"):
            counters["cpu"] = parse_table_value(table, b"usage_usec ") / 1e6
        if table := self._read_file(UNIFIED, "io.stat"):
            sources = [(table, key) for key in (b"rbytes=", b"wbytes=", b"rios=", b"wios=")]
        else:
            names = ("io_service_bytes_recursive", "io_serviced_recursive")
            tables = [self._read_file("blkio", f"blkio.throttle.{name}") for name in names]
            sources = [(table, key) for table in tables for key in (b"Read ", b"Write ")]
        for name, (table, key) in zip(IO_COUNTERS, sources, strict=True):
            # Some kernels print a device that has no counters on the next device's line.
            if rows := re.findall(rb"(\d+:\d+) (?:[^\n:]* )?" + key + rb"(\d+)", table):
                values = {device.decode(): int(value) for device, value in rows}
                counters[name] = sum_device_counters(values)
        return counters

    def list_pids(self) -> set[int]:
        """Return the processes of this cgroup and of its descendants."""
        root_directory = next(iter(self.directories.values()))
        return {
            int(pid)
            for directory, _, _ in os.walk(root_directory)
            for pid in read_kernel_file(f"{directory}/cgroup.procs").split()
        }

    def read_cpu_ids(self) -> list[int]:
        """Return the CPUs to which the cgroup is confined, if it is."""
        text = self._read_file("cpuset", "cpuset.cpus") or self._read_file(UNIFIED, "cpuset.cpus")
        ranges = re.findall(rb"(\d+)(?:-(\d+))?", text)
        return [cpu for low, high in ranges for cpu in range(int(low), int(high or low) + 1)]

    def read_memory_limit(self) -> int | None:
        """Return the memory limit in bytes, or None if there is none."""
        limit = self._read_memory_value("limit_in_bytes", "max")
        return limit if limit and limit < 2**60 else None  # version 1 writes "unlimited" as 2^63

    def read_totals(self) -> dict[str, float]:
        """Return the CPU seconds (`cpu`) and the `IO_COUNTERS`."""
        return {
            name: max(value - self._initial_counters.get(name, 0), 0)
            for name, value in self._read_counters().items()
        }

    def read_seconds_by_cpu(self) -> list[float]:
        """Return the lifetime usage of each CPU, which only version 1 reports."""
        values = self._read_file("cpuacct", "cpuacct.usage_percpu").split()
        return [int(nanoseconds) / 1e9 for nanoseconds in values]

    def read_gauges(self) -> dict[str, int]:
        """Return the memory fields of a sample."""
        used_bytes = self._read_memory_value("usage_in_bytes", "current")
        if used_bytes is None:
            return {}
        table, prefix = self._read_file("memory", "memory.stat"), b"total_"
        if not table:
            table, prefix = self._read_file(UNIFIED, "memory.stat"), b""
        cache_bytes = parse_table_value(table, prefix + b"active_file ")
        cache_bytes += parse_table_value(table, prefix + b"inactive_file ")
        peak_bytes = self._read_peak_bytes()
        if peak_bytes <= self._initial_peak_bytes:
            peak_bytes = 0  # the kernel's peak precedes this recording
        gauges = {
            "cgroup_mem_bytes": used_bytes,
            "cgroup_mem_peak_bytes": max(used_bytes, peak_bytes),
            # The page cache grows to fill any limit, and is reclaimed on demand.
            "mem_held_bytes": max(used_bytes - cache_bytes, 0),
        }
        swap_bytes = self._read_memory_value("memsw.usage_in_bytes", "swap.current")
        if swap_bytes is not None:
            if "memory" in self.directories:  # version 1 reports memory plus swap
                swap_bytes = max(swap_bytes - used_bytes, 0)
            gauges |= {"cgroup_swap_bytes": swap_bytes, "swap_bytes": swap_bytes}
        return gauges
