"""The commands that submit, monitor and cancel an experiment, and collect its results."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
lazy from typing import Any

lazy import pandas as pd

from hpcnb import api
from hpcnb.cli import output
from hpcnb.cli.arguments import (
    Handler,
    add_json_option,
    add_on_change_option,
    add_run_list_argument,
    add_setting_options,
    add_where_arguments,
    filter_by_patterns,
    find_default_where,
    parse_setting_options,
    parse_state_options,
    read_run_list_argument,
    resolve_dest_dir,
    select_runs,
)
from hpcnb.errors import Error
lazy from hpcnb.system.log import set_log_level

EXIT_RUN_FAILED = 1
EXIT_TIMED_OUT = 2


def define_submit_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb submit`, and return its handler."""
    add_argument = parser.add_argument
    add_run_list_argument(parser)
    add_argument(
        "-p", "--print-only", "--dry-run", dest="dry_run", action="store_true",
        help="show the scripts, and change nothing",
    )  # fmt: skip
    add_argument("-v", "--verbose", action="store_true", help="list the runs")
    add_argument(
        "-d", "--debug", action="store_true", help="log each scheduler command and its output"
    )
    add_argument("-m", "--max-queue", metavar="N", help="the maximum number of your queued jobs")
    add_argument(
        "--nocheckpoint", action="store_true",
        help="run on the node's local disk (scratch), without DMTCP",
    )  # fmt: skip
    add_argument("--dest-dir", metavar="DIRECTORY", help="the directory for the results")
    add_argument(
        "--after", action="append", default=[], metavar="NAME",
        help="an additional dependency of every run; may be repeated",
    )  # fmt: skip
    add_argument("--wait", action="store_true", help="wait for the runs, with a progress bar")
    add_setting_options(parser)
    add_on_change_option(parser)
    add_json_option(parser)
    return _submit_runs


def _submit_runs(arguments: Namespace) -> int:
    if arguments.debug:
        set_log_level("debug")
    runs = read_run_list_argument(arguments)
    if arguments.after:
        listed_parents = runs["after"].fillna("") if "after" in runs.columns else ""
        runs["after"] = listed_parents + " " + " ".join(arguments.after)
    settings = {"max_queue": arguments.max_queue, "dest_dir": arguments.dest_dir}
    if arguments.nocheckpoint:
        settings |= {"scratch": True, "checkpoint": "cooperative"}
    settings |= parse_setting_options(arguments)
    with output.redirect_messages(arguments):
        frame = api.submit(
            runs, on_change=arguments.on_change, dry_run=arguments.dry_run, **settings
        )
    if arguments.wait and not arguments.dry_run:
        return report_outcome(arguments, api.wait(frame, bar=True))
    output.print_status(arguments, frame, frame if arguments.verbose else None)
    return 0


def _find_completed_runs(frame: pd.DataFrame) -> pd.Series[bool]:
    return frame["state"].isin((api.RunStatus.DONE, api.RunStatus.EXTINCT))


def report_outcome(arguments: Namespace, frame: pd.DataFrame) -> int:
    """Print the unsuccessful runs after a wait, and return the exit status."""
    # A held run makes no progress until the user acts, so it is reported as unsuccessful.
    is_pending = frame["state"].isin(api.ACTIVE_STATUSES - {api.RunStatus.HELD})
    is_unsuccessful = ~is_pending & ~_find_completed_runs(frame)
    output.print_status(arguments, frame, frame[is_unsuccessful])
    if is_unsuccessful.any():
        return EXIT_RUN_FAILED
    return EXIT_TIMED_OUT if is_pending.any() else 0


def define_debug_run_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb debug-run`, and return its handler."""
    parser.epilog = (
        "The first selected run is executed. Exit status: 0 if it succeeds, otherwise 1."
    )
    add_where_arguments(parser, with_json=False)
    add_setting_options(parser)
    return _debug_run


def _debug_run(arguments: Namespace) -> int:
    path = arguments.where or find_default_where()
    if not os.path.isfile(path):
        runs = select_runs(arguments)
    elif arguments.state:  # a status frame has the submitted commands, not the current ones
        runs = api.read_runlist(path).loc[api.status(select_runs(arguments)).index]
    else:
        runs = filter_by_patterns(api.read_runlist(path), arguments.name or ["*"])
    for number in (signal.SIGTERM, signal.SIGHUP):  # the run must not outlive this process
        signal.signal(number, signal.default_int_handler)
    result = api.debug_run(runs, **parse_setting_options(arguments))
    if result is not None and not isinstance(result, os.PathLike):
        print(repr(result))
    return 0


def define_status_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb status`, and return its handler."""
    add_where_arguments(parser)
    parser.add_argument(
        "--idle",
        action="store_true",
        help="only the unfinished runs of names that have no queued or running run",
    )
    return _print_status


def _print_status(arguments: Namespace) -> int:
    frame = api.status(select_runs(arguments))
    if arguments.idle:
        has_job = frame["state"].isin((api.RunStatus.QUEUED, api.RunStatus.RUNNING))
        frame = frame[~frame["name"].isin(frame["name"][has_job]) & ~_find_completed_runs(frame)]
    output.print_status(arguments, frame, frame)
    return 0


def define_progress_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb progress`, and return its handler."""
    add_where_arguments(parser)
    return _print_progress


