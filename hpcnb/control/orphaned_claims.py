"""Ready runs that a pool engine claimed before it died, which no other engine can start."""

from hpcnb.control.actions import Action, CommitRecords, ReadRunClaims
from hpcnb.control.observations import Observations
from hpcnb.control.view import BackendView
from hpcnb.ledger.records import AnyRecord
from hpcnb.runs.states import Phase, RunState


def decide_claim_recovery(
    view: BackendView, observations: Observations, ready_indexes: list[int]
) -> Action | None:
    """Return what must happen before a pool is submitted for these runs, if anything."""
    if observations.claimed_ready_runs is None:
        return ReadRunClaims(ready_indexes)
    records: list[AnyRecord] = []
    for index in observations.claimed_ready_runs:
        record = view.state.records[index]
        holder = observations.claim_holders.get(record.claim_name)
        if holder and record.phase == Phase.READY and view.state.has_job_ended(holder.job):
            records.append(RunState.from_record(record).requeue_segment(record.reason).to_record())
    return CommitRecords(records) if records else None
