"""The public functions: DataFrames in, DataFrames out.

`hpcnb` exports the documented ones. The rest are for the command line and the notebook.
"""

lazy from hpcnb.api.collection import collect
lazy from hpcnb.api.debugging import debug_run
lazy from hpcnb.api.doctor import check_site
lazy from hpcnb.api.executor import Executor
lazy from hpcnb.api.maintenance import cleanup, restore_backups
lazy from hpcnb.api.monitoring import ExperimentMonitor, advance, iter_completed, status, wait
lazy from hpcnb.api.provenance import get_provenance
lazy from hpcnb.api.run_control import accept, add_dependency, cancel
lazy from hpcnb.api.run_logs import attempts, list_checkpoints, logs, read_log_tail
lazy from hpcnb.api.searches import load_study, read_searches, require_optuna, submit_search
lazy from hpcnb.api.selection import DestDir, Where, has_ledger
lazy from hpcnb.api.submission import find_resubmit_candidates, resubmit, submit
lazy from hpcnb.api.updating import force_rerun, remove_runs, rename_runs, update_runs
lazy from hpcnb.experiment.avida import parse_last_progress
lazy from hpcnb.experiment.definitions import FUNCTION_PREFIX
lazy from hpcnb.experiment.frame import get_cell_values
lazy from hpcnb.experiment.runlist import parse_runlist, parse_runlist_cell, read_runlist
lazy from hpcnb.experiment.runlist_writer import write_runlist
lazy from hpcnb.experiment.setting_parsers import SETTING_COLUMNS, parse_settings
lazy from hpcnb.experiment.settings import get_default_dest_dir
lazy from hpcnb.experiment.sweep import sweep
lazy from hpcnb.experiment.values import STATUS_COLUMNS
lazy from hpcnb.runs.layout import LOG_FILE
lazy from hpcnb.runs.states import (
    ACTIVE_STATUSES,
    RESUBMITTABLE_STATUSES,
    RunStatus,
    check_status_names,
)
lazy from hpcnb.runs.trial_reports import TrialPruned, report_metric
lazy from hpcnb.service.replies import SearchProgress

__all__ = [
    "ACTIVE_STATUSES",
    "FUNCTION_PREFIX",
    "LOG_FILE",
    "RESUBMITTABLE_STATUSES",
    "SETTING_COLUMNS",
    "STATUS_COLUMNS",
    "DestDir",
    "Executor",
    "ExperimentMonitor",
    "RunStatus",
    "SearchProgress",
    "TrialPruned",
    "Where",
    "accept",
    "add_dependency",
    "advance",
    "attempts",
    "cancel",
    "check_site",
    "check_status_names",
    "cleanup",
    "collect",
    "debug_run",
    "find_resubmit_candidates",
    "force_rerun",
    "get_cell_values",
    "get_default_dest_dir",
    "get_provenance",
    "has_ledger",
    "iter_completed",
    "list_checkpoints",
    "load_study",
    "logs",
    "parse_last_progress",
    "parse_runlist",
    "parse_runlist_cell",
    "parse_settings",
    "read_log_tail",
    "read_runlist",
    "read_searches",
    "remove_runs",
    "rename_runs",
    "report_metric",
    "require_optuna",
    "restore_backups",
    "resubmit",
    "status",
    "submit",
    "submit_search",
    "sweep",
    "update_runs",
    "wait",
    "write_runlist",
]  # fmt: skip
