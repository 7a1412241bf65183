"""The source of an engine that executes many runs: the local backend, and each job of a `pack`."""

import math
import operator
import threading
import time

from hpcnb.control.pack_sizes import PoolScope
from hpcnb.engine.allocation import Allocation
from hpcnb.engine.allocator import Reservation, ResourceAllocator, ResourceRequest
from hpcnb.engine.ledger_views import WholeLedgerView, WorkListView
from hpcnb.engine.ready_queue import ReadyQueue
from hpcnb.engine.resource_requests import RequestBuilder
from hpcnb.engine.run_source import RunSource
from hpcnb.engine.segment import Segment
from hpcnb.errors import Error
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import RunRecord
from hpcnb.runs.failure_limit import COUNTED_STATUSES, explain_hold
from hpcnb.runs.states import DONE, Phase, RunState
from hpcnb.runs.time_limits import compute_stop_margin
from hpcnb.system.log import log_debug
lazy from hpcnb.engine.trial_supervisor import release_next_trials

# A run with this many restarts executes alone, so that one that kills its engine affects no other.
ISOLATION_RESTART_COUNT = 2
_STARTUP_SECONDS = 5  # runs that start this early count as having had the whole walltime
_MIN_ADVANCE_INTERVAL_SECONDS = 5
_DURATION_SAFETY_FACTOR = 1.25


_get_chunk_key = operator.attrgetter("plan", "group_index", "program_index", "sources_index")


