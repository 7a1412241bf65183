"""A job's summary as HTML."""

from hpcnb.display import markup, theme
from hpcnb.recorder.formats import GB
from hpcnb.telemetry.advice import format_next_request
from hpcnb.telemetry.job_data import JobData


def render_job_summary(job: JobData) -> str:
    """Return the job's main totals, its warnings and, once it has ended, its advice."""
    notices = "".join(markup.render_notice("Warning:", text, theme.RED) for text in job.warnings)
    if not job.nodes:
        return notices
    summary = job.summary
    reporting_count = summary["num_nodes_reporting"]
    allocated_count = summary["num_nodes_allocated"] or reporting_count
    tiles = [
        (markup.format_duration(summary["duration_sec"]), "so far" if job.running else "in all"),
        (f"{summary['cpu_efficiency_pct_avg']:.0f}%", "of its CPUs used"),
        (f"{summary['cpu_core_seconds']:,.1f}", "core-seconds"),
        (f"{summary['mem_peak_bytes_max_node'] / GB:.3g} GB", "at most on a node"),
        (f"{reporting_count} of {allocated_count}", "nodes reporting"),
    ]
    if not job.running:
        notices += markup.render_notice("Next request:", format_next_request(job), theme.SKY)
    return markup.render_tiles(tiles) + notices
