"""A tag that every descendant of a run's shell keeps, even after `setsid` or `env -i`.

It is the soft limit on file locks, which Linux inherits through fork and exec and never enforces.
"""

import functools
import os
import resource

TAG_VARIABLE = "HPCNB_PROCESS_TAG"  # the run's script passes its value to `ulimit -Sx`
_RLIMIT_LOCKS = 10
IS_SUPPORTED = (
    hasattr(resource, "prlimit") and resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
)
_RUN_BITS = 30
_HASH_MODULUS = 1_000_000_007  # a prime below 2**_RUN_BITS
_MAX_RANGE_SECONDS = 1  # pids do not wrap around and pass their start in this time
_MAX_RANGE_LENGTH = 500


def compute_tags(owner: str) -> range:
    """Return the one tag of the owner `JOB/RUN/`, or those of all runs of the owner `JOB/`."""
    job, _, run = os.fsencode(owner).partition(b"/")
    first_tag = (2**31 | int.from_bytes(job) % _HASH_MODULUS) << _RUN_BITS
    if not run:
        return range(first_tag, first_tag + 2**_RUN_BITS)
    tag = first_tag + int.from_bytes(run) % _HASH_MODULUS
    return range(tag, tag + 1)


def read_tag(pid: int) -> int:
    """Return the tag of `pid`, or -1 if it has exited or belongs to another user."""
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] if IS_SUPPORTED else -1
    except ProcessLookupError, PermissionError:
        return -1


def set_own_tag(tag: int) -> None:
    resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.RLIM_INFINITY))


@functools.cache
def _open_load_average() -> int:
    return os.open("/proc/loadavg", os.O_RDONLY)


def read_last_pid() -> int:
    return int(os.pread(_open_load_average(), 128, 0).split()[-1])


def has_tagged_process(tag: int, first_pid: int, run_seconds: float) -> bool:
    """Return whether a process of a run still exists. `first_pid` was the newest as it started.

    For a short run, only the pids that were allocated since its start are examined. The search
    is repeated for newer ones, since a process can fork and exit during it.
    """
    checked_pid = first_pid
    while run_seconds < _MAX_RANGE_SECONDS:
        if (last_pid := read_last_pid()) == checked_pid:
            return False
        if not checked_pid < last_pid < first_pid + _MAX_RANGE_LENGTH:
            break
        if tag in map(read_tag, range(checked_pid + 1, last_pid + 1)):
            return True
        checked_pid = last_pid
    checked_names: set[str] = set()
    for _ in range(2):
        names = set(filter(str.isdigit, os.listdir("/proc"))) - checked_names
        if tag in map(read_tag, map(int, names)):
            return True
        checked_names |= names
    return False
