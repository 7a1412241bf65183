"""The file that receives a run's output.

If the program takes `run.log` for a file of its own, it keeps that file, and all the output moves
to `DISPLACED_LOG_FILE`.
"""

import os
import stat
import time
lazy from collections.abc import Callable

from hpcnb.runs.layout import DISPLACED_LOG_FILE, LOG_FILE
from hpcnb.runs.log_files import find_output_path
from hpcnb.system import files
from hpcnb.system.durability import is_disk_full
from hpcnb.system.log import log_os_errors

_MAX_RETAINED_BYTES = 2**20  # of the log, from which it is restored after a truncation
_MAX_BUFFERED_BYTES = 2**16
_TAIL_BYTES = 256
_PATH_CHECK_SECONDS = 1
_BACKDATE_SECONDS = 2
_FULL_DISK_MESSAGES = [os.strerror(number).encode() for number in files.FULL_DISK_ERRORS]
_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND


class LogFile:
    """An append-only file that detects truncation, replacement and deletion by a program.

    Until `open_file`, data is only buffered, and `close_file` writes it. Once `is_detached`,
    the paths are no longer the run's, and are left alone.
    """

    def __init__(
        self, run_directory: str, is_continued: bool, is_detached: Callable[[], bool]
    ) -> None:
        self._log_path = self._path = f"{run_directory}/{LOG_FILE}"
        self._displaced_path = f"{run_directory}/{DISPLACED_LOG_FILE}"
        self._descriptor, self._buffer = -1, b""
        self._size, self._retained, self._tail = 0, bytearray(), b""
        self._empty_time = self._last_path_check = 0.0
        self.error_message, self._is_detached = "", is_detached
        if is_continued:
            self._path = find_output_path(run_directory)
            self._watch_file(_open_path(self._path))

    def _create_file(self) -> int:
        try:
            return _open_path(self._path, os.O_EXCL)
        except FileExistsError:
            self._path = self._displaced_path
            return _open_path(self._path)

    def _create_final_file(self) -> int:
        """With no process left, an empty file cannot collide. On NFS, O_EXCL costs a request."""
        with log_os_errors(f"open {self._path}"):
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = files.retry_transient_errors(os.open, self._path, flags, 0o666)
            metadata = os.fstat(descriptor)
            if stat.S_ISREG(metadata.st_mode) and not metadata.st_size:
                return descriptor
            os.close(descriptor)
        return self._create_file()

    def open_file(self) -> None:
        if self._descriptor < 0:
            self._watch_file(self._create_file())
            self.append_data(self._buffer)

    def _watch_file(self, descriptor: int) -> None:
        self._descriptor, self._size, self._retained, self._tail = descriptor, 0, bytearray(), b""
        self._retain_appended_content()
        if not self._size:  # O_TRUNC will change only its mtime, whose resolution is coarse
            os.utime(descriptor, (time.time() - _BACKDATE_SECONDS,) * 2)
            self._empty_time = os.fstat(descriptor).st_mtime

    def _retain_data(self, data: bytes) -> None:
        if len(self._retained) == self._size < _MAX_RETAINED_BYTES:
            self._retained += data
        self._size += len(data)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]

    def _retain_appended_content(self) -> None:
        while data := os.pread(self._descriptor, _MAX_RETAINED_BYTES, self._size):
            self._retain_data(data)
            if self._size > _MAX_RETAINED_BYTES:  # only the tail is still needed
                self._size = max(self._size, os.fstat(self._descriptor).st_size - _TAIL_BYTES)

    def _is_content_intact(self) -> bool:
        """Return whether the file still has all that was written. Appending to it is harmless."""
        if not self._size:
            return os.fstat(self._descriptor).st_mtime == self._empty_time
        data = os.pread(self._descriptor, len(self._tail) + 1, self._size - len(self._tail))
        if (is_intact := data.startswith(self._tail)) and len(data) > len(self._tail):
            self._retain_appended_content()
        return is_intact

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def _describe_overwrite(self) -> str:
        """Return what an overwrite has damaged, or "" if both files can be kept whole."""
        advice = "give the program's file another name"
        if lost_count := self._size - len(self._retained):
            return f"it overwrote {LOG_FILE}, erasing {lost_count:,} bytes of its output; {advice}"
        # Output that was appended just after the truncation may remain in the program's file.
        if self._size > 1 and os.pread(self._descriptor, 3, self._size - 2) == self._tail[-2:]:
            return f"its own {LOG_FILE} may be mixed with its output; {advice}"
        return ""

    def _verify_file(self, checks_path: bool) -> None:
        """After a collision, continue in a new file that begins with all earlier output."""
        is_intact = self._is_content_intact()
        if (is_intact and (not checks_path or self._is_at_path())) or self._is_detached():
            return
        files.remove_if_exists(self._displaced_path)
        old_descriptor, descriptor = self._descriptor, _open_path(self._displaced_path)
        if is_intact:
            for offset in range(0, self._size, _MAX_RETAINED_BYTES):
                files.write_all(descriptor, os.pread(old_descriptor, _MAX_RETAINED_BYTES, offset))
        else:
            files.write_all(descriptor, bytes(self._retained))
            self.error_message = self.error_message or self._describe_overwrite()
        self._path = self._displaced_path
        self._watch_file(descriptor)
        os.close(old_descriptor)

    def _check_reported_errors(self, data: bytes) -> None:
        """Python only prints the error of a file that it closes implicitly, and then exits 0."""
        for message in _FULL_DISK_MESSAGES:
            if message in data and not self.error_message:
                if is_disk_full(os.path.dirname(self._path)):
                    self.error_message = f"it could not write a file: {message.decode()}"

    def append_data(self, data: bytes) -> None:
        self._check_reported_errors(data)
        if self._descriptor < 0:
            self._buffer += data
            if len(self._buffer) > _MAX_BUFFERED_BYTES:
                self.open_file()
        elif data:
            if checks_path := time.monotonic() > self._last_path_check + _PATH_CHECK_SECONDS:
                self._last_path_check = time.monotonic()
            self._verify_file(checks_path)
            _write_data(self._descriptor, data)
            self._retain_data(data)

    def close_file(self) -> None:
        """Call this when no process of the run is left."""
        try:
            if self._is_detached():
                return
            if self._descriptor < 0:
                self._descriptor = self._create_final_file()
                _write_data(self._descriptor, self._buffer)
                return
            self._verify_file(checks_path=True)
            if self._path != self._log_path and not os.path.lexists(self._log_path):
                os.rename(self._path, self._log_path)
        finally:
            if self._descriptor >= 0:
                os.close(self._descriptor)


def _open_path(path: str, extra_flags: int = 0) -> int:
    return files.retry_transient_errors(os.open, path, _OPEN_FLAGS | extra_flags, 0o666)


def _write_data(descriptor: int, data: bytes) -> None:
    while data:
        data = data[files.retry_transient_errors(os.write, descriptor, data) :]
