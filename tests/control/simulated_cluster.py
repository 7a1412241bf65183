"""A scheduler and its engines on a simulated clock. The ledger and `advance` are the real ones."""

import contextlib
import dataclasses
import heapq
import itertools
import math
import os
import random
import time
from collections import Counter

from hpcnb import backends
from hpcnb.backends.base import Backend, Rejected, Unavailable, Unreachable
from hpcnb.backends.job import JobDescription, JobStatus
from hpcnb.backends.slurm import Slurm
from hpcnb.control.advance import advance_from_job, advance_periodically
from hpcnb.ledger.claims import ClaimHolder, Claims
from hpcnb.ledger.journal import Journal
from hpcnb.ledger.manifest import read_manifest
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.ledger.records import JobEnded
from hpcnb.runs.states import DONE, RunState
from hpcnb.system import files

HOUR_SECONDS = 3600
MIN_JOB_AGE_SECONDS = 300  # how long the scheduler lists a job that has ended
MAX_PERIODIC_GAP_SECONDS = 160  # two intervals of the engines' election


@dataclasses.dataclass
class SimulatedJob:
    id: str
    index: int
    description: JobDescription
    earliest_start_time: float
    dependency: object
    state: str = "queued"
    cause: str = ""
    start_time: float = math.inf
    end_time: float = math.inf

    @property
    def is_watchdog(self):
        return self.description.name.startswith("hpcnb-watchdog")


class SimulatedBackend(Backend):
    template, supports, cluster = Slurm.template, Slurm.supports, None

    def script(self, job):
        self.check(job)
        return ""

    def submit(self, job, script):
        return self.cluster.submit_array(job)

    def query(self, ids):
        return self.cluster.list_statuses()

    def cancel(self, ids):
        for job_id in ids:
            self.cluster.end_job(self.cluster.jobs[job_id], "cancelled")

    def reschedule_job(self, job_id, delay_seconds, dependency):
        if not self.cluster.allows_updates:
            super().reschedule_job(job_id, delay_seconds, dependency)
        job = self.cluster.jobs[job_id]
        job.earliest_start_time, job.dependency = self.cluster.now + delay_seconds, dependency

    def requeue_job(self, job_id):
        self.cluster.jobs[job_id].state = "queued"


