"""Converting HTCondor's ClassAds to job statuses.

With late materialization, a cluster has a *factory*, which creates its processes in index order.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from hpcnb.backends.base import Unreachable
from hpcnb.backends.job import WALLTIME_DETAIL, Cause, JobStatus

type ClassAd = dict[str, Any]

_NOT_CREATED_DETAIL = "it was removed before HTCondor created it"


def parse_ads(output: str) -> list[ClassAd]:
    """Parse the output of `condor_q -json` or `condor_history -json`."""
    array_start = re.search(r"^\[", output, re.MULTILINE)
    if not array_start:
        return []  # an empty queue produces no output
    try:
        return list(json.JSONDecoder(strict=False).raw_decode(output, array_start.start())[0])
    except ValueError as error:
        raise Unreachable(f"cannot parse HTCondor's output: {error}") from None


def _get_identity(ad: ClassAd, index: int) -> tuple[str, str, int]:
    return f"{ad['ClusterId']}.{index}", str(ad.get("JobBatchName", "")), index


def parse_cancelled_indexes(ad: ClassAd) -> set[int]:
    """Return the processes of the ad's cluster that were cancelled before they were created."""
    return set(map(int, re.findall("[0-9]+", ad.get("HpcnbCancelledProcs", ""))))


def parse_job_status(ad: ClassAd) -> JobStatus:
    """Convert a job's ClassAd, from the queue or from the history."""
    identity = _get_identity(ad, ad["ProcId"])
    match ad.get("JobStatus"):
        case 0 | 1 | 3 if ad["ProcId"] in parse_cancelled_indexes(ad):
            return JobStatus(*identity, "ended", "cancelled", _NOT_CREATED_DETAIL)
        case 0 | 1:  # Unexpanded, Idle
            return JobStatus(*identity, "queued")
        case 2 | 6:  # Running, Transferring Output
            return JobStatus(*identity, "running")
        case 5 | 7:  # Held, Suspended
            reason = ad.get("HoldReason", "suspended")
            return JobStatus(*identity, "held", detail=f"HTCondor says: {reason}")
        case 3:  # Removed
            reason = ad.get("RemoveReason", "removed")
            hold_reason = ad.get("HoldReason") or ad.get("LastHoldReason", "")
            if "PeriodicRemove" in reason and "HoldReason" in reason:
                if "memory" in hold_reason.lower():
                    return JobStatus(*identity, "ended", "memory", f"HTCondor says: {hold_reason}")
            # Only the job's own periodic_remove enforces walltime. A site's policy is a cancel.
            if "PeriodicRemove" in reason and "JobCurrentStartExecutingDate" in reason:
                return JobStatus(*identity, "ended", "timeout", WALLTIME_DETAIL)
            return JobStatus(*identity, "ended", "cancelled", f"HTCondor says: {reason}")
        case 4:  # Completed
            was_signalled = ad.get("ExitBySignal")
            exit_code = 128 + ad.get("ExitSignal", 0) if was_signalled else ad.get("ExitCode")
            cause: Cause = "preempted" if ad.get("NumJobStarts", 1) > 1 else "exited"
            return JobStatus(*identity, "ended", cause, f"exit status {exit_code}", exit_code)
    return JobStatus(*identity, "remote", detail=f"JobStatus is {ad.get('JobStatus')}")


def get_uncreated_indexes(ad: ClassAd) -> range:
    """Return the processes that the factory of the ad's cluster has yet to create."""
    return range(ad.get("JobMaterializeNextProcId", 0), ad.get("TotalSubmitProcs", 0))


def iter_uncreated_statuses(factory: ClassAd, is_removed: bool = False) -> Iterator[JobStatus]:
    """Yield the status of each process that `factory` has yet to create."""
    pause_mode = factory.get("JobMaterializePaused", 0)
    cancelled_indexes = parse_cancelled_indexes(factory)
    for index in get_uncreated_indexes(factory):
        identity = _get_identity(factory, index)
        if is_removed or pause_mode == 3 or index in cancelled_indexes:  # 3 is ClusterRemoved
            yield JobStatus(*identity, "ended", "cancelled", _NOT_CREATED_DETAIL)
        elif pause_mode in (-1, 1):  # Invalid, Hold
            reason = factory.get("JobMaterializePauseReason", "the job factory is paused")
            yield JobStatus(*identity, "held", detail=f"HTCondor says: {reason}")
        elif not pause_mode:
            yield JobStatus(*identity, "queued")
