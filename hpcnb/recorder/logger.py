"""One node's logger: when it samples, what it writes, and when it stops."""

import os
import select
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hpcnb.recorder.allocation import Environment, get_job_identity
from hpcnb.recorder.diagnostics import TelemetryError, print_warning
from hpcnb.recorder.formats import encode_indented_json
from hpcnb.recorder.options import OUTPUT_DIRECTORY_VARIABLE, LoggerOptions
from hpcnb.recorder.paths import SUMMARY_SUFFIX, expand_template, resolve_output_template
from hpcnb.recorder.records import LOGGER_VERSION
from hpcnb.recorder.sampler import Sampler
from hpcnb.recorder.summary import SummaryBuilder
from hpcnb.system.files import read_bytes, write_atomically
from hpcnb.system.log import log_debug, log_os_errors
from hpcnb.system.polling import wait_until
from hpcnb.system.process_procfs import read_process
from hpcnb.system.processes import is_process_running

_FLUSH_INTERVAL_SECONDS = 2.0
_MIN_SAMPLE_SECONDS = 0.1  # the kernel counts CPU time in 10 ms ticks, so less is mostly noise
_EXIT_STATUS_TIMEOUT_SECONDS = 2
_MAX_CONSECUTIVE_FAILURES = 20
_MAX_PIDFDS = 64
_END_EVENT_FIELDS = (
    "user_id", "job_id", "exit_status", "exit_reason", "duration_sec", "samples",
    "cpu_core_seconds", "cpu_core_hours",
)  # fmt: skip


