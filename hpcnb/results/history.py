"""Each run's attempts, from all records that the ledger ever had: their ends and directories."""

lazy from collections.abc import Sequence

import msgspec

from hpcnb.ledger.history import iter_all_records
from hpcnb.ledger.records import Plan, RunRecord, RunSpec
from hpcnb.runs.backups import locate_backup
from hpcnb.runs.states import REMOVED, RUNNING, Phase


class SegmentHistory(msgspec.Struct):
    """One segment that a run started, and where its files are now: "" if they were deleted."""

    attempt: int
    segment: int
    state: str
    reason: str
    job_id: str
    host: str
    path: str = ""


class RunHistory:
    """A directory is identified by the claim of the last segment that ran in it."""

    def __init__(self) -> None:
        self.segments: list[SegmentHistory] = []
        self.specs: dict[int, RunSpec] = {}  # by plan
        self.outcomes: dict[str, RunRecord] = {}  # the last verdict on each directory
        self.current_claim = ""  # of the directory that has the run's name
        self.backup_claims: dict[str, str] = {}  # by backup name, in order of their creation
        self._attempt_by_claim: dict[str, int] = {}

    def add_record(self, record: RunRecord) -> None:
        """Records must be added in order."""
        if record.state == REMOVED:
            self._move_directory(record.backup_name)
        elif record.phase == Phase.STARTED:
            if record.segment == 1:
                self._move_directory(record.backup_name)
            self._add_segment(record, record.claim_name)
        elif record.origin and record.phase > Phase.STARTED and record.origin != self.current_claim:
            self.backup_claims = {
                name: claim for name, claim in self.backup_claims.items() if claim != record.origin
            }
            if record.origin not in self._attempt_by_claim:  # the directory was another run's
                self._add_segment(record, record.origin)
            self.current_claim, self.outcomes[record.origin] = record.origin, record
        elif self.segments:
            self._end_segment(record)

    def _move_directory(self, backup_name: str) -> None:
        if backup_name:
            self.backup_claims.pop(backup_name, None)  # format 1 reused a deleted backup's name
            self.backup_claims[backup_name] = self.current_claim
        self.current_claim = ""

    def _add_segment(self, record: RunRecord, claim_name: str) -> None:
        self.current_claim, self._attempt_by_claim[claim_name] = claim_name, record.attempt
        self.segments.append(
            SegmentHistory(
                record.attempt, record.segment, record.state, record.reason, record.job_id,
                record.host,
            )
        )  # fmt: skip

    def _end_segment(self, record: RunRecord) -> None:
        segment = self.segments[-1]
        has_verdict = record.phase > Phase.STARTED and record.started is not None
        if has_verdict and self.current_claim:
            self.outcomes[self.current_claim] = record
        if segment.state == RUNNING or (has_verdict and record.attempt == segment.attempt):
            segment.state = "ended" if record.phase < Phase.STARTED else record.state
            segment.reason = record.reason

    def locate_segments(self, dest_dir: str, run: str) -> list[SegmentHistory]:
        """Return the segments, with the current path of each one's directory."""
        paths = {claim: locate_backup(dest_dir, name) for name, claim in self.backup_claims.items()}
        paths[self.current_claim] = f"{dest_dir}/{run}"
        path_by_attempt = {self._attempt_by_claim.get(claim): paths[claim] for claim in paths}
        for segment in self.segments:
            segment.path = path_by_attempt.get(segment.attempt, "")
        return self.segments


def read_histories(dest_dir: str, runs: Sequence[str]) -> dict[str, RunHistory]:
    histories = {run: RunHistory() for run in runs}
    substring = msgspec.json.encode(runs[0]) if len(runs) == 1 else b""
    records = {}
    for record in iter_all_records(dest_dir, substring) if runs else ():
        if isinstance(record, RunRecord) and record.run in histories:
            records[record.plan, record.turn, record.phase, record.run] = record
        elif isinstance(record, Plan):
            for spec in record.specs:
                if spec.run in histories:
                    histories[spec.run].specs[spec.plan] = spec
    for _, record in sorted(records.items()):
        histories[record.run].add_record(record)
    return histories
