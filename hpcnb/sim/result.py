"""The result that users receive: its charts, its notebook display and its CSV file."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from hpcnb.sim import metrics
from hpcnb.sim.capacity import Placement
from hpcnb.sim.columns import MAX_NUMBER, ColumnReader, create_line_labeler
from hpcnb.sim.cook_config import ConfigSource, load_config
from hpcnb.sim.host_table import load_hosts
from hpcnb.sim.input_files import open_input_text, parse_table
from hpcnb.sim.result_data import ResultData
lazy from hpcnb.sim.views.charts import plot_overview
lazy from hpcnb.sim.views.gantt import plot_gantt
lazy from hpcnb.sim.views.tables import render_summary
lazy from hpcnb.system.files import PathArgument


@dataclass(frozen=True, eq=False, repr=False)
class Result(ResultData):
    """A finished simulation.

    tasks: one row per attempt, with Cook's output columns, on the trace's clock.
    unfinished: the jobs that were rejected or still waiting, with their `attempts` and `reason`.
    trace, hosts, config, policy: the inputs of the simulation.

    The methods measure time from the first submission, in milliseconds.
    """

    def plot(self, user: str | None = None) -> Figure:
        """Plot utilisation, the queue, waits, slowdown, fairness and starvation.

        With `user`, only that user's jobs are included.
        """
        return plot_overview({self.policy: self}, user)

    def gantt(self, start_ms: float = 0, end_ms: float | None = None) -> Figure:
        """Plot which user occupied each host's CPUs from `start_ms` to `end_ms` (or the end)."""
        return plot_gantt(self, start_ms, self.span_ms if end_ms is None else end_ms)

    def to_csv(self, path: PathArgument) -> None:
        """Write the tasks to `path` in the format of Cook's output trace."""
        self.tasks.to_csv(path, index=False)

    def _repr_html_(self) -> str:
        return render_summary(self)


def read_result(path: PathArgument, hosts: Any = None, config: ConfigSource = None) -> Result:
    """Read an output trace of Cook or `hpcnb simulate`, to score, plot or compare it.

    The file contains neither the hosts' sizes, which utilisation requires, nor the cycle step;
    `hosts` and `config` supply them. A task that spanned hosts is divided equally among them.
    """
    with open_input_text(path) as text:
        cells = parse_table(text, ",")
        reader = ColumnReader(cells, create_line_labeler(cells))
        tasks = _read_tasks(reader)
        task_hostnames = [hostnames.split(",") for hostnames in tasks["hostname"]]
        if hosts is None:
            all_hostnames = sorted({name for hostnames in task_hostnames for name in hostnames})
            hosts = pd.DataFrame({"hostname": all_hostnames, "cpus": np.nan, "mem": np.nan})
        else:
            hosts = load_hosts(hosts)
        host_indices = {name: index for index, name in enumerate(hosts["hostname"])}
        has_unknown_host = [
            not all(name in host_indices for name in hostnames) for hostnames in task_hostnames
        ]
        reader.reject_rows(has_unknown_host, "hostname", "must be among the hosts")
    placements: list[Placement] = [
        [host_indices[name] for name in hostnames] for hostnames in task_hostnames
    ]
    columns = ["job_id", "user", "cpus", "mem", "submit_time_ms", "reason"]
    unfinished = tasks[columns].iloc[:0].assign(attempts=0)
    return Result(tasks, unfinished, None, hosts, load_config(config), "recorded", placements)


def _read_tasks(reader: ColumnReader) -> pd.DataFrame:
    string_columns, time_columns = ("job_id", "user", "hostname", "status"), metrics.TIME_COLUMNS
    required_columns = [*string_columns, *time_columns, "cpus", "mem", "reason"]
    reader.require_columns(required_columns, "an output trace")
    tasks = reader.frame.assign(
        **{name: reader.read_strings(name) for name in string_columns},
        **{name: reader.read_numbers(name, -MAX_NUMBER).astype(int) for name in time_columns},
        **{name: reader.read_numbers(name, 0) for name in ("cpus", "mem")},
    )
    statuses = [metrics.STATUS_SUCCESS, metrics.STATUS_FAILED, metrics.STATUS_RUNNING]
    requirement = "must be one of " + ", ".join(statuses)
    reader.reject_rows(~tasks["status"].isin(statuses), "status", requirement)
    return tasks.reset_index(drop=True)
