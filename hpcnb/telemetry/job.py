"""Loading a job's telemetry, with its advice, charts and widget."""

import os
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from hpcnb.recorder import discovery
from hpcnb.recorder.diagnostics import TelemetryWarning
from hpcnb.recorder.formats import GB
from hpcnb.telemetry.advice import advise_job, format_next_request
from hpcnb.telemetry.job_data import JobData, list_latest_attempt_job_ids
lazy from hpcnb.telemetry.views.charts import compare
lazy from hpcnb.telemetry.views.heatmap import draw_heatmap
lazy from hpcnb.telemetry.views.live_view import TelemetryView


class Job(JobData):
    """A job's resource usage, from `load` or `load_run`. A notebook displays it as live charts.

    `summary`, `series()`, `peaks()`, `warnings` and `running` describe the content that the files
    had when they were last read; `refresh()` reads what has been appended.
    """

    def advice(self) -> pd.DataFrame:
        """Return one row of request and usage, with the next `ppn`, `mem_request` and `walltime`.

        `hpcnb.submit(df, **hpcnb.telemetry.request(job.advice()))` applies it.
        """
        return advise_job(self)

    def chart(self) -> Figure:
        """Draw CPU, memory, I/O, network and GPU usage over time, stacked by node."""
        return compare(self)

    def heatmap(self, measure: str = "cpu_pct_sum") -> Figure:
        """Draw the series column `measure` by node and time, which shows load imbalance."""
        return draw_heatmap(self, measure)

    def widget(self) -> TelemetryView:
        """Return a widget of the summary, charts and advice, which updates while the job runs."""
        return TelemetryView(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self.widget()._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def _format_headline(self) -> str:
        if not self.nodes:
            return f"Job {self.name}"
        summary = self.summary
        reporting_count = summary["num_nodes_reporting"]
        return (
            f"Job {self.name}: {'running' if self.running else summary['exit_reason']}; "
            f"nodes: {reporting_count} of {summary['num_nodes_allocated'] or reporting_count}; "
            f"{summary['duration_sec']:,.1f} s; {summary['cpu_core_seconds']:,.1f} core-seconds, "
            f"{summary['cpu_efficiency_pct_avg']:.0f} % of its CPUs; "
            f"at most {summary['mem_peak_bytes_max_node'] / GB:.3g} GB on a node"
        )

    def __repr__(self) -> str:
        lines = [self._format_headline(), *(f"Warning: {message}" for message in self.warnings)]
        if self.nodes:
            lines.append(f"Next request: {format_next_request(self)}")
        return "\n".join(lines)


def load(directory: str | os.PathLike[str], job_id: str | int | None = None) -> Job:
    """Load the telemetry of a finished or running job, written by hpcnb or logger-rs.

    `job_id` is optional if `directory` contains only one job. No file is modified. Missing nodes,
    partial nodes and corrupt lines emit a `TelemetryWarning`.
    """
    path = Path(directory).expanduser().absolute()
    job = Job(path, [discovery.resolve_job_id(path, job_id)])
    if not (job.nodes or job.streams or job.segments[0].manifest):
        raise discovery.build_lookup_error(path, f"no files of job {job.name}")
    for message in job.warnings:
        warnings.warn(f"job {job.name}: {message}", TelemetryWarning, stacklevel=2)
    return job


def load_run(path: str | os.PathLike[str]) -> Job | None:
    """Load the telemetry of the run whose directory is `path`. Return None if it has none.

    The job covers every segment of the run's latest attempt. Its `warnings` list missing data.
    """
    directory = Path(path).expanduser().absolute() / "telemetry"
    job_ids = list_latest_attempt_job_ids(directory)
    if not job_ids:
        return None
    return Job(directory, job_ids, run_name=job_ids[-1].rsplit(".", 2)[0])
