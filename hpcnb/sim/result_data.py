"""The data of a finished simulation, and the tables that are derived from it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcnb.experiment.pickling import restore_attributes
from hpcnb.sim import metrics
from hpcnb.sim.capacity import Placement
from hpcnb.sim.config import Config
from hpcnb.sim.errors import SimulationError

# Limits on the number of sample times multiplied by the number of users.
DEFAULT_MAX_CELLS = 2_000_000  # the default step is increased to stay below this
MAX_CELLS = 20_000_000  # an explicit step that exceeds this is an error


class Snapshot(NamedTuple):
    """The state of a cluster at `time_ms`.

    `running` and `waiting` are tasks. `per_host` and `per_user` total the running tasks' `mem`,
    `cpus` and `count`. `queue` totals each user's waiting jobs, including those that never start.
    """

    time_ms: float
    running: pd.DataFrame
    waiting: pd.DataFrame
    per_host: pd.DataFrame
    per_user: pd.DataFrame
    queue: pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class ResultData:
    """The fields and tables of a `Result`, without its charts. The views depend only on this."""

    tasks: pd.DataFrame
    unfinished: pd.DataFrame
    trace: pd.DataFrame | None
    hosts: pd.DataFrame
    config: Config
    policy: str
    _task_placements: list[Placement]

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"where": "_task_placements", "_usual_samples": "_default_samples"}
        restore_attributes(self, state, renamed)

    @property
    def never_ran(self) -> pd.DataFrame:
        """The jobs that have no task, each with the `reason`."""
        jobs = self.unfinished[self.unfinished["attempts"] == 0]
        return jobs.drop(columns="attempts").reset_index(drop=True)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """The tasks, timed from the first submission, with `run_time_ms` and `overhead` (wait)."""
        return metrics.build_timeline(self.tasks)

    @cached_property
    def placements(self) -> pd.DataFrame:
        """The `cpus` and `mem` that each `task` (a row of `tasks`) used on each `hostname`."""
        rows = []
        for task, placement in enumerate(self._task_placements):
            if isinstance(placement, int):
                rows.append((task, placement, 1.0))
            else:
                slice_counts = Counter(placement)
                total = slice_counts.total()
                rows += [(task, host, count / total) for host, count in slice_counts.items()]
        frame = pd.DataFrame(np.array(rows).reshape(-1, 3), columns=["task", "host", "fraction"])
        task_indices, host_indices = frame["task"].to_numpy(int), frame["host"].to_numpy(int)
        amounts = {
            name: (self.tasks[name].to_numpy()[task_indices] * frame["fraction"]).round(9)
            for name in ("cpus", "mem")
        }
        hostnames = self.hosts["hostname"].array.take(host_indices)
        return pd.DataFrame({"task": task_indices, "hostname": hostnames, **amounts})

    @property
    def span_ms(self) -> int:
        """The time from the first submission to the last end."""
        return int(self.timeline["end_time_ms"].max()) if len(self.tasks) else 0

    def jobs(self) -> pd.DataFrame:
        """Return each job's last task.

        The added columns are `submit_to_complete_ms`, `job_overhead` and `bounded_slowdown`.
        """
        return metrics.summarize_jobs(self.timeline)

    def scorecard(self, step_ms: int | None = None, user: str | None = None) -> pd.Series[float]:
        """Return the metrics of all jobs, or of the jobs of `user`. Times are in milliseconds.

        Fairness is sampled every `step_ms`, which defaults to the cycle step.
        """
        usage = self.sample_usage(step_ms).select_user(user).values
        timeline = metrics.select_user_rows(self.timeline, user)
        available_cpu_ms = self.hosts["cpus"].sum(skipna=False) * self.span_ms
        scores = metrics.compute_scorecard(timeline, usage, available_cpu_ms)
        scores["jobs_never_ran"] = len(metrics.select_user_rows(self.never_ran, user))
        return pd.Series(scores, dtype=float, name=self.policy)

    def series(self, step_ms: int | None = None) -> pd.DataFrame:
        """Return each user's running and waiting count, cpus and mem, and fair share, over time.

        There is one row per user every `step_ms`, which defaults to the cycle step.
        """
        return self.sample_usage(step_ms).to_frame()

    def sample_usage(self, step_ms: int | None = None) -> metrics.UsageSamples:
        """Return the data of `series` as arrays, with one row per time and one column per user."""
        if step_ms is None:
            return self._default_samples
        if not step_ms >= max(1, self._cells_at_1_ms / MAX_CELLS):
            min_step_ms = max(1, -(-self._cells_at_1_ms // MAX_CELLS))
            raise SimulationError(
                f"step_ms must be at least {min_step_ms:,} for this result, not {step_ms}"
            )
        return metrics.sample_usage(self.timeline, int(step_ms), bool(self.config.cycle_step_ms))

    @property
    def _cells_at_1_ms(self) -> int:
        return self.span_ms * self.tasks["user"].nunique()

    @cached_property
    def _default_samples(self) -> metrics.UsageSamples:
        base_step_ms = self.config.cycle_step_ms or max(1, self.span_ms // 1000)
        multiplier = max(1, -(-self._cells_at_1_ms // (base_step_ms * DEFAULT_MAX_CELLS)))
        return self.sample_usage(base_step_ms * multiplier)

    def at(self, time_ms: float | None = None, user: str | None = None) -> Snapshot:
        """Return the hosts and the queue at `time_ms`, by default the median start time.

        With `user`, only that user's jobs are included.
        """
        time_ms = float(self.timeline["start_time_ms"].median() if time_ms is None else time_ms)
        tasks = metrics.select_user_rows(self.timeline, user)
        running = tasks[(tasks["start_time_ms"] <= time_ms) & (time_ms < tasks["end_time_ms"])]
        waiting = tasks[(tasks["submit_time_ms"] < time_ms) & (time_ms < tasks["start_time_ms"])]
        unfinished = metrics.select_user_rows(self.unfinished, user)
        origin = self.tasks["submit_time_ms"].min()
        unfinished = unfinished[unfinished["submit_time_ms"] - origin < time_ms]
        columns = ["job_id", "user", "mem", "cpus"]
        queued = pd.concat([waiting[columns], unfinished[columns]])
        queued = queued[~queued["job_id"].isin(running["job_id"])].drop_duplicates("job_id")

        placements = self.placements[self.placements["task"].isin(running.index)]
        per_host = _sum_resources(placements, "hostname")
        return Snapshot(
            time_ms,
            running,
            waiting,
            per_host=per_host.reindex(self.hosts["hostname"], fill_value=0),
            per_user=_sum_resources(running, "user"),
            queue=_sum_resources(queued, "user"),
        )

    def __repr__(self) -> str:
        return f"<{format_summary(self)}>"


def format_summary(result: ResultData) -> str:
    """Return one line with the counts of tasks, hosts and jobs that never ran."""
    parts = [f"{result.policy}: {len(result.tasks):,} tasks on {len(result.hosts):,} hosts"]
    reason_counts = result.never_ran["reason"].value_counts()
    parts += [f"{count:,} never ran ({reason})" for reason, count in reason_counts.items()]
    return "; ".join(parts)


def _sum_resources(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    return rows[[key, "mem", "cpus"]].assign(count=1).groupby(key).sum()