class SimulatedCluster:
    """`slot_count` runs execute at once. Each takes `segment_count` segments of about `hours`."""

    def __init__(self, monkeypatch, seed, hours, slot_count=8, segment_count=1):
        self.now = self.start_time = time.time()
        self.jobs, self.submission_counts = {}, Counter()
        self.kill_probability = self.query_error_probability = 0
        self.allows_updates, self.ignores_dependencies = True, False
        self.drain_hours = (0, 0)
        self.rejects_dependencies = False
        self.max_job_count = self.max_idle_seconds = 0  # the latter with no run executing
        self._last_end_time = self.now
        self._rng, self._hours = random.Random(seed), hours
        self._slot_count, self._segment_count = slot_count, segment_count
        self._events, self._sequence = [], itertools.count()
        monkeypatch.setitem(backends._BUILT_IN_BACKENDS, "slurm", f"{__name__}:SimulatedBackend")
        monkeypatch.setattr(SimulatedBackend, "cluster", self)
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(time, "sleep", self._advance_clock)
        monkeypatch.setattr(files, "read_server_time", lambda _directory: self.now)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr("os.fsync", lambda _descriptor: None)

    @property
    def elapsed_hours(self):
        return (self.now - self.start_time) / HOUR_SECONDS

    def _advance_clock(self, seconds):
        self.now += seconds

    def submit_array(self, description):
        if self.drain_hours[0] < self.elapsed_hours < self.drain_hours[1]:
            self.submission_counts["refused"] += 1
            raise Unavailable("the partition is drained")
        if self.rejects_dependencies and description.dependency:
            self.submission_counts["rejected"] += 1
            raise Rejected("dependencies are not allowed")
        array_id, start_time = next(self._sequence), self.now + description.delay
        jobs = [
            SimulatedJob(
                f"{array_id}_{index}", index, description, start_time, description.dependency
            )
            for index in range(description.count)
        ]
        self.jobs |= {job.id: job for job in jobs}
        self.submission_counts["watchdog" if jobs[0].is_watchdog else "array"] += 1
        job_count = len(self._find_jobs("queued") + self._find_jobs("running"))
        self.max_job_count = max(self.max_job_count, job_count)
        return [job.id for job in jobs]

    def list_statuses(self):
        if self._rng.random() < self.query_error_probability:
            raise Unreachable("Socket timed out")
        self.jobs = {
            job.id: job
            for job in self.jobs.values()
            if self.now < job.end_time + MIN_JOB_AGE_SECONDS
        }
        return [
            JobStatus(job.id, job.description.name, job.index, job.state, job.cause)
            for job in self.jobs.values()
        ]

    def end_job(self, job, cause):
        job.state, job.cause, job.end_time = "ended", cause, self.now
        if not job.is_watchdog:
            self._last_end_time = self.now

    def _find_jobs(self, state):
        return [job for job in self.jobs.values() if job.state == state]

    def _compute_eligible_time(self, job):
        if not job.dependency or self.ignores_dependencies:
            return job.earliest_start_time
        arrays = [
            [
                other
                for other in self.jobs.values()
                if other.id.split("_")[0] == job_id.split("_")[0]
            ]
            for job_id in job.dependency.job_ids
        ]
        if any(all(other.state == "ended" for other in array) for array in arrays):
            return job.earliest_start_time
        if SimulatedBackend.has_simple_dependencies:
            return math.inf
        timeout_time = max(other.start_time for other in arrays[0]) + job.dependency.timeout_seconds
        return max(job.earliest_start_time, timeout_time)

    def _schedule_event(self, delay_seconds, function, *arguments):
        event = self.now + delay_seconds, next(self._sequence), function, arguments
        heapq.heappush(self._events, event)

    def run_until_idle(self):
        """Execute jobs, with no client, until the queue is empty."""
        while self._find_jobs("queued") or self._events:
            start_times = [
                (max(self._compute_eligible_time(job), self.now), job)
                for job in self._find_jobs("queued")
                if job.is_watchdog or len(self._find_jobs("running")) < self._slot_count
            ]
            start_time, job = min(start_times, key=lambda item: item[0], default=(math.inf, None))
            if self._events and self._events[0][0] < start_time:
                event_time, _, function, arguments = heapq.heappop(self._events)
                self.now = max(self.now, event_time)
                function(*arguments)
            else:
                self.now = start_time
                self._start_job(job)

    def _start_job(self, job):
        job.state, job.start_time = "running", self.now
        dest_dir, tag = job.description.arguments[-2:]
        name, manifest = f"{tag}.{job.index}", read_manifest(dest_dir, tag)
        with contextlib.closing(Claims(dest_dir, ClaimHolder(name, job.id))) as claims:
            assert claims.try_claim(name)
            if not job.is_watchdog:
                record = manifest.decode_assignment(job.index).record
                assert claims.try_claim(record.claim_name)
        journal = Journal(get_ledger_path(dest_dir, "journals", name))
        if job.is_watchdog:
            self.submission_counts["watchdog start"] += 1
            with contextlib.suppress(SystemExit):  # it has requeued itself
                advance_from_job(dest_dir, name, manifest)
                journal.append_records([JobEnded(name)])
                self.end_job(job, "exited")
            return
        if len(self._find_jobs("running")) == 1:
            self.max_idle_seconds = max(self.max_idle_seconds, self.now - self._last_end_time)
        os.makedirs(f"{dest_dir}/{record.run}", exist_ok=True)
        run = RunState.from_record(record).start_segment(self.now, "")
        journal.append_records([run.to_record()])
        seconds = self._rng.uniform(0.5, 1.5) * self._hours * HOUR_SECONDS
        if self._rng.random() < self.kill_probability:
            self._schedule_event(self._rng.uniform(0, seconds), self._kill_job, job, dest_dir)
        else:
            self._schedule_event(seconds, self._finish_job, job, run, journal, dest_dir, manifest)

    def _finish_job(self, job, run, journal, dest_dir, manifest):
        is_final = run.attempt.segment >= self._segment_count
        outcome = run.record_outcome(DONE) if is_final else run.queue_next_segment("")
        journal.append_records([outcome.to_record(), JobEnded(run.execution.job)])
        advance_from_job(dest_dir, run.execution.job, manifest)
        self.end_job(job, "exited")
        self._schedule_periodic_steps(dest_dir)

    def _kill_job(self, job, dest_dir):
        self.submission_counts["killed"] += 1
        self.end_job(job, "node")
        self._schedule_periodic_steps(dest_dir)

    def _schedule_periodic_steps(self, dest_dir):
        """Only the steps that follow an event are simulated, since later ones find no change."""
        for delay_seconds in (MAX_PERIODIC_GAP_SECONDS, MAX_PERIODIC_GAP_SECONDS + 80):
            self._schedule_event(delay_seconds, self._run_periodic_step, dest_dir)

    def _run_periodic_step(self, dest_dir):
        if self._find_jobs("running"):
            advance_periodically(dest_dir)
