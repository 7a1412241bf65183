"""The jobs of a pack that its remaining runs no longer need. No I/O."""

from collections import Counter

from hpcnb.control.pack_sizes import PoolScope, compute_pack_size
from hpcnb.control.queue_capacity import get_active_settings
from hpcnb.control.view import BackendView
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import Submission
from hpcnb.ledger.state import LedgerState


def find_obsolete_pack_jobs(view: BackendView) -> list[str]:
    """Return those that can execute no run, and the queued ones that have become too large.

    The scheduler may never start the latter, and yet they would count towards `pack`.
    """
    obsolete_jobs = []
    for job, submission in view.get_live_jobs("pool").items():
        scope = PoolScope(submission, view.state.get_group(submission).settings.allocation)
        allocations = [settings.allocation for settings in get_active_settings(view)]
        if not (allocations := list(filter(scope.can_execute, allocations))) or (
            job not in view.state.journal_offsets
            and _is_oversized(view, submission, scope, allocations)
        ):
            obsolete_jobs.append(job)
    return obsolete_jobs


def _is_oversized(
    view: BackendView,
    submission: Submission,
    scope: PoolScope,
    allocations: list[AllocationSettings],
) -> bool:
    # Exact counts could be below those that a new job is sized for, which would be cancelled too.
    # So they apply only if the runs may have been resubmitted since.
    run_counts = dict.fromkeys(allocations, scope.key.slots or 1)
    if len(run_counts) > 1 and view.plan.time > submission.time:

        def count_runs(state: LedgerState) -> Counter[AllocationSettings]:
            return Counter(state.get_settings(index).allocation for index in view.get_active_runs())

        all_counts = view.state.get_cached(("active_run_counts", view.backend_name), count_runs)
        run_counts = {allocation: all_counts[allocation] for allocation in run_counts}
    needed_size, size = compute_pack_size(run_counts), scope.size
    return (
        size.core_count > needed_size.core_count
        or size.gpu_count > needed_size.gpu_count
        or round((size.gigabytes or 0) - (needed_size.gigabytes or 0), 6) > 0
    )