def _print_progress(arguments: Namespace) -> int:
    frame = api.status(select_runs(arguments))
    counts = frame.groupby(["name", "state"], sort=False).size().unstack(fill_value=0)
    if arguments.json:
        output.print_json(counts)
    else:
        output.print_table(counts)
        print(output.format_state_counts(frame))
    return 0


def define_wait_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb wait`, and return its handler."""
    parser.epilog = "Exit status: 0 if all runs are done, 1 if any is unsuccessful, 2 on timeout."
    add_where_arguments(parser)
    parser.add_argument("--timeout", type=float, metavar="SECONDS")
    return _wait_for_runs


def _wait_for_runs(arguments: Namespace) -> int:
    frame = api.wait(select_runs(arguments), arguments.timeout, bar=sys.stderr.isatty())
    return report_outcome(arguments, frame)


def define_logs_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb logs`, and return its handler."""
    add_where_arguments(parser)
    parser.add_argument(
        "-n", "--lines", type=int, default=1, help="the number of lines; 0 for all (default: 1)"
    )
    parser.add_argument("--attempt", type=int, help="show the log of this earlier attempt")
    parser.add_argument(
        "--stalled",
        type=float,
        metavar="MINUTES",
        help="only running runs whose log has not changed for this duration",
    )
    return _print_logs


def _print_logs(arguments: Namespace) -> int:
    frame = api.logs(select_runs(arguments), arguments.lines or None, attempt=arguments.attempt)
    if arguments.stalled is not None:
        is_stalled = frame["silent_seconds"] >= arguments.stalled * 60
        frame = frame[is_stalled & (frame["state"] == api.RunStatus.RUNNING)]
    if arguments.json:
        output.print_json(frame)
    elif arguments.lines == 1:
        output.print_table(frame, ("run", "state", "log"))
    else:
        for run_id, state, log in zip(frame.index, frame["state"], frame["log"], strict=True):
            print(f"==> {run_id} ({state}) <==\n{output.replace_control_characters(log).rstrip()}")
    return 0


def define_cancel_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb cancel`, and return its handler."""
    add_where_arguments(parser)
    return lambda arguments: _report_update(arguments, api.cancel(select_runs(arguments)))


def define_accept_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb accept`, and return its handler."""
    add_where_arguments(parser)
    return lambda arguments: _report_update(arguments, api.accept(select_runs(arguments)))


def define_advance_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb advance`, and return its handler."""
    add_where_arguments(parser)
    return lambda arguments: _report_update(arguments, api.advance(select_runs(arguments)))


def _report_update(arguments: Namespace, frame: pd.DataFrame) -> int:
    """Print the status after an update, and return 1 if the scheduler was unreachable."""
    output.print_status(arguments, frame)
    if stale_reason := frame.attrs.get("stale"):
        print(f"hpcnb: these states may be out of date: {stale_reason}", file=sys.stderr)
        return 1
    return 0


def define_add_dependency_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb add-dependency`, and return its handler."""
    parser.add_argument("parent", help="a run, a name or a glob of names")
    parser.add_argument("child", help="a run or a name, which must not have started")
    add_where_arguments(parser, with_filters=False)
    return _add_dependency


def _add_dependency(arguments: Namespace) -> int:
    dest_dir = resolve_dest_dir(arguments.where or find_default_where())
    output.print_status(arguments, api.add_dependency(dest_dir, arguments.parent, arguments.child))
    return 0


def define_collect_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb collect`, and return its handler."""
    parser.add_argument("file", help="a table in each run's directory")
    add_where_arguments(parser)
    parser.add_argument("--sep", help="the table's separator (default: inferred from its suffix)")
    parser.add_argument(
        "--mean-by", metavar="COLUMNS", help="print means, grouped by these columns (a,b)"
    )
    return _collect_tables


def _collect_tables(arguments: Namespace) -> int:
    states = parse_state_options(arguments.state or [api.RunStatus.DONE])
    reader_options: dict[str, Any] = {"sep": arguments.sep} if arguments.sep else {}
    table = api.collect(select_runs(arguments), arguments.file, states, **reader_options)
    if arguments.mean_by:
        table = _compute_group_means(table, arguments.mean_by.split(","))
    if arguments.json:
        output.print_json(table)
    else:
        output.print_csv(table)
    return 0


def _compute_group_means(table: pd.DataFrame, group_columns: list[str]) -> pd.DataFrame:
    for column in group_columns:
        if column not in table.columns:
            valid_columns = ", ".join(table.columns)
            raise Error(f"--mean-by: there is no column {column!r}, only {valid_columns}")
    means = table.groupby(group_columns).mean(numeric_only=True)
    return means.drop(columns="seed", errors="ignore").reset_index()
