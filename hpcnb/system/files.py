"""File operations that are atomic on local disks, NFS and Lustre."""

import errno
import os
import time
lazy import hashlib
lazy import re
lazy from collections.abc import Callable, Mapping

from hpcnb.errors import Error
lazy from hpcnb.system.log import log_os_errors

type PathArgument = str | os.PathLike[str]

RETRY_TIMEOUT_SECONDS = 600
_MAX_REUSED_AGE_SECONDS = 86_400
_VARIABLE_PATTERN = r"(?a)\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))"
FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_TRANSIENT_ERRORS = (*FULL_DISK_ERRORS, errno.ESTALE, errno.EIO, errno.EAGAIN)


def retry_transient_errors[**P, T](
    operation: Callable[P, T], *arguments: P.args, **keywords: P.kwargs
) -> T:
    """Call `operation`, retrying errors of a full disk or a busy file server until the timeout."""
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return operation(*arguments, **keywords)
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRORS or time.monotonic() > deadline:
                raise
            time.sleep(1)


def generate_token() -> str:
    return os.urandom(5).hex()


def expand_path(path: PathArgument) -> str:
    """Expand `~` and environment variables, except in a file name that exists with its `$`."""
    text = os.path.expanduser(path)

    def expand_variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if os.path.lexists(text[: match.end()] + text[match.end() :].partition("/")[0]):
            return match[0]
        if not os.environ.get(name):
            raise Error(f"the path {text} references ${name}, which is not set in the environment")
        return os.environ[name]

    return re.sub(_VARIABLE_PATTERN, expand_variable, text) if "$" in text else text


def resolve_path(path: PathArgument) -> str:
    return os.path.realpath(expand_path(path))


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read_tail(path: str, byte_count: int | None) -> str:
    """Return the last `byte_count` bytes (None for all) as text, or "" if the file is absent."""
    try:
        with open(path, "rb", buffering=0) as file:
            if byte_count is not None:
                file.seek(max(os.fstat(file.fileno()).st_size - byte_count, 0))
            return file.read().decode(errors="replace")
    except FileNotFoundError, NotADirectoryError:
        return ""


def list_visible_names(directory: str) -> list[str]:
    """List a directory without its hidden and temporary files. An absent directory is empty."""
    try:
        return [name for name in os.listdir(directory) if name[0] != "."]
    except FileNotFoundError:
        return []


def make_temporary_path(path: PathArgument) -> str:
    """Return an unused hidden path beside `path`, from which a rename to `path` is atomic."""
    return os.path.join(os.path.dirname(path), f".hpcnb-{generate_token()}.tmp")


def _write_temporary_file(path: PathArgument, data: bytes, mode: int, durable: bool = True) -> str:
    temporary_path = make_temporary_path(path)
    try:
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(descriptor)
    except BaseException:
        remove_if_exists(temporary_path)
        raise
    return temporary_path


def _rename_or_discard(temporary_path: str, path: PathArgument) -> None:
    try:
        os.replace(temporary_path, path)
    except BaseException:
        remove_if_exists(temporary_path)
        raise


def write_atomically(path: PathArgument, data: bytes, mode: int = 0o666) -> None:
    """Replace `path`, so that a reader on any host sees either the old or the new content."""
    _rename_or_discard(_write_temporary_file(path, data, mode), path)


def create_exclusively(path: str, data: bytes, mode: int = 0o666) -> bool:
    """Create `path` atomically unless it exists. Return whether this call created it."""
    temporary_path = _write_temporary_file(path, data, mode)
    try:
        return create_link(temporary_path, path)
    finally:
        remove_if_exists(temporary_path)


def compute_content_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def store_by_digest(directory: str, data: bytes, mode: int = 0o666, durable: bool = True) -> str:
    """Ensure that `directory` has a file of `data`, named by its digest. Return the name.

    Unless `durable`, a crash may truncate the file, which the next call then writes again.
    """
    name = compute_content_name(data)
    path = os.path.join(directory, name)
    if not (os.path.exists(path) and os.path.getsize(path) == len(data)):
        os.makedirs(directory, mode | (mode & 0o444) >> 2, exist_ok=True)
        _rename_or_discard(_write_temporary_file(path, data, mode, durable), path)
    else:
        renew_mtime(path)
    return name


def has_old_mtime(metadata: os.stat_result) -> bool:
    return time.time() - metadata.st_mtime > _MAX_REUSED_AGE_SECONDS


def renew_mtime(path: str) -> None:
    """Give a reused copy the mtime of a new one, since sites purge scratch space by file age."""
    if has_old_mtime(os.stat(path)):
        os.utime(path)


def compute_recent_mtimes(mtime_by_path: Mapping[str, int]) -> dict[str, float]:
    """Return recent mtimes for copies, in the order of the originals', on which `make` relies."""
    mtimes, now = sorted(set(mtime_by_path.values()), reverse=True), time.time()
    recent_mtimes = {mtime: now - rank for rank, mtime in enumerate(mtimes, 1)}
    return {path: recent_mtimes[mtime] for path, mtime in mtime_by_path.items()}


def is_within(path: str, directory: str) -> bool:
    """Return whether a normalized path is `directory`, or is below it."""
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


def create_link(source: str, path: str) -> bool:
    """Create a hard link unless `path` exists. Return whether `path` now links to `source`."""
    try:
        os.link(source, path)
    except FileExistsError:
        return os.path.samefile(source, path)  # NFS can report its own retransmission as EEXIST
    return True


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def write_in_place(path: str, data: bytes, mode: int = 0o666) -> None:
    """Create or overwrite `path`, neither atomically nor durably."""
    # After O_TRUNC, ext4 writes a file to the disk as it is closed.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
    try:
        write_all(descriptor, data)
        if os.fstat(descriptor).st_size > len(data):
            os.ftruncate(descriptor, len(data))
    finally:
        os.close(descriptor)


def remove_if_exists(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return


def sync_directory(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with log_os_errors(f"sync {directory}"):  # some file systems do not support it
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_server_time(directory: str) -> float:
    """Return the time on the file server of `directory`, the only clock that all hosts share."""
    descriptor = os.open(os.path.join(directory, "clock"), os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.utime(descriptor)
        return os.fstat(descriptor).st_mtime
    finally:
        os.close(descriptor)
