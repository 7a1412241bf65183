"""Submits experiments while it injects a seeded random sequence of faults."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from programs import find_engine_processes
from support import wait_until

CLIENT_PATH = Path(__file__).with_name("client.py")
# The names are methods of FaultInjector, which return whether the fault took effect.
FAULT_WEIGHTS = {
    "kill_submitter": 4,  # forced first, while run lists are still pending
    "kill_engine": 6,
    "truncate_journal": 4,
    "kill_advance": 4,
    "fill_disk": 2,
    "toggle_clock_skew": 2,
    "toggle_visibility_delay": 2,
    "interrupt_controller": 1,
}
ENGINE_FAULTS = ("kill_engine", "truncate_journal")
INJECTION_TIMEOUT_SECONDS = 120


class FaultInjector:
    """`dest_dirs` are the experiments, which are all in the root of one small file system."""

    def __init__(self, cluster, dest_dirs, runlist_paths, flags_directory, seed):
        self._cluster = cluster
        self._dest_dirs = dest_dirs
        self._pending_runlists = list(runlist_paths)
        self._flags_directory = flags_directory
        self._rng = random.Random(seed)
        self._client = subprocess.Popen(
            [sys.executable, CLIENT_PATH], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def inject_faults(self, fault_count):
        """Inject `fault_count` faults, including every type. Return the count of each type."""
        fault_counts, runlist_count = Counter(), len(self._pending_runlists)
        deadline = time.monotonic() + INJECTION_TIMEOUT_SECONDS
        while (injected_count := fault_counts.total()) < fault_count:
            # Submissions keep slightly ahead of the faults, but some remain until the end.
            submitted_fraction = (injected_count + 6) / (fault_count + 8)
            if len(self._pending_runlists) >= runlist_count * (1 - submitted_fraction):
                self._submit_next_runlist()
            unused_faults = [name for name in FAULT_WEIGHTS if not fault_counts[name]]
            is_forced = bool(unused_faults) and injected_count > fault_count / 2
            if is_forced:
                fault_name = unused_faults[0]
            else:
                [fault_name] = self._rng.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))
            if getattr(self, fault_name)():
                fault_counts[fault_name] += 1
                deadline = time.monotonic() + INJECTION_TIMEOUT_SECONDS
            elif is_forced and fault_name in ENGINE_FAULTS and not self._has_running_engine():
                self._submit_next_runlist()  # otherwise the fault could never take effect
            assert time.monotonic() < deadline, f"{fault_name} has no effect after {fault_counts}"
            time.sleep(self._rng.uniform(0, 0.4))
        for flag_path in self._flags_directory.iterdir():
            flag_path.unlink()
        return fault_counts

    def finish_submissions(self):
        """Submit the remaining run lists, and stop the client."""

        def submit_and_check():
            self._submit_next_runlist()
            return not self._pending_runlists

        wait_until(submit_and_check, 600)
        self._client.communicate()

    def _call_client(self, operation, path, kill_delay_seconds=None):
        self._client.stdin.write(f"{operation} {path}\n".encode())
        pid = int(self._client.stdout.readline())
        if kill_delay_seconds is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                time.sleep(kill_delay_seconds)
                process.kill()
        exit_status = int(self._client.stdout.readline())
        assert exit_status in (0, 2, -signal.SIGKILL), f"{operation} exited with {exit_status}"
        return exit_status

    def _submit_next_runlist(self):
        if self._pending_runlists and self._call_client("submit", self._pending_runlists[0]) == 0:
            self._pending_runlists.pop(0)

    def _has_running_engine(self):
        return any(map(find_engine_processes, self._dest_dirs))

    def _kill_random_engine(self):
        """Return the path of the killed engine's journal, or None if no engine was killed."""
        dest_dir = self._rng.choice(self._dest_dirs)
        # There may be no engine, or it may exit while it is inspected.
        with contextlib.suppress(psutil.Error, IndexError, KeyError):
            engine = self._rng.choice(find_engine_processes(dest_dir))
            job = f"{engine.cmdline()[5]}.{engine.environ()['HPCNB_INDEX']}"
            engine.kill()
            return dest_dir / ".hpcnb" / "journals" / job
        return None

    def _toggle_flag(self, name):
        """Toggle a fault that stays active while others occur. Return whether it is now active."""
        flag_path = self._flags_directory / name
        if flag_path.exists():
            flag_path.unlink()
            return False
        flag_path.touch()
        return True

    def kill_submitter(self):
        delay_seconds = self._rng.uniform(0, 0.2)
        if not self._pending_runlists:
            return False
        exit_status = self._call_client("submit", self._pending_runlists[0], delay_seconds)
        return exit_status == -signal.SIGKILL

    def kill_advance(self):
        dest_dir = self._rng.choice(self._dest_dirs)
        return self._call_client("advance", dest_dir, self._rng.uniform(0, 0.06)) == -signal.SIGKILL

    def kill_engine(self):
        return self._kill_random_engine() is not None

    def truncate_journal(self):
        journal_path = self._kill_random_engine()
        with contextlib.suppress(FileNotFoundError):
            if journal_path and (byte_count := journal_path.stat().st_size):
                os.truncate(journal_path, max(byte_count - self._rng.randint(1, 60), 0))
                return True
        return False

    def fill_disk(self):
        filler_path = self._dest_dirs[0].parent / "filler"
        try:
            with open(filler_path, "wb", buffering=0) as filler_file:
                while True:
                    filler_file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        time.sleep(self._rng.uniform(0.2, 1.5))
        filler_path.unlink()
        return True

    def toggle_clock_skew(self):
        return self._toggle_flag("clock_skew")

    def toggle_visibility_delay(self):
        return self._toggle_flag("visibility_delay")

    def interrupt_controller(self):
        """Suspend or restart the test cluster's slurmctld."""
        pid_path = Path(self._cluster.script_variables["CLUSTER_DIR"], "pids/slurmctld")
        controller = psutil.Process(int(pid_path.read_text()))
        outage_seconds = self._rng.uniform(1, 4)
        if self._rng.random() < 0.5:
            # Requests that time out during a suspension are still executed afterwards.
            controller.send_signal(signal.SIGSTOP)
            time.sleep(outage_seconds)
            controller.send_signal(signal.SIGCONT)
            return True
        command, environment = controller.cmdline(), controller.environ()
        controller.terminate()
        wait_until(lambda: not controller.is_running() or controller.status() == "zombie")
        time.sleep(outage_seconds)
        new_controller = subprocess.Popen(
            command,
            env=environment,
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        pid_path.write_text(str(new_controller.pid))
        return True