class Pool(RunSource):
    """Claims ready runs while they fit in the free resources and in the remaining time.

    Runs start in order, so a large one is not starved. Only a run that needs no GPU may pass
    those that are waiting for one.
    """

    def __init__(self, allocation: Allocation, index: int) -> None:
        self._allocation = allocation
        manifest = allocation.manifest
        scope = PoolScope(manifest.submission, allocation.settings)
        self._view = (
            WorkListView(allocation, scope) if manifest.is_large else WholeLedgerView(allocation)
        )
        self._has_skipped_runs = self._has_held_runs = False  # since the view last loaded runs
        self._started_count_at_load = -1
        self._ready = ReadyQueue(scope, index / manifest.submission.count)
        self._lock = threading.Lock()
        self._attempted_claims: set[str] = set()
        self._started_count = 0
        self._last_poll_time = self._last_advance_time = -math.inf
        self._is_waiting_for_cores = self._is_waiting_for_gpus = False
        self._request_builder = RequestBuilder(allocation, scope.size)
        self._allocator = ResourceAllocator(self._request_builder.list_own_cpus())
        self._requests: dict[tuple[AllocationSettings, int, bool], ResourceRequest] = {}
        self._reservations: dict[Segment, Reservation] = {}
        self._sharing_counts: dict[int, int] = {}  # by a reservation's id: its other segments

    def is_waiting_for_cores(self) -> bool:
        is_waiting = self._is_waiting_for_cores or self._is_waiting_for_gpus
        return is_waiting and not self._allocation.is_detached

    def poll_ledger(self, live_segments: list[Segment], immediately: bool) -> None:
        """Read new records, and pass cancellations on to the live segments."""
        interval = self._allocation.strategy.ledger_poll_seconds
        if not immediately and time.monotonic() - self._last_poll_time <= interval:
            return
        with self._lock:
            try:
                self._view.refresh_state()
            except (Error, OSError) as error:  # the runs continue, and the next poll may succeed
                log_debug("could not read the ledger: %s", error)
                return
            self._last_poll_time = time.monotonic()
            self._ready.apply_changes(self._view.state)
            for segment in live_segments:
                if reason := self._view.find_cancel_reason(segment.assignment.record):
                    segment.result.cancel_reason = reason

    def pop_advance_request(self) -> bool:
        elapsed = time.monotonic() - self._last_advance_time
        is_needed = self._ready.needs_more_jobs or self._view.needs_advance
        if not is_needed or elapsed < _MIN_ADVANCE_INTERVAL_SECONDS:
            return False
        self._ready.needs_more_jobs = self._view.needs_advance = False
        self._last_advance_time = time.monotonic()
        return True

    def _get_request(self, index: int, record: RunRecord) -> ResourceRequest:
        state = self._view.state
        settings, plan_number = state.get_settings(index).allocation, state.specs[index].plan
        key = settings, plan_number, record.restart_count >= ISOLATION_RESTART_COUNT
        if (request := self._requests.get(key)) is None:
            plan = state.plans[plan_number]
            request = self._request_builder.build_request(settings, plan, is_isolated=key[2])
            self._requests[key] = request
        return request

    def _is_initial_run(self, request: ResourceRequest) -> bool:
        return not self._started_count or (
            self._started_count * request.core_count < request.core_limit
            and time.monotonic() < self._allocation.start_time + _STARTUP_SECONDS
        )

    def _fits_remaining_time(self, record: RunRecord, name: str) -> bool:
        if not (limit := self._allocation.time_limit):
            return True
        stop_time = self._allocation.start_time + limit - compute_stop_margin(limit)
        estimate = self._ready.estimate_seconds(name)
        needed_seconds = _DURATION_SAFETY_FACTOR * (limit / 2 if estimate is None else estimate)
        return not record.needs_full_allocation and stop_time - time.monotonic() > needed_seconds

    def claim_segment(self) -> Segment | None:
        with self._lock:
            segment = self._claim_ready_run()
            while not (segment or self._ready.has_runs) and self._load_more_runs():
                segment = self._claim_ready_run()
            if not segment and (shared_cores := self._request_builder.shared_cores):
                shared_cores.unlock_idle_cores()
                if not self._is_waiting_for_cores:
                    shared_cores.leave_queue()
            return segment

    def claim_similar_segments(self, segment: Segment, max_count: int) -> list[Segment]:
        segments: list[Segment] = []
        with self._lock:
            state, indexes = self._view.state, self._ready.run_indexes
            key, reservation = _get_chunk_key(segment.assignment.spec), self._reservations[segment]
            while indexes and len(segments) < max_count and not self._allocation.is_interrupted:
                record = state.records[index := indexes[0]]
                if _get_chunk_key(state.specs[index]) != key or record.segment > 1:
                    break
                if record.restart_count or record.raised_limits or record.adopts_directory:
                    break
                indexes.popleft()
                if record.phase == Phase.READY and index not in state.cancel_reasons:
                    if similar_segment := self._try_claim_run(index, record, is_initial=False):
                        similar_segment.grant = segment.grant
                        self._reservations[similar_segment] = reservation
                        segments.append(similar_segment)
            if segments:
                self._sharing_counts[id(reservation)] = len(segments)
        return segments

    def _load_more_runs(self) -> bool:
        has_started_run = self._started_count > self._started_count_at_load
        if self._has_held_runs or (self._has_skipped_runs and not has_started_run):
            return False  # a step must hold the other runs too, or the time is up
        try:
            if not self._view.load_more_runs(is_exhausted=not self._has_skipped_runs):
                return False
        except OSError as error:  # the runs continue, and a step lists these again
            log_debug("could not read a work list: %s", error)
            return False
        # A run may be listed again. Under a new holder file, this engine's own claims exclude it.
        self._allocation.claims.close()
        self._attempted_claims.clear()
        self._has_skipped_runs, self._started_count_at_load = False, self._started_count
        self._ready.apply_changes(self._view.state)
        return True

    def _claim_ready_run(self) -> Segment | None:
        allocation, state, allocator = self._allocation, self._view.state, self._allocator
        ready_indexes, gpu_indexes = self._ready.run_indexes, self._ready.gpu_run_indexes
        self._is_waiting_for_cores = self._is_waiting_for_gpus = False
        while not allocation.is_interrupted:
            is_gpu_turn = gpu_indexes and not self._is_waiting_for_gpus
            if not (indexes := gpu_indexes if is_gpu_turn else ready_indexes):
                break
            record = state.records[index := indexes[0]]
            if record.phase != Phase.READY or index in state.cancel_reasons:
                indexes.popleft()
                continue
            request = self._get_request(index, record)
            if request.gpu_count and not is_gpu_turn:
                gpu_indexes.append(indexes.popleft())
                continue
            if not allocator.has_capacity(request):
                break
            gpu_shares = allocator.acquire_gpus(request) if request.gpu_count else ()
            if request.gpu_count and not gpu_shares:
                self._is_waiting_for_gpus = True
                continue
            if not (reservation := allocator.reserve_resources(request, gpu_shares)):
                self._is_waiting_for_cores = True
                break
            indexes.popleft()
            if segment := self._try_claim_run(index, record, self._is_initial_run(request)):
                segment.grant, self._reservations[segment] = reservation.grant, reservation
                return segment
            allocator.release_resources(reservation)
        return None

    def _try_claim_run(self, index: int, record: RunRecord, is_initial: bool) -> Segment | None:
        allocation, state = self._allocation, self._view.state
        if (claim_name := record.claim_name) in self._attempted_claims:
            return None
        if index in state.unreleased_trials:  # its parents are done, but it has no slot
            return None
        if explain_hold(state, index):
            self._has_held_runs = True
            return None
        if not (is_initial or self._fits_remaining_time(record, state.specs[index].name)):
            self._has_skipped_runs = True
            return None
        self._attempted_claims.add(claim_name)
        if not allocation.claims.try_claim(claim_name):
            return None
        self._started_count += 1
        parents, digest = self._view.describe_parents(index)
        run = RunState.from_record(record).confirm_parents(state.entry_count, digest)
        return Segment(allocation, state.build_assignment(index, record), run, parents, is_initial)

    def release_segment(self, segment: Segment, outcome: RunRecord) -> None:
        with self._lock:
            reservation = self._reservations.pop(segment)
            if sharing_count := self._sharing_counts.pop(id(reservation), 0):
                self._sharing_counts[id(reservation)] = sharing_count - 1
            else:
                self._allocator.release_resources(reservation)
            # A child or a further turn may start only after the run's files have been verified.
            is_done = outcome.state == DONE and not self._ready.has_children(outcome.run)
            if is_done or outcome.state in COUNTED_STATUSES:
                self._view.state.apply_records([outcome])
                self._ready.apply_changes(self._view.state)

    def confirm_outcomes(self, outcomes: list[RunRecord]) -> bool:
        if has_waiting_trials := bool(self._view.state.unreleased_trials):
            release_next_trials(self._allocation)
            self.poll_ledger([], immediately=True)
        with self._lock:
            had_ready_runs = self._ready.has_runs
            self._view.apply_outcomes(outcomes)
            self._ready.apply_changes(self._view.state)
            return self._ready.has_runs and (has_waiting_trials or not had_ready_runs)
