"""Network and GPU usage, which the kernel does not attribute to jobs."""

import os
import re
import shutil
import threading
from typing import Any

from hpcnb.recorder.allocation import Environment, read_command_output
from hpcnb.system.process_procfs import read_kernel_file

NETWORK_COLUMNS = {  # of /proc/net/dev
    "net_recv_bytes": 0,
    "net_recv_packets": 1,
    "net_sent_bytes": 8,
    "net_sent_packets": 9,
}
_VIRTUAL_INTERFACE_PREFIXES = ("lo", "veth", "docker", "virbr", "br-", "tun", "tap")
_GPU_QUERY = "index,uuid,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw"
_NO_GPU_VALUES = ("", "none", "void", "-1")


def _read_interface_counters() -> dict[str, list[bytes]]:
    counters = {}
    for line in read_kernel_file("/proc/net/dev").splitlines()[2:]:
        label, _, values = line.rpartition(b":")
        name = os.fsdecode(label.strip())
        if name.startswith(_VIRTUAL_INTERFACE_PREFIXES):
            continue
        # A bond or a bridge already counts the traffic of its members.
        if not os.path.lexists(f"/sys/class/net/{name}/master"):
            counters[name] = values.split()
    return counters


class NetworkMonitor:
    """Measures the network traffic of the whole node."""

    def __init__(self) -> None:
        self._counters = _read_interface_counters()

    def measure_traffic(self) -> dict[str, int]:
        """Return the traffic since the previous call."""
        previous, current = self._counters, _read_interface_counters()
        self._counters = current
        interfaces = previous.keys() & current.keys()
        return {
            field: sum(
                max(int(current[name][column]) - int(previous[name][column]), 0)
                for name in interfaces
            )
            for field, column in NETWORK_COLUMNS.items()
        }


def parse_gpu_report(report: str, visible_devices: str | None) -> dict[str, Any]:
    """Return a sample's GPU fields, from nvidia-smi's output and the job's device list."""
    rows = [[cell.strip() for cell in line.split(",")] for line in report.splitlines()]
    rows = [row for row in rows if len(row) == 7 and row[0].isdigit()]
    selectors = [selector.strip() for selector in (visible_devices or "").split(",")]
    # `all` and MIG instances identify no row, so the values are then those of the whole node.
    selects_whole_gpus = visible_devices is not None and all(
        re.fullmatch(r"-?\d*|none|void|GPU-.+", selector) for selector in selectors
    )
    if selects_whole_gpus:
        uuid_prefixes = tuple(selector for selector in selectors if selector.startswith("GPU-"))
        rows = [row for row in rows if row[0] in selectors or row[1].startswith(uuid_prefixes)]

    def parse_column(index: int) -> list[float | None]:
        # `[N/A]` and `[Not Supported]` become None.
        cells = (row[index] for row in rows)
        return [float(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else None for cell in cells]

    def parse_byte_column(index: int) -> list[int | None]:
        return [None if size is None else int(size * 2**20) for size in parse_column(index)]

    return {
        "gpu_indices": [int(row[0]) for row in rows],
        "gpu_utilization": parse_column(2),
        "gpu_memory_used": parse_byte_column(3),
        "gpu_memory_total": parse_byte_column(4),
        "gpu_temperature": parse_column(5),
        "gpu_power": parse_column(6),
        "gpu_is_node_scoped": not selects_whole_gpus,
    }


class GpuMonitor:
    """Polls nvidia-smi from a thread, because one call can outlast the sampling interval.

    `is_shared` means that other runs may use the same GPUs.
    """

    def __init__(self, environment: Environment, interval_seconds: float, is_shared: bool) -> None:
        self._visible_devices = environment.get(
            "CUDA_VISIBLE_DEVICES", environment.get("NVIDIA_VISIBLE_DEVICES")
        )
        self._is_shared = is_shared
        self._stop_event = threading.Event()
        self.latest_fields = parse_gpu_report("", self._visible_devices)
        program = shutil.which("nvidia-smi", path=environment.get("PATH"))
        if program and self._visible_devices not in _NO_GPU_VALUES:
            arguments = (environment, program, interval_seconds)
            threading.Thread(target=self._poll_gpus, args=arguments, daemon=True).start()

    def stop_polling(self) -> None:
        """End the polling thread, without waiting for it."""
        self._stop_event.set()

    def _poll_gpus(self, environment: Environment, program: str, interval_seconds: float) -> None:
        command = (program, f"--query-gpu={_GPU_QUERY}", "--format=csv,noheader,nounits")
        while True:
            report = read_command_output(environment, *command, timeout_seconds=30)
            fields = parse_gpu_report(report, self._visible_devices)
            fields["gpu_is_node_scoped"] |= self._is_shared
            self.latest_fields = fields
            if self._stop_event.wait(interval_seconds):
                return
