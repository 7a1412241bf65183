"""The process reader for Linux, which parses /proc. psutil costs several times as much."""

import os

from hpcnb.system.process_record import ProcessRecord
lazy from hpcnb.system.log import log_debug

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PF_FORKNOEXEC = 0x40
_MAX_NAME_BYTES = 15
_READ_BYTES = 16384
# The process has exited, or belongs to another user.
_EXPECTED_ERRORS = (FileNotFoundError, ProcessLookupError, PermissionError)


def read_kernel_file(path: str) -> bytes:
    """Return the content of a file in /proc or /sys, or b"" if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = chunk = os.read(descriptor, _READ_BYTES)
            while len(chunk) > 2048:  # the kernel returns long tables about one page at a time
                chunk = os.read(descriptor, _READ_BYTES)
                content += chunk
            return content
        finally:
            os.close(descriptor)
    except _EXPECTED_ERRORS:
        return b""
    except OSError as error:
        log_debug("could not read %s: %s", path, error)
        return b""


def parse_table_value(table: bytes, key: bytes, base: int = 10) -> int:
    """Return the number that follows `key` at the start of a line of `table`, or 0."""
    fields = (b"\n" + table).partition(b"\n" + key)[2].split(None, 1)
    return int(fields[0], base) if fields else 0


def list_pids() -> set[int]:
    """Return the id of every visible process."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def read_process(pid: int) -> ProcessRecord | None:
    """Return the record of `pid`, or None if there is no such process."""
    # The name is in parentheses, and may itself contain parentheses and spaces.
    prefix, _, suffix = read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")
    fields = suffix.split(None, 22)
    if len(fields) < 22:
        return None
    thread_count = int(fields[17])
    return ProcessRecord(  # positional, because a logger calls this for each process and sample
        pid,
        int(fields[19]),  # start_time, in ticks since boot
        int(fields[1]),  # parent_pid
        int(fields[2]),  # group_id
        fields[0] in b"ZX" and thread_count <= 1,  # is_zombie
        int(fields[3]),  # session_id
        prefix.partition(b"(")[2],  # name
        bool(int(fields[6]) & _PF_FORKNOEXEC),
        thread_count,
        int(fields[21]) * _PAGE_BYTES,  # rss_bytes
        int(fields[11]) + int(fields[12]),  # cpu_ticks
        int(fields[13]) + int(fields[14]),  # children_cpu_ticks
        int(fields[7]) + int(fields[8]),  # minor_faults
        int(fields[9]) + int(fields[10]),  # major_faults
    )


def read_user_id(pid: int) -> int | None:
    """Return the real user id of `pid`, or None if there is no such process."""
    status = read_kernel_file(f"/proc/{pid}/status")
    return parse_table_value(status, b"Uid:") if status else None


def read_environment(pid: int) -> set[bytes]:
    """Return the `NAME=VALUE` entries with which `pid` started, if they are readable."""
    return set(read_kernel_file(f"/proc/{pid}/environ").split(b"\0"))


def read_program_name(process: ProcessRecord) -> str:
    """Return the name of the program, completed from its command line if it was truncated."""
    name = process.name
    if len(name) >= _MAX_NAME_BYTES:
        command_line = read_kernel_file(f"/proc/{process.pid}/cmdline")
        full_name = os.path.basename(command_line.partition(b"\0")[0])
        if full_name.startswith(name):
            name = full_name
    return os.fsdecode(name)


def read_signal_masks(pid: int) -> tuple[int, int] | None:
    """Return the masks of the caught and the blocked signals. Bit N - 1 is signal N."""
    status = read_kernel_file(f"/proc/{pid}/status")
    return parse_table_value(status, b"SigCgt:", 16), parse_table_value(status, b"SigBlk:", 16)


def read_io_counters(pid: int) -> tuple[int, ...] | None:
    """Return bytes read, bytes written, read calls and write calls, reaped children included."""
    fields = read_kernel_file(f"/proc/{pid}/io").split()
    if len(fields) < 12:
        return None
    return int(fields[9]), int(fields[11]), int(fields[5]), int(fields[7])


def read_memory_usage(pid: int) -> tuple[int, int]:
    """Return the peak resident memory and the swapped-out memory, in bytes."""
    status = read_kernel_file(f"/proc/{pid}/status")
    return parse_table_value(status, b"VmHWM:") << 10, parse_table_value(status, b"VmSwap:") << 10


def count_open_files(pid: int) -> int:
    """Return the number of descriptors that `pid` has open, or 0 if they cannot be listed."""
    try:
        # The directory's size is the count since Linux 6.2, and 0 in earlier versions.
        return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
    except _EXPECTED_ERRORS:
        return 0
    except OSError as error:
        log_debug("could not count the descriptors of process %d: %s", pid, error)
        return 0