class Logger:
    """Records one node. The constructor starts the counters and writes the `job_start` event.

    `is_new_run` means that the process `options.tree_pid` has just started, and that its parent
    will call `request_stop`.
    """

    def __init__(
        self, options: LoggerOptions, environment: Environment, is_new_run: bool = False
    ) -> None:
        self._options, self._is_new_run = options, is_new_run
        watched_pid = None if is_new_run else options.tree_pid
        self._root_process = read_process(watched_pid) if watched_pid else None
        self.sampler = sampler = Sampler(options, environment, include_past_usage=is_new_run)
        self._common_fields = sampler.build_common_fields()
        hostname = self._common_fields["hostname"]
        self._stream_path = Path(expand_template(options.output, hostname, options))
        start_fields = self._common_fields | sampler.build_start_fields()
        start_fields["logger_version"] = LOGGER_VERSION
        self._summary = SummaryBuilder(
            start_fields | sampler.build_method_fields(), sampler.start_timestamp
        )
        self._pending_lines: list[bytes] = []
        self._exit_status: int | None = None
        self._is_stopping = False
        self._pidfds: dict[int, int] = {}
        try:
            if watched_pid and not self._root_process:
                raise TelemetryError(f"there is no process {watched_pid} to measure")
            self._stream_path.parent.mkdir(parents=True, exist_ok=True)
            if options.summary_every:
                self._write_summary(is_partial=True)
            self._queue_event("job_start", start_fields | {"t": sampler.start_timestamp})
            self._flush_events()
            self._wakeup_read_end, self._wakeup_write_end = os.pipe()
        except BaseException:
            sampler.gpu_monitor.stop_polling()
            raise

    def record_until_stopped(self) -> None:
        """Sample at the configured interval, and write the final summary when stopped."""
        interval, summary_interval = self._options.interval, self._options.summary_every
        sample_time = interval
        flush_time = summary_time = 0.0
        failure_count = 0
        while self._wait_for_sample_time(sample_time):
            try:
                self._record_sample()
                now = self.sampler.last_sample_seconds
                # Both periods start short, to limit the data lost if the logger is killed early.
                if now - flush_time >= min(_FLUSH_INTERVAL_SECONDS, max(flush_time, 0.5)):
                    self._flush_events()
                    flush_time, failure_count = now, 0
                summary_period = min(summary_interval, max(summary_time, 1))
                if summary_interval and now - summary_time >= summary_period:
                    summary_time = now
                    self._write_summary(is_partial=True)
            except (OSError, ValueError) as error:
                failure_count += 1
                if failure_count == _MAX_CONSECUTIVE_FAILURES:
                    print_warning(
                        f"stopped writing {self._stream_path} after {failure_count} errors: {error}"
                    )
                    return
            earliest_time = self.sampler.get_elapsed_seconds() + interval / 2
            sample_time = max(sample_time + interval, earliest_time)
        self._finish_recording()

    def request_stop(self, exit_status: int | None = None) -> None:
        """Make `record_until_stopped` return. Safe in another thread or a signal handler."""
        if not self._is_stopping:
            self._exit_status, self._is_stopping = exit_status, True
            os.write(self._wakeup_write_end, b".")

    def release_resources(self) -> None:
        """Close the descriptors and end the GPU thread, after `record_until_stopped` returns."""
        self._is_stopping = True
        self.sampler.gpu_monitor.stop_polling()
        for descriptor in (self._wakeup_read_end, self._wakeup_write_end, *self._pidfds.values()):
            os.close(descriptor)

    def _queue_event(self, event: str, fields: dict[str, Any]) -> None:
        self._pending_lines.append(msgspec.json.encode({"event": event} | fields) + b"\n")

    def _flush_events(self) -> None:
        # On NFS, other hosts see the new lines only after the file is closed.
        lines, self._pending_lines = self._pending_lines, []
        with self._stream_path.open("a+b") as stream:
            if (size := stream.tell()) and os.pread(stream.fileno(), 1, size - 1) != b"\n":
                stream.write(b"\n")  # a full disk or a signal truncated the previous write
            stream.write(b"".join(lines))

    def _write_summary(self, is_partial: bool) -> dict[str, Any]:
        peak_rss_bytes = self.sampler.process_tree.peak_rss_bytes
        record = self._summary.build_record(is_partial, self._exit_status, peak_rss_bytes)
        write_atomically(f"{self._stream_path}{SUMMARY_SUFFIX}", encode_indented_json(record))
        return record

    def _record_sample(self) -> None:
        sample = self.sampler.take_sample()
        self._summary.add_sample(sample)
        self._queue_event("job_log", self._common_fields | sample)

    def _finish_recording(self) -> None:
        sampler = self.sampler
        earliest_time = sampler.last_sample_seconds + _MIN_SAMPLE_SECONDS
        time.sleep(max(earliest_time - sampler.get_elapsed_seconds(), 0))
        self._record_sample()
        if self._options.exit_status_file and not self._is_new_run:
            # A scheduler signals the logger and the script together, so the script may not have
            # written its status yet.
            wait_until(self._has_job_ended, _EXIT_STATUS_TIMEOUT_SECONDS, interval_seconds=0.05)
        self._flush_events()
        record = self._write_summary(is_partial=False)
        end_timestamp = round(sampler.start_timestamp + sampler.last_sample_seconds, 3)
        end_fields = {name: record[name] for name in _END_EVENT_FIELDS}
        self._queue_event("job_end", {"t": end_timestamp} | end_fields)
        self._flush_events()

    def _wait_for_sample_time(self, sample_time: float) -> bool:
        """Sleep until `sample_time`, in elapsed seconds. Return False if the logger must stop."""
        while not (self._is_stopping or self._has_job_ended()):
            self._update_pidfds()
            poller = select.poll()
            for descriptor in (self._wakeup_read_end, *self._pidfds.values()):
                poller.register(descriptor, select.POLLIN)
            remaining_seconds = max(sample_time - self.sampler.get_elapsed_seconds(), 0)
            if poller.poll(1000 * min(remaining_seconds, 1)):
                # Read the final counters of the exited process before it is reaped.
                self.sampler.process_tree.update_counters()
            if self.sampler.get_elapsed_seconds() >= sample_time and not self._is_stopping:
                return True
        return False

    def _update_pidfds(self) -> None:
        """Keep a descriptor, readable at exit, for each process whose counters would be lost."""
        root_pids = self.sampler.process_tree.find_root_pids()
        for pid in self._pidfds.keys() - root_pids:
            os.close(self._pidfds.pop(pid))
        if not hasattr(os, "pidfd_open"):  # Python was built for Linux before 5.3
            return
        for pid in sorted(root_pids - self._pidfds.keys())[: _MAX_PIDFDS - len(self._pidfds)]:
            try:
                self._pidfds[pid] = os.pidfd_open(pid)
            except OSError as error:  # the process has exited, or the kernel lacks the call
                log_debug("could not open a pidfd for process %d: %s", pid, error)

    def _has_job_ended(self) -> bool:
        if self._read_exit_status_file():
            return True
        root = self._root_process
        return root is not None and not is_process_running(root.pid, root.start_time)

    def _read_exit_status_file(self) -> bool:
        """Store the status in the exit status file. Return whether the file has been written."""
        if not (path := self._options.exit_status_file):
            return False
        content = b""
        with log_os_errors("read the exit status file", FileNotFoundError):
            # Opening the directory invalidates the NFS client's cached absence of the file.
            os.close(os.open(os.path.dirname(path) or ".", os.O_RDONLY))
            content = read_bytes(path)
        if content:
            with suppress(ValueError):  # the content is "unknown"
                self._exit_status = int(content)
        return bool(content)


def run_logger(overrides: Mapping[str, Any]) -> None:
    """Record this node until a signal arrives or the job ends. Call it from the main thread.

    `overrides` are fields of `LoggerOptions`. With no `node_rank`, `cgroup` or `tree_pid`, the
    logger measures the process tree of its parent.
    """
    fields = dict(overrides)
    if "node_rank" not in fields and not fields.get("cgroup"):
        fields.setdefault("tree_pid", os.getppid())
    default_directory = os.environ.get(OUTPUT_DIRECTORY_VARIABLE, "")
    fields["output"] = resolve_output_template(fields.get("output"), default_directory)
    identity = get_job_identity(os.environ, fields.get("tree_pid", os.getpid()))
    logger = Logger(LoggerOptions(**msgspec.structs.asdict(identity) | fields), os.environ)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: logger.request_stop())
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # schedulers send these to the whole job
        signal.signal(number, signal.SIG_IGN)
    logger.record_until_stopped()
