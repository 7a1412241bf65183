"""Recording an experiment's run, from inside the engine."""

import os
import resource
import threading
from pathlib import Path

from msgspec.structs import asdict, replace

from hpcnb.recorder import allocation
from hpcnb.recorder.accounting import ProcessTreeMonitor
from hpcnb.recorder.allocation import Node
from hpcnb.recorder.diagnostics import warn_on_error
from hpcnb.recorder.formats import GB
from hpcnb.recorder.logger import Logger
from hpcnb.recorder.options import LoggerOptions
from hpcnb.recorder.paths import DEFAULT_TEMPLATE, get_manifest_path
from hpcnb.recorder.session import RecordingSession
from hpcnb.system.processes import OWNER_VARIABLE
from hpcnb.system.supervision import to_shell_status

_JOIN_TIMEOUT_SECONDS = 30
_BLOCK_BYTES = 512  # the unit of ru_inblock and ru_oublock


class RunRecording:
    """A run's loggers. The head node's is a thread, so that it starts before a short run ends."""

    def __init__(self) -> None:
        self._session: RecordingSession | None = None
        self._logger: Logger | None = None
        self._threads: list[threading.Thread] = []

    def start_loggers(
        self, options: LoggerOptions, environment: dict[str, str], nodes: list[Node]
    ) -> None:
        """Start recording on `nodes`, without waiting for the remote loggers."""
        session = self._session = RecordingSession(options, environment, nodes, program=None)
        logger = self._logger = Logger(session.node_options[0], environment, is_new_run=True)

        def record_head_node() -> None:
            with warn_on_error(f"the recording of {options.job_id} ended early"):
                logger.record_until_stopped()

        def start_remote_loggers() -> None:
            with warn_on_error("only the head node is measured"):
                session.start_remote_loggers()
                session.wait_for_startup()

        targets = [record_head_node, start_remote_loggers] if len(nodes) > 1 else [record_head_node]
        for target in targets:
            thread = threading.Thread(target=target, name="hpcnb telemetry", daemon=True)
            thread.start()
            self._threads.append(thread)

    def has_lost_files(self) -> bool:
        """Return whether the recording's manifest has been deleted since the start."""
        if not self._session:
            return False
        handle = self._session.handle
        return not get_manifest_path(Path(handle.directory), handle.job_id).exists()

    def stop(self, exit_status: int | None, usage: resource.struct_rusage | None = None) -> None:
        """End the recording. `usage`, from `os.wait4`, supplies the usage after the last sample."""
        if exit_status is not None:
            exit_status = to_shell_status(exit_status)
        logger, self._logger = self._logger, None
        session, self._session = self._session, None
        with warn_on_error("the recording was not finished"):
            if logger:
                if usage:
                    _apply_final_usage(logger.sampler.process_tree, usage)
                logger.request_stop(exit_status)
                for thread in self._threads:
                    thread.join(_JOIN_TIMEOUT_SECONDS)
                if not any(thread.is_alive() for thread in self._threads):
                    logger.release_resources()
            if session:
                session.stop_loggers(exit_status)


def _apply_final_usage(process_tree: ProcessTreeMonitor, usage: resource.struct_rusage) -> None:
    process_tree.min_totals = {
        "cpu": usage.ru_utime + usage.ru_stime,
        "minor_faults": usage.ru_minflt,
        "major_faults": usage.ru_majflt,
        "io_read_bytes": usage.ru_inblock * _BLOCK_BYTES,
        "io_write_bytes": usage.ru_oublock * _BLOCK_BYTES,
    }
    # A child's ru_maxrss starts at that of its parent, so only a larger value is the run's.
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        process_tree.peak_rss_bytes = max(process_tree.peak_rss_bytes, usage.ru_maxrss << 10)


def start_run_recording(
    output_directory: str,
    job_id: str,
    pid: int,
    environment: dict[str, str],
    *,
    walltime: float | None,
    mem_request: float | None,
    ppn: int,
    nodes: int,
    alone: bool,
) -> RunRecording:
    """Record the run whose shell, `pid`, has just started. Neither this nor `.stop` ever raises.

    `walltime` is in hours, and `mem_request` in GB per node. Unless the run is `alone` in its
    allocation, only its own processes on this node are counted.
    """
    recording = RunRecording()
    with warn_on_error(f"{job_id} is not being recorded"):
        # The engine kills every process that has the run's owner variable, so loggers must not.
        environment = dict(environment)
        owner = environment.pop(OWNER_VARIABLE, None)
        if alone and nodes > 1:
            recorded_nodes = allocation.list_nodes(environment)
        else:
            recorded_nodes = [Node(allocation.get_hostname(environment))]
        identity = replace(allocation.get_job_identity(environment, pid), job_id=job_id)
        options = LoggerOptions(
            **asdict(identity),
            output=os.path.join(os.path.abspath(output_directory), DEFAULT_TEMPLATE),
            tree_pid=pid,
            mark=f"{OWNER_VARIABLE}={owner}" if owner else None,
            procs_from="auto" if alone else "tree",
            booked_walltime=round((walltime or 0) * 3600),
            booked_mem=round((mem_request or 0) * GB) * len(recorded_nodes),
            booked_cpus=ppn,
        )
        recording.start_loggers(options, environment, recorded_nodes)
    return recording
