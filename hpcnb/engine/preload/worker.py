"""The processes of one slot: a parent that only forks and waits, and the worker that runs."""

import _signal  # type: ignore[import-not-found]
import atexit
import ctypes
import fcntl
import os
import pkgutil
import socket
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
lazy from typing import Any

import msgspec

from hpcnb.engine import function_process
from hpcnb.engine.file_reads import READ_LOGGER
from hpcnb.engine.function import run_call
from hpcnb.engine.preload import messages
from hpcnb.engine.preload.import_observer import ImportObserver
from hpcnb.engine.shared_objects import discard_used_objects
from hpcnb.system import process_tags
from hpcnb.system.process_procfs import count_open_files

_MAX_RUN_COUNT = 20_000  # for one worker, since the C library never frees a variable's old value
# Each run is recorded as reading the files of its worker's earlier ones.
_MAX_READING_RUN_COUNT = 16
_flush_c_streams = ctypes.CDLL(None).fflush


def serve_slot(channel: socket.socket, arguments_loader: str) -> int:
    """Return an exit status in a worker. In the parent, this never returns."""
    load_arguments = pkgutil.resolve_name(arguments_loader) if arguments_loader else dict
    worker = Worker(channel, load_arguments)
    try:
        while pid := os.fork():
            os.setpgid(pid, pid)
            messages.send_message(channel, messages.WorkerStarted(pid))
            _, wait_status, usage = os.wait4(pid, 0)
            exit_code = os.waitstatus_to_exitcode(wait_status)
            messages.send_message(channel, messages.WorkerExited(exit_code, tuple(usage)))
    except OSError:  # the engine has closed the slot, or will see that it has ended
        os._exit(0)
    return worker.serve_runs()


def _has_original_streams() -> bool:
    stdout, stderr = sys.stdout, sys.stderr
    is_replaced = stdout is not sys.__stdout__ or stderr is not sys.__stderr__
    return not (is_replaced or getattr(stdout, "closed", True) or getattr(stderr, "closed", True))


def _reset_libraries() -> None:
    """Discard the state that programs commonly leave for the end of their process to discard."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
    warnings._filters_mutated()  # type: ignore[attr-defined]  # each warning is then shown again


def _has_foreground_thread() -> bool:
    return sum(not thread.daemon for thread in threading.enumerate()) > 1


def _close_descriptors(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    _flush_c_streams(None)


def _is_file_open_for_writing(descriptor: int) -> bool:
    try:
        is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
        return bool(is_writable) and stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:  # the descriptor of the listing itself
        return False


class Worker:
    """It is created before the fork, since each page that a new process modifies is copied."""

    def __init__(
        self, channel: socket.socket, load_arguments: Callable[[], dict[str, Any]]
    ) -> None:
        self._channel, self._load_arguments = channel, load_arguments
        self._null_descriptor = os.open(os.devnull, os.O_WRONLY)
        process_tags.read_last_pid()  # it opens a descriptor
        self._descriptor_count = count_open_files(os.getpid())
        self._original_tag = process_tags.read_tag(os.getpid())
        self._variables: dict[str, str] = {}
        self._cpu_ids: tuple[int, ...] = ()
        self._all_cpu_ids = os.sched_getaffinity(0)
        self._pid = self._run_count = 0

    def serve_runs(self) -> int:
        self._pid = os.getpid()
        _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)  # the wrapper's enums copy 30 more pages
        while True:
            request, descriptors = messages.receive_message(self._channel)
            if not isinstance(request, messages.StartRuns):
                return self._exit_process(0, ())
            if request.pid != self._pid:
                _close_descriptors(descriptors)
                continue
            if (exit_status := self._execute_runs(request, descriptors)) is not None:
                return self._exit_process(exit_status, descriptors)
            os.dup2(self._null_descriptor, 1)
            os.dup2(self._null_descriptor, 2)
            _close_descriptors(descriptors)
            messages.send_message(self._channel, messages.RunEnded())

    def _execute_runs(self, request: messages.StartRuns, descriptors: Sequence[int]) -> int | None:
        """Return an exit status if this process must exit, which then ends the current run."""
        if request.cpu_ids != self._cpu_ids:
            self._cpu_ids = request.cpu_ids
            for thread_id in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread_id), request.cpu_ids or self._all_cpu_ids)
        for index, variables in enumerate(request.run_variables):
            start_time = time.monotonic()
            if index:
                try:
                    os.eventfd_read(descriptors[1])
                except BlockingIOError:
                    break
                os.write(descriptors[0], request.separator + messages.TIME_FORMAT.pack(start_time))
            directory, tag = variables["HPCNB_RUN_DIR"], int(variables[process_tags.TAG_VARIABLE])
            os.dup2(descriptors[0], 1)
            os.dup2(descriptors[0], 2)
            process_tags.set_own_tag(tag)
            os.chdir(directory)
            self._set_variables(variables)
            first_pid = request.is_reusable and process_tags.read_last_pid()
            exit_status = self._call_function(directory, request.reports_imports and not index)
            if exit_status or not request.is_reusable or not self._may_continue(descriptors):
                return exit_status
            process_tags.set_own_tag(self._original_tag)
            if process_tags.has_tagged_process(tag, first_pid, time.monotonic() - start_time):
                return 0
            _reset_libraries()
            _flush_output()
            function_process.leave_run_directory(directory)
        return None

    def _set_variables(self, variables: dict[str, str]) -> None:
        for name in self._variables.keys() - variables.keys():
            os.environ.pop(name, None)
        for name, value in variables.items() - self._variables.items():
            os.environ[name] = value
        self._variables = variables

    def _call_function(self, directory: str, reports_imports: bool) -> int:
        call_text = function_process.get_call_text(self._variables, directory)
        call = function_process.CallDescription(*msgspec.json.decode(call_text))
        observer = ImportObserver(directory) if reports_imports else None
        exit_status = run_call(directory, call, self._load_arguments)
        if observer and not exit_status and os.getpid() == self._pid:
            names = observer.finish_observation(
                function_process.has_original_import_path(directory)
            )
            is_too_long = names and len(names.encode()) > messages.MAX_MESSAGE_BYTES - 1024
            if names and is_too_long:  # the last ones import most of the others
                names = names[-messages.MAX_MESSAGE_BYTES // 2 :].partition(" ")[2]
            messages.send_message(self._channel, messages.ImportReport(names))
        return exit_status

    def _has_unclosed_file(self, descriptors: Sequence[int]) -> bool:
        if count_open_files(os.getpid()) == self._descriptor_count + len(descriptors):
            return False
        return any(map(_is_file_open_for_writing, map(int, os.listdir("/proc/self/fd"))))

    def _may_continue(self, descriptors: Sequence[int]) -> bool:
        """Return False if the run has left anything that must end before its outcome."""
        self._run_count += 1
        return not (
            self._run_count >= _MAX_RUN_COUNT
            or os.getpid() != self._pid
            or "hpcnb.checkpoint" in sys.modules  # it holds state of this run
            or READ_LOGGER.reading_run_count >= _MAX_READING_RUN_COUNT
            or not discard_used_objects()
            or not _has_original_streams()
            or self._has_unclosed_file(descriptors)
            or (threading.active_count() > 1 and _has_foreground_thread())
        )

    def _exit_process(self, exit_status: int, descriptors: Sequence[int]) -> int:
        """Skip the interpreter's finalization, which copies every page, unless a file needs it."""
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        if self._has_unclosed_file(descriptors) or not _has_original_streams():
            return exit_status
        _flush_output()
        os._exit(exit_status)
