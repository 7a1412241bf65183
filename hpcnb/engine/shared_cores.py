"""Sharing this host's cores and GPUs among one user's local engines.

Engines lock bytes of one empty node-local file, so the kernel frees a killed engine's cores. There
is a byte for each core, and a wait queue, in which an engine locks the byte at the offset of the
time when it began to wait. Only the earliest waiter may start a time slice. Within its slice an
engine takes any free core, and reuses the cores of its finished runs with no system call.
A GPU is a range of bytes, of which a run locks its fraction.
"""

import fcntl
import os
import resource
import time
import zlib

from hpcnb.system import process_tags
from hpcnb.system.log import log_os_errors

# TMPDIR differs between sessions, and may be on a network file system.
LOCK_DIRECTORY = "/tmp"
TIME_SLICE_SECONDS = 1
_REGION_BITS = 38  # in milliseconds, an uptime of 8 years
_REGION_COUNT = 2**24


def _list_core_ids() -> list[int]:
    """Engines that are confined to different CPUs do not compete."""
    core_count = os.process_cpu_count() or 1
    core_ids = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return core_ids if len(core_ids) == core_count else list(range(core_count))


def _compute_region_offset(key: str) -> int:
    return zlib.crc32(os.fsencode(key)) % _REGION_COUNT << _REGION_BITS


def _may_descend_from_run() -> bool:
    if not process_tags.IS_SUPPORTED:
        return True
    return process_tags.read_tag(os.getpid()) != resource.RLIM_INFINITY


def open_shared_cores(state_directory: str) -> SharedCores | None:
    """Return None if the lock file is unavailable."""
    path = f"{LOCK_DIRECTORY}/hpcnb-cores-{os.geteuid()}"
    with log_os_errors(f"open {path}, so this engine does not share the cores"):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(descriptor).st_uid == os.geteuid():
            return SharedCores(descriptor, state_directory)
        os.close(descriptor)
        raise PermissionError("it belongs to another user")
    return None


class SharedCores:
    """One engine's cores. Engines share them if they have the same `state_directory`.

    The locks belong to the process, which must have only one instance. It is not thread-safe.
    """

    def __init__(self, descriptor: int, state_directory: str) -> None:
        self._descriptor, self._state_directory = descriptor, state_directory
        self._gpu_lock_ends: dict[int, int] = {}  # by the offset at which each lock starts
        core_ids, core_region = _list_core_ids(), _compute_region_offset(state_directory)
        self._core_offsets = [core_region + core_id for core_id in core_ids]
        self._queue_offset = _compute_region_offset(f"{state_directory} {core_ids}")
        self._locked_offsets: list[int] = []
        self._wait_offset: int | None = None
        self._slice_end_time = 0.0
        # The run that started this engine holds a core while it waits. Using that core for one
        # run at a time prevents a deadlock.
        self.is_nested = _may_descend_from_run()
        self._used_count = self._borrowed_count = 0

    def acquire_cores(self, count: int) -> bool:
        """Take `count` cores, or else join the wait queue and return False."""
        if self.is_nested and not self._used_count:
            self._borrowed_count = count
        lock_count = self._used_count + count - self._borrowed_count
        if lock_count > 0:
            now = time.monotonic()
            has_slice = now < self._slice_end_time
            if not ((has_slice or self._is_earliest_waiter()) and self._lock_cores(lock_count)):
                self._join_queue()
                return False
            if not has_slice:
                self._slice_end_time = now + TIME_SLICE_SECONDS
        self._used_count += count
        self.leave_queue()
        return True

    def release_cores(self, count: int) -> None:
        """The cores stay locked for the next run, until `unlock_idle_cores`."""
        self._used_count -= count

    def unlock_idle_cores(self) -> None:
        while len(self._locked_offsets) > max(self._used_count - self._borrowed_count, 0):
            self._unlock_byte(self._locked_offsets.pop())

    def leave_queue(self) -> None:
        if self._wait_offset is not None:
            self._unlock_byte(self._wait_offset)
            self._wait_offset = None

    def lock_gpu_units(self, device_id: str, unit_count: int, total_count: int) -> int | None:
        """Lock `unit_count` of a device's `total_count` bytes. Return their offset, or None."""
        first_offset = _compute_region_offset(f"{self._state_directory} GPU {device_id}")
        last_offset, lock_ends = first_offset + total_count - unit_count, self._gpu_lock_ends
        offsets = {*range(first_offset, last_offset, unit_count), last_offset}
        offsets.update(end for end in lock_ends.values() if first_offset < end < last_offset)
        for offset in sorted(offsets):
            # A process's own locks never conflict in the kernel.
            if not any(start - unit_count < offset < end for start, end in lock_ends.items()):
                if self._try_lock_bytes(offset, unit_count):
                    lock_ends[offset] = offset + unit_count
                    return offset
        return None

    def unlock_gpu_units(self, offset: int) -> None:
        fcntl.lockf(
            self._descriptor, fcntl.LOCK_UN, self._gpu_lock_ends.pop(offset) - offset, offset
        )

    def _get_current_queue_offset(self) -> int:
        return self._queue_offset + 1 + int(time.monotonic() * 1000) % (1 << _REGION_BITS)

    def _join_queue(self) -> None:
        if self._wait_offset is None:
            offset = self._get_current_queue_offset()
            while not self._try_lock_bytes(offset):
                offset += 1
            self._wait_offset = offset

    def _is_earliest_waiter(self) -> bool:
        end_offset = self._wait_offset or self._get_current_queue_offset()
        length = end_offset - self._queue_offset
        # A shared lock conflicts with the waiters, but not with another engine's same test.
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, length, self._queue_offset)
        except BlockingIOError, PermissionError:
            return False
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, length, self._queue_offset)
        return True

    def _lock_cores(self, total_count: int) -> bool:
        if len(self._locked_offsets) >= total_count:
            return True
        locked_offsets = set(self._locked_offsets)
        for offset in self._core_offsets:
            if offset not in locked_offsets and self._try_lock_bytes(offset):
                self._locked_offsets.append(offset)
                if len(self._locked_offsets) == total_count:
                    return True
        return False

    def _try_lock_bytes(self, offset: int, length: int = 1) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length, offset)
        except BlockingIOError, PermissionError:
            return False
        return True

    def _unlock_byte(self, offset: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)
