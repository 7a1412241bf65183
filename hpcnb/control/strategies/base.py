"""All that differs between execution on this machine and execution through a scheduler."""

from abc import ABC, abstractmethod
lazy from collections.abc import Callable

lazy from hpcnb.backends.base import Backend
lazy from hpcnb.control.actions import Action
lazy from hpcnb.control.job_queue import JobQueue
lazy from hpcnb.control.observations import Observations
lazy from hpcnb.control.view import BackendView
lazy from hpcnb.experiment.settings import AllocationSettings, DispatchSettings, Settings
lazy from hpcnb.ledger.records import PackSize


class DispatchStrategy(ABC):
    # Whether jobs leave this host. They then lose its GPUs, and may be unable to submit.
    uses_compute_nodes: bool
    # Whether a watchdog job calls `advance` after an engine was killed or interrupted.
    has_watchdog: bool
    # Whether the backend itself keeps track of jobs, so that it knows ids that hpcnb did not store.
    has_job_registry: bool
    # Whether `wait` also awaits the exit of the jobs, which takes only milliseconds.
    has_awaitable_jobs: bool
    # How long a cancel of all jobs may take, during which no job's cancel is evaluated.
    mass_cancel_seconds: float
    # The longest interval between two queries of a single job.
    max_poll_seconds: float
    # For an engine: the intervals of its ledger reads and of its heartbeat, and how long after
    # SIGTERM it terminates its runs itself.
    ledger_poll_seconds: float
    heartbeat_seconds: float
    interrupt_timeout_seconds: float

    @abstractmethod
    def check_settings(self, allocation: AllocationSettings) -> None:
        """Raise `Error` for a request that this strategy cannot satisfy."""

    @abstractmethod
    def uses_pool(self, allocation: AllocationSettings) -> bool:
        """Return whether engines claim such runs as they go, instead of one job for each run."""

    @abstractmethod
    def get_job_allocation(self, settings: Settings) -> AllocationSettings:
        """Return what a run's job requests. Runs with equal values share an array or a pool."""

    @abstractmethod
    def get_grace_seconds(self, settings: DispatchSettings) -> float:
        """Return how long after a job has left the queue its records may still become visible."""

    @abstractmethod
    def open_queue(self, backend: Backend, view: BackendView) -> JobQueue: ...

    @abstractmethod
    def decide_dispatch(self, view: BackendView, observations: Observations) -> list[Action]:
        """The part of `decide_actions` that follows reconciliation."""

    @abstractmethod
    def explain_missing_job(self, settings: Settings, notice: str) -> str:
        """Return the `reason` of a ready run that no job is going to take."""

    @abstractmethod
    def get_pool_capacity(self, allocation: AllocationSettings, job_size: PackSize) -> PackSize:
        """Return what the runs of a pool engine may use together, as one such run starts."""

    @abstractmethod
    def find_job_time_limit(
        self, allocation: AllocationSettings, query_time_left: Callable[[], float | None]
    ) -> float | None:
        """Return the seconds that an engine may use, if they are limited."""

    @abstractmethod
    def compute_run_deadlines(
        self, settings: Settings, now: float, job_start_time: float, job_time_limit: float | None
    ) -> tuple[float, float]:
        """Return when a run that starts `now` is asked to stop, and when it is terminated."""
