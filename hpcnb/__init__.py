"""Parameter sweeps on clusters, from Jupyter.

    df = hpcnb.sweep("mut", "./evolve --seed $seed --rate $rate", range(1, 31), rate=[0.01, 0.1])
    hpcnb.submit(df)
    hpcnb.progress(df)
    hpcnb.collect(df, "fitness.csv")

`%load_ext hpcnb` adds the magics `%%runlist` and `%runlist`.
"""

lazy from hpcnb import checkpoint, sim, tasks, telemetry
lazy from hpcnb.api import (
    Executor,
    accept,
    add_dependency,
    advance,
    attempts,
    cancel,
    cleanup,
    collect,
    debug_run,
    force_rerun,
    get_provenance,
    iter_completed,
    load_study,
    logs,
    parse_runlist,
    read_runlist,
    remove_runs,
    rename_runs,
    report_metric,
    restore_backups,
    resubmit,
    status,
    submit,
    submit_search,
    sweep,
    update_runs,
    wait,
    write_runlist,
)
lazy from hpcnb.backends.job import JobDescription
lazy from hpcnb.errors import Error, RunlistError
lazy from hpcnb.jobs.job import Job
lazy from hpcnb.notebook.magics import load_ipython_extension
lazy from hpcnb.notebook.progress import progress

__all__ = [
    "Error",
    "Executor",
    "Job",
    "JobDescription",
    "RunlistError",
    "accept",
    "add_dependency",
    "advance",
    "attempts",
    "cancel",
    "checkpoint",
    "cleanup",
    "collect",
    "debug_run",
    "force_rerun",
    "get_provenance",
    "iter_completed",
    "load_ipython_extension",
    "load_study",
    "logs",
    "parse_runlist",
    "progress",
    "read_runlist",
    "remove_runs",
    "rename_runs",
    "report_metric",
    "restore_backups",
    "resubmit",
    "sim",
    "status",
    "submit",
    "submit_search",
    "sweep",
    "tasks",
    "telemetry",
    "update_runs",
    "wait",
    "write_runlist",
]
