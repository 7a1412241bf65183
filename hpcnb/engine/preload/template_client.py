"""An engine's end of one template: what it has preloaded, and the workers that it has forked."""

import os
import re
import select
import signal
import socket
import threading
from resource import struct_rusage

from hpcnb.engine.preload import messages
from hpcnb.engine.shared_objects import list_shared_objects
from hpcnb.system import files
from hpcnb.system.log import log_debug, log_os_errors
from hpcnb.system.supervision import ChildProcess

_LOAD_TIMEOUT_SECONDS = 600
# Code like this may change what a later import does, if only for some of its parameters.
_IMPORT_SETUP_PATTERN = re.compile(
    rb"environ\s*(\[[^]]*\]\s*[+]?=[^=]|\|=|\.(update|setdefault|pop))|putenv|sys\.(path|modules)\b"
)


class TemplateUnavailableError(Exception):
    """The template could not be started, so its runs need processes of their own."""


class Slot:
    """A sequence of workers. During a run, it has the interface of a `ChildProcess`."""

    def __init__(self, template: Template, channel: socket.socket) -> None:
        self.template, self.generation = template, template.generation
        self._channel, self.event_descriptor = channel, channel.fileno()
        self._poller = select.poll()
        self._poller.register(channel, select.POLLIN)
        self.pid = 0  # of the current worker, once that is known
        self.is_worker_idle = False  # it has finished a run, and has not exited
        self.exit_code: int | None = None
        self.resource_usage: struct_rusage | None = None

    def await_worker(self) -> bool:
        """Return whether a worker is waiting for a run."""
        if not self.is_worker_idle:
            message, _ = messages.receive_message(self._channel)
            if not isinstance(message, messages.WorkerStarted):
                return False
            self.pid = message.pid
        return not self._poller.poll(0)

    def start_runs(self, request: messages.StartRuns, descriptors: tuple[int, ...]) -> None:
        self.exit_code, self.resource_usage, self.is_worker_idle = None, None, False
        messages.send_message(self._channel, request, descriptors)

    def _receive_event(self) -> None:
        match messages.receive_message(self._channel)[0]:
            case messages.RunEnded():
                self.exit_code, self.is_worker_idle = 0, True
            case messages.WorkerExited(exit_code, usage):
                self.exit_code, self.resource_usage = exit_code, struct_rusage(usage)
            case messages.ImportReport(module_names):
                self.template.accept_report(module_names)
            case _:  # the worker's parent was killed, so the exit status is lost
                self.exit_code = -signal.SIGKILL

    def reap_if_exited(self) -> int | None:
        while self.exit_code is None and self._poller.poll(0):
            self._receive_event()
        return self.exit_code

    def wait_for_exit(self) -> int:
        while self.exit_code is None:
            self._receive_event()
        return self.exit_code

    def close_slot(self) -> None:
        self._channel.close()


class Template:
    """The first runs import their own libraries. If that proves safe, the template then does."""

    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        function_path: str,
        module_paths: list[str],
        arguments_loader: str,
    ) -> None:
        self._command, self.environment = command, environment
        self._function_path, self._module_paths = function_path, module_paths
        self._arguments_loader = arguments_loader
        self._lock = threading.Lock()
        self._process: ChildProcess | None = None
        self._channel: socket.socket | None = None
        self._safe_preloads: list[messages.Preload] = []
        self._due_preloads: list[messages.Preload] = []
        self._run_counts_by_shared_path: dict[str, int] = {}
        self._shared_paths_by_file: dict[str, list[str]] = {}
        self.generation = 0  # increases whenever a new slot would have more loaded than an old one
        self.needs_report = self._may_share_objects = True

    def accept_report(self, module_names: str | None) -> None:
        with self._lock:
            if not self.needs_report:
                return
            if module_names is None:
                log_debug("each run imports its libraries, since the first one set up an import")
            elif not self._may_set_up_imports():
                loads_function = not self._module_paths
                self._request_preload(
                    messages.Preload(self._function_path, loads_function, module_names)
                )
            self.needs_report = False

    def _may_set_up_imports(self) -> bool:
        with log_os_errors("read a function's source"):
            for path in (self._function_path, *self._module_paths):
                if match := _IMPORT_SETUP_PATTERN.search(files.read_bytes(path)):
                    log_debug("each run imports its libraries, since %s has %r", path, match[0])
                    return True
            return False
        return True

    def _request_preload(self, preload: messages.Preload) -> None:
        self._due_preloads.append(preload)
        self.generation += 1

    def register_objects(self, objects_path: str) -> None:
        """Preload the first run's large objects, and any that a second run needs."""
        if not self._may_share_objects or not (objects_path or not self._shared_paths_by_file):
            return
        with self._lock, log_os_errors(f"read {objects_path}"):
            is_first_run, due_paths = not self._shared_paths_by_file, []
            for file_path in (self._function_path, objects_path):
                if (paths := self._shared_paths_by_file.get(file_path)) is None:
                    paths = self._shared_paths_by_file[file_path] = list_shared_objects(file_path)
                for path in paths:
                    count = self._run_counts_by_shared_path.get(path, is_first_run) + 1
                    self._run_counts_by_shared_path[path] = count
                    if count == 2:
                        due_paths.append(path)
            if due_paths:
                self._request_preload(messages.Preload(self._function_path, False, "", due_paths))

    def _receive_problem(self, channel: socket.socket) -> str:
        try:
            reply, _ = messages.receive_message(channel)
        except TimeoutError:
            return f"it did not reply in {_LOAD_TIMEOUT_SECONDS} s"
        return reply.problem if isinstance(reply, messages.PreloadResult) else "it exited"

    def _start_process(self) -> socket.socket:
        self._channel, child_channel = messages.create_socket_pair()
        self._channel.settimeout(_LOAD_TIMEOUT_SECONDS)
        with child_channel, open(os.devnull, "wb") as null_file:
            descriptors = {messages.CONTROL_DESCRIPTOR: child_channel.fileno()}
            descriptors |= dict.fromkeys((1, 2), null_file.fileno())
            self._process = ChildProcess(self._command, self.environment, descriptors=descriptors)
        if problem := self._receive_problem(self._channel):
            self._stop_process()
            raise TemplateUnavailableError(problem)
        self._due_preloads, self._safe_preloads = self._safe_preloads + self._due_preloads, []
        return self._channel

    def _prepare_process(self) -> socket.socket:
        if self._process and self._process.reap_if_exited() is not None:
            self._stop_process()
        channel = self._channel or self._start_process()
        while self._due_preloads:
            messages.send_message(channel, preload := self._due_preloads.pop(0))
            if problem := self._receive_problem(channel):
                log_debug("each run loads its own libraries or objects, since %s", problem)
                self._may_share_objects &= not preload.shared_paths
                self._stop_process()
                channel = self._start_process()
            else:
                self._safe_preloads.append(preload)
        return channel

    def create_slot(self) -> Slot:
        with self._lock:
            control_channel = self._prepare_process()
            channel, child_channel = messages.create_socket_pair()
            with child_channel:
                request = messages.StartSlot(self._arguments_loader)
                messages.send_message(control_channel, request, [child_channel.fileno()])
            return Slot(self, channel)

    def _stop_process(self) -> None:
        """Its slots continue."""
        if self._channel:
            self._channel.close()
        if self._process and self._process.reap_if_exited() is None:
            os.kill(self._process.pid, signal.SIGKILL)
            self._process.wait_for_exit()
        self._channel = self._process = None

    def close_template(self) -> None:
        with self._lock:
            self._stop_process()
