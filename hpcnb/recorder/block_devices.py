"""Adding up I/O counters over block devices, which may be stacked, as with LVM and RAID."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from hpcnb.system.process_procfs import read_kernel_file

DEVICE_DIRECTORY = Path("/sys/dev/block")


@functools.cache
def _list_backing_disks(device_path: Path) -> tuple[str, ...]:
    """Return MAJOR:MINOR of the disks directly below a device. A partition counts as its disk."""
    paths = (path.resolve() for path in device_path.glob("slaves/*"))
    disk_paths = (path.parent if (path / "partition").exists() else path for path in paths)
    return tuple(
        filter(None, (read_kernel_file(f"{path}/dev").decode().strip() for path in disk_paths))
    )


def _find_counted_disks(device: str, counted_devices: Collection[str]) -> set[str]:
    """Return the nearest of `counted_devices` on each path down from `device`."""
    disks = set()
    for disk in _list_backing_disks(DEVICE_DIRECTORY / device):
        disks |= {disk} if disk in counted_devices else _find_counted_disks(disk, counted_devices)
    return disks


def sum_device_counters(value_by_device: Mapping[str, int]) -> int:
    """Return the total of a counter, by MAJOR:MINOR, with each request counted once.

    The kernel counts a request on every layer that it passes. A lower device therefore
    contributes only its excess over the devices above it, which is its direct use.
    """
    forwarded_values: Counter[str] = Counter()
    for device, value in value_by_device.items():
        for disk in _find_counted_disks(device, value_by_device):
            forwarded_values[disk] += value
    return (Counter(value_by_device) - forwarded_values).total()
