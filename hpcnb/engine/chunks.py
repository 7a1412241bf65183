"""Sending several short runs to a reused worker at once, which saves a round trip for each.

The worker takes a token before each further run, and writes a separator to its output. After a
moment the engine takes the remaining tokens, so that no run waits behind a long one. The last run
that has started is then supervised like any other, and the unstarted ones return to the queue.
"""

import contextlib
import os
import select
import time
from collections.abc import Callable, Iterator

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.fork_launcher import ForkLauncher
from hpcnb.engine.launchers import Launcher, RunProcess
from hpcnb.engine.log_file import LogFile
from hpcnb.engine.output_relay import OutputRelay
from hpcnb.engine.preload import messages
from hpcnb.engine.segment import Segment
from hpcnb.runs.states import RunState
from hpcnb.system import files

_MAX_CHUNK_SIZE = 64
_TARGET_SECONDS = 0.025
_TIMEOUT_SECONDS = 0.1
_POLL_MILLISECONDS = 10
_READ_BYTES = 2**20  # more than a pipe holds, so that no separator is split

type Outcome = tuple[Segment, RunState]


def choose_chunk_size(segment: Segment, last_size: int, seconds_per_run: float) -> int:
    """Return how many runs like `segment` to start together, after some that took so long."""
    execution = segment.settings.execution
    needs_own_supervision = execution.scratch or execution.telemetry or execution.max_mem_request
    if needs_own_supervision or segment.assignment.search or segment.assignment.record.segment > 1:
        return 1
    fitting_count = int(_TARGET_SECONDS / max(seconds_per_run, 1e-6))
    return max(min(2 * last_size, fitting_count, _MAX_CHUNK_SIZE), 1)


class _EndedRun(Launcher):
    def __init__(self, output: bytes, start_time: float, end_time: float) -> None:
        self.initial_output, self.start_time, self.end_time = output, start_time, end_time

    def start_process(self, relay: OutputRelay) -> RunProcess:
        raise NotImplementedError


class _LastRun(ForkLauncher):
    """Takes over a chunk's worker and its pipe."""

    def __init__(
        self, chunk: ForkLauncher, read_end: int, output: bytes, start_time: float
    ) -> None:
        super().__init__(chunk.pool, chunk.slot, chunk.request)
        self._read_end, self.initial_output, self.start_time = read_end, output, start_time
        self.first_pid = chunk.first_pid
        self.event_descriptor = None  # the event may have been read already

    def create_relay(self, log: LogFile, is_synced: bool) -> OutputRelay:
        relay = OutputRelay(log, is_synced=False, read_end=self._read_end)
        relay.append_output(self.initial_output)
        return relay

    def start_process(self, relay: OutputRelay) -> RunProcess:
        return self.slot


def _take_tokens(descriptor: int) -> int:
    count = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            count += os.eventfd_read(descriptor)
    return count


def _read_available(read_end: int) -> bytes:
    try:
        return os.read(read_end, _READ_BYTES)
    except BlockingIOError:
        return b""


def _await_chunk(launcher: ForkLauncher, read_end: int, token_descriptor: int) -> bytes:
    """Return the output, once it has the separator of each run that is ever going to start."""
    separator, output = launcher.request.separator, b""
    deadline, expected_count = time.monotonic() + _TIMEOUT_SECONDS, -1
    poller = select.poll()
    poller.register(launcher.slot.event_descriptor, select.POLLIN)
    os.set_blocking(read_end, False)
    while True:
        poller.poll(_POLL_MILLISECONDS)
        has_ended = launcher.slot.reap_if_exited() is not None
        if expected_count < 0 and (has_ended or time.monotonic() > deadline):
            token_count = _take_tokens(token_descriptor)
            expected_count = len(launcher.request.run_variables) - 1 - token_count
        output += _read_available(read_end)
        if has_ended or (expected_count >= 0 and output.count(separator) == expected_count):
            os.set_blocking(read_end, True)
            return output


def _run_chunk(launcher: ForkLauncher) -> list[Launcher]:
    """Return a launcher for each run that has started."""
    request, start_time = launcher.request, time.monotonic()
    request.separator = os.urandom(16)
    flags = os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC
    token_descriptor = os.eventfd(len(request.run_variables) - 1, flags)
    read_end, write_end = os.pipe()
    with contextlib.suppress(ConnectionError):  # the slot then reports that its worker was killed
        launcher.send_request(write_end, token_descriptor)
    os.close(write_end)
    output, *later_parts = _await_chunk(launcher, read_end, token_descriptor).split(
        request.separator
    )
    os.close(token_descriptor)
    launchers: list[Launcher] = []
    for part in later_parts:
        (end_time,) = messages.TIME_FORMAT.unpack_from(part)
        launchers.append(_EndedRun(output, start_time, end_time))
        output, start_time = part[messages.TIME_FORMAT.size :], end_time
    if launcher.is_process_retained():
        os.close(read_end)
        launcher.release_process(was_signalled=False)
        return [*launchers, _EndedRun(output, start_time, time.monotonic())]
    return [*launchers, _LastRun(launcher, read_end, output, start_time)]


def _add_runs(launcher: ForkLauncher, segments: list[Segment]) -> int:
    """Add as many as fit in the request, and return their count."""
    run_variables = launcher.request.run_variables
    max_length = messages.MAX_MESSAGE_BYTES // 2 - len(messages.encode_message(run_variables))
    for segment in segments:
        segment.execution.prepare_process()
        variables = segment.execution.build_worker_variables()
        if (
            not variables
            or (max_length := max_length - len(messages.encode_message(variables))) < 0
        ):
            break
        run_variables.append(variables)
    return len(run_variables)


def iter_chunk_outcomes(
    allocation: Allocation, segments: list[Segment], supervise_segment: Callable[[Segment], None]
) -> Iterator[Outcome]:
    """Execute or withdraw `segments`, which are first ones, and have one function and one grant."""
    prepared_segments = []
    for segment in segments:
        if outcome := segment.prepare_segment():
            yield segment, outcome
        else:
            prepared_segments.append(segment)
    if not prepared_segments:
        return
    first_segment = prepared_segments[0]
    first_segment.execution.prepare_process()
    launcher = first_segment.execution.create_launcher(first_segment.grant)
    assert launcher
    count = _add_runs(launcher, prepared_segments[1:]) if isinstance(launcher, ForkLauncher) else 1
    records = [segment.run.to_record() for segment in prepared_segments[:count]]
    files.retry_transient_errors(allocation.journal.append_records, records)
    if isinstance(launcher, ForkLauncher):
        allocation.bookkeeping_lock.release_if_held()
        launchers = _run_chunk(launcher)
        allocation.bookkeeping_lock.try_acquire(count)
    else:
        launcher.start_time, launchers = time.monotonic(), [launcher]
    for segment in prepared_segments[len(launchers) :]:
        yield segment, segment.withdraw_segment()
    supervise_segment(prepared_segments[len(launchers) - 1])
    for segment, launcher in zip(prepared_segments, launchers, strict=False):
        yield segment, segment.finish_segment(launcher)
