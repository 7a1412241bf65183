"""What an engine knows of its own job: its identity, its time limit and its journal."""

import functools
import itertools
import os
import sys
import threading
import time
lazy from collections.abc import Sequence

from hpcnb.control.strategies import get_strategy
from hpcnb.engine.bookkeeping_lock import BookkeepingLock
from hpcnb.ledger.claims import Claims
from hpcnb.ledger.journal import Journal
from hpcnb.ledger.manifest import JobManifest
from hpcnb.ledger.paths import get_job_file_path, get_job_tag, get_ledger_path
from hpcnb.ledger.records import AnyRecord
from hpcnb.runs.environment import (
    add_allocation_variables,
    read_control_environment,
    read_stored_environment,
)
from hpcnb.system.files import retry_transient_errors
from hpcnb.system.log import log_os_errors
lazy from hpcnb.backends import load_backend
lazy from hpcnb.engine.preload.template_pool import TemplatePool
lazy from hpcnb.engine.source_checks import SourceChecker
lazy from hpcnb.runs.snapshots import StoredSnapshot

DETACHED_REASON = "dest_dir was moved while it ran; resubmit runs it again"


class Allocation:
    def __init__(self, dest_dir: str, manifest: JobManifest, claims: Claims) -> None:
        self.dest_dir, self.manifest, self.claims = dest_dir, manifest, claims
        self.job, self.job_id = claims.holder.job, claims.holder.job_id
        self.host = os.environ.get("HPCNB_HOST") or os.uname().nodename.partition(".")[0]
        self.journal = Journal(get_ledger_path(dest_dir, "journals", self.job))
        self.settings = manifest.stored_settings.to_settings().allocation
        self.strategy = get_strategy(manifest.backend_name)
        self.is_interrupted = False
        self.start_time = time.monotonic()
        self._environments: dict[str, tuple[dict[str, str], str]] = {}
        self._snapshots: dict[str, StoredSnapshot] = {}
        self._template_pool: TemplatePool | None = None
        self._template_lock = threading.Lock()
        self.bookkeeping_lock = BookkeepingLock()
        self._file_numbers = itertools.count()
        self._job_directory = get_ledger_path(dest_dir, "jobs", get_job_tag(self.job))
        self._job_inode = os.stat(self._job_directory).st_ino
        self.is_detached = False  # `dest_dir` no longer names the ledger that submitted this job
        self.time_limit = self.strategy.find_job_time_limit(self.settings, self._query_time_left)

    @functools.cached_property
    def source_checker(self) -> SourceChecker:
        return SourceChecker(self.dest_dir)

    def get_template_pool(self) -> TemplatePool:
        with self._template_lock:
            self._template_pool = self._template_pool or TemplatePool(self.dest_dir, self.job)
            return self._template_pool

    def close_templates(self) -> None:
        if self._template_pool:
            self._template_pool.close_pool()

    def check_detachment(self) -> bool:
        """Update `is_detached`, and return it."""
        with log_os_errors(f"stat {self._job_directory}"):
            try:
                self.is_detached |= os.stat(self._job_directory).st_ino != self._job_inode
            except FileNotFoundError, NotADirectoryError:
                self.is_detached = True
        return self.is_detached

    def append_durably(self, records: Sequence[AnyRecord]) -> None:
        def append_records() -> None:
            try:
                self.journal.append_durably(records)
            except OSError:
                if not self.check_detachment():  # a deleted journal needs no records
                    raise

        retry_transient_errors(append_records)

    def get_snapshot(self, name: str) -> StoredSnapshot:
        if (snapshot := self._snapshots.get(name)) is None:
            snapshot = self._snapshots[name] = StoredSnapshot(self.dest_dir, name)
        return snapshot

    def discard_snapshots(self) -> None:
        """Check each snapshot again before its next use."""
        self._snapshots = {}

    def allocate_job_file(self, extension: str) -> str:
        """Return an unused path in the job's directory."""
        return get_job_file_path(self.dest_dir, self.job, f"{next(self._file_numbers)}.{extension}")

    def _query_time_left(self) -> float | None:
        stored_environment = read_control_environment(self.dest_dir, self.manifest.environment)
        environment = add_allocation_variables(stored_environment)
        backend = load_backend(self.settings.backend, environment, self.settings.scheduler_bin)
        return backend.time_left(self.job_id)

    def get_run_environment(self, file_name: str) -> tuple[dict[str, str], str]:
        """Return a stored environment as runs receive it here, and the path of its bash."""
        if file_name not in self._environments:
            environment = add_allocation_variables(
                read_stored_environment(self.dest_dir, file_name)
            )
            paths = (os.path.join(directory, "bash") for directory in os.get_exec_path(environment))
            executables = (path for path in paths if path[0] == "/" and os.access(path, os.X_OK))
            self._environments[file_name] = environment, next(executables, "/bin/bash")
        return self._environments[file_name]

    def build_handler_command(self, event: str) -> list[str]:
        module = "hpcnb.engine.exit_handler"
        return [sys.executable, "-P", "-m", module, self.dest_dir, self.job, event]
