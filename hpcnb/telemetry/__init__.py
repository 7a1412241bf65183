"""A job's resource usage on each node: recording, merging, charts and advice on requests."""

# Every import is lazy, so that recording loads neither NumPy nor pandas. The names that are not
# in `__all__` are for hpcnb's command line and dashboard.
lazy from hpcnb.recorder.diagnostics import TelemetryError, TelemetryWarning
lazy from hpcnb.recorder.diagnostics import print_warning as print_warning
lazy from hpcnb.recorder.formats import encode_indented_json as encode_indented_json
lazy from hpcnb.recorder.formats import parse_size as parse_size
lazy from hpcnb.recorder.logger import run_logger as run_logger
lazy from hpcnb.recorder.merging import merge
lazy from hpcnb.recorder.merging import write_merged_summary as write_merged_summary
lazy from hpcnb.recorder.shell import render_shell_functions as render_shell_functions
lazy from hpcnb.recorder.shell import start_shell_recording as start_shell_recording
lazy from hpcnb.recorder.shell import stop_shell_recording as stop_shell_recording
lazy from hpcnb.telemetry.advice import request
lazy from hpcnb.telemetry.job import Job, load, load_run
lazy from hpcnb.telemetry.recording import record
lazy from hpcnb.telemetry.run_advice import advise
lazy from hpcnb.telemetry.views.charts import compare
lazy from hpcnb.telemetry.views.charts import draw_untitled_chart as draw_untitled_chart
lazy from hpcnb.telemetry.views.summary import render_job_summary as render_job_summary

__all__ = [
    "Job",
    "TelemetryError",
    "TelemetryWarning",
    "advise",
    "compare",
    "load",
    "load_run",
    "merge",
    "record",
    "request",
]
