"""The program of every job: `python -m hpcnb.engine DEST_DIR TAG`, with HPCNB_INDEX set.

Queued jobs call it with these arguments, so they never change.
"""

import gc
import os
import signal
import sys

lazy from hpcnb.control.watchdog import wait_for_notification
lazy from hpcnb.engine.allocation import Allocation
lazy from hpcnb.engine.exit_step import may_skip_step, remove_empty_log, run_exit_step
lazy from hpcnb.engine.pool import Pool
lazy from hpcnb.engine.run_source import AssignedRun
lazy from hpcnb.engine.supervisor import Supervisor
lazy from hpcnb.ledger.claims import ClaimHolder, Claims
lazy from hpcnb.ledger.manifest import read_manifest
lazy from hpcnb.ledger.paths import get_manifest_path
lazy from hpcnb.ledger.records import COMPUTE_JOB_KINDS, JobEnded, JobInterrupted
lazy from hpcnb.system.client_cache import refresh_parent
lazy from hpcnb.system.files import retry_transient_errors
lazy from hpcnb.system.supervision import ExitGuard

# Above the number of objects that the imports create. Collecting those costs 5 % of the start-up.
_GC_THRESHOLD = 100_000


def _execute_runs(allocation: Allocation, index: int) -> bool:
    """Return whether their outcomes need a step."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(allocation, "is_interrupted", True))
    guard = ExitGuard(allocation.build_handler_command("died"))
    is_pool = allocation.manifest.submission.kind == "pool"
    source = (Pool if is_pool else AssignedRun)(allocation, index)
    Supervisor(allocation, source).supervise_runs()
    allocation.close_templates()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    final_record = (JobInterrupted if allocation.is_interrupted else JobEnded)(allocation.job)
    allocation.append_durably([final_record])
    guard.disarm_guard()
    guard.wait_for_exit()
    return source.is_step_needed


def _claim_job(dest_dir: str, tag: str, claims: Claims) -> bool:
    """It fails if the job was declared lost, or the scheduler has started it twice."""
    if not retry_transient_errors(claims.try_claim, claims.holder.job):
        return False
    # An ended array's claims are deleted after its manifest.
    refresh_parent(manifest_path := get_manifest_path(dest_dir, tag))
    return os.path.exists(manifest_path)


def run_engine(dest_dir: str, tag: str, index: int) -> int:
    job = f"{tag}.{index}"
    if (manifest := read_manifest(dest_dir, tag)) is None:
        print(f"hpcnb: job {job} is obsolete, or this host cannot access {dest_dir}")
        return 1
    if manifest.delay_seconds:  # the job is unclaimed meanwhile, like one that is in the queue
        wait_for_notification(dest_dir, manifest.delay_seconds)
        if read_manifest(dest_dir, tag) is None:
            return 0
    claims = Claims(dest_dir, ClaimHolder(job, os.environ.get("HPCNB_JOB_ID", "")))
    if not _claim_job(dest_dir, tag, claims):
        claims.close()
        return 0
    allocation = retry_transient_errors(Allocation, dest_dir, manifest, claims)
    has_runs = manifest.submission.kind in COMPUTE_JOB_KINDS
    is_step_needed = _execute_runs(allocation, index) if has_runs else True
    claims.close()
    if allocation.check_detachment():
        return 0
    if allocation.is_interrupted and allocation.strategy.has_watchdog:
        return 128 + signal.SIGTERM  # it may be a cancel, after which nothing must be submitted
    if is_step_needed or not may_skip_step(allocation):
        run_exit_step(allocation)
    if not has_runs:
        retry_transient_errors(allocation.journal.append_records, [JobEnded(job)])
    remove_empty_log(dest_dir, job)
    return 0


if __name__ == "__main__":
    gc.set_threshold(_GC_THRESHOLD)
    sys.exit(run_engine(sys.argv[1], sys.argv[2], int(os.environ["HPCNB_INDEX"])))
