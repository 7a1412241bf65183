"""The arguments that the experiment commands share, and their interpretation."""

import os
import sys
from argparse import ArgumentParser, Namespace
lazy import fnmatch
lazy from collections.abc import Callable, Iterable
lazy from typing import Any

lazy import pandas as pd

from hpcnb import api
from hpcnb.errors import Error
lazy from hpcnb.system.files import resolve_path

type Handler = Callable[[Namespace], int]


def add_where_arguments(
    parser: ArgumentParser, with_filters: bool = True, with_json: bool = True
) -> None:
    """Add WHERE, with --name and --state unless `with_filters` is false, and --json."""
    parser.add_argument(
        "where",
        nargs="?",
        metavar="WHERE",
        help="a dest_dir or a run list (default: the working directory, ./run_list or ./results)",
    )
    if with_filters:
        parser.add_argument(
            "--name",
            action="append",
            metavar="PATTERN",
            help="only runs whose name or id matches this glob; may be repeated",
        )
        parser.add_argument(
            "--state", action="append", help="only runs in this state; may be repeated"
        )
    if with_json:
        add_json_option(parser)


def add_run_list_argument(parser: ArgumentParser) -> None:
    """Add RUN_LIST, which `read_run_list_argument` reads."""
    parser.add_argument(
        "run_list", nargs="?", default="run_list", help="a file, or - (default: ./run_list)"
    )


def read_run_list_argument(arguments: Namespace) -> pd.DataFrame:
    """Return the experiment in the file RUN_LIST, or on standard input."""
    if arguments.run_list == "-":
        return api.parse_runlist(sys.stdin.read())
    return api.read_runlist(arguments.run_list)


def add_json_option(parser: ArgumentParser) -> None:
    """Add --json."""
    parser.add_argument("--json", action="store_true", help="print the table as JSON")


def add_setting_options(parser: ArgumentParser) -> None:
    """Add --backend and --set, which `parse_setting_options` reads."""
    parser.add_argument("--backend", help="local, slurm, ... (default: this machine's scheduler)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting, such as walltime=4; may be repeated",
    )


def add_on_change_option(parser: ArgumentParser) -> None:
    """Add --on-change."""
    parser.add_argument(
        "--on-change",
        choices=("refuse", "rerun", "keep"),
        default="refuse",
        help="the policy for runs that have changed since they were submitted",
    )


def parse_setting_options(arguments: Namespace) -> dict[str, Any]:
    """Return the validated settings of --backend and --set."""
    setting_texts = {"backend": arguments.backend}
    for assignment in arguments.set:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise Error(f"--set requires KEY=VALUE, not {assignment!r}")
        setting_texts[key.lower().replace("-", "_")] = value
    return api.parse_settings(setting_texts)


def parse_state_options(option_values: Iterable[str]) -> list[str]:
    """Return the state names in the comma-separated values of --state."""
    return [state for value in option_values for state in value.lower().split(",")]


def find_default_where() -> str:
    """Return the calling run's `dest_dir`, else the working directory, `run_list` or `results`."""
    if dest_dir := os.environ.get("HPCNB_DEST_DIR"):
        return dest_dir
    if api.has_ledger("."):
        return "."
    if os.path.isfile("run_list"):
        return "run_list"
    return "results" if os.path.isdir("results") else "."


def resolve_dest_dir(where: str) -> str:
    """Return the absolute `dest_dir` of `where`, which is a run list or a directory."""
    if not os.path.isfile(where):
        return resolve_path(where)
    runs = api.read_runlist(where)
    dest_dir = runs["dest_dir"].iloc[0] if len(runs) else api.get_default_dest_dir()
    absolute_path = resolve_path(dest_dir)
    # As with dist_qsub's scripts, the working directory may be the run list's dest_dir itself.
    if not os.path.isdir(absolute_path):
        if os.getcwd().endswith(os.sep + os.path.normpath(dest_dir)):
            return os.getcwd()
    return absolute_path


def select_runs(arguments: Namespace) -> api.Where:
    """Return the runs that WHERE, --name and --state select."""
    path: str = arguments.where or find_default_where()
    where = api.read_runlist(path) if os.path.isfile(path) else path
    if not (arguments.name or arguments.state):
        return where
    frame = api.status(where)
    if arguments.name:
        frame = filter_by_patterns(frame, arguments.name)
    states = parse_state_options(arguments.state or ())
    api.check_status_names(states)
    return frame[frame["state"].isin(states)] if states else frame


def filter_by_patterns(frame: pd.DataFrame, patterns: list[str]) -> pd.DataFrame:
    """Return the rows whose name or id matches any of the globs. Raise if there are none."""
    all_names = set(frame["name"])
    names = [name for pattern in patterns for name in fnmatch.filter(all_names, pattern)]
    run_ids = [run_id for pattern in patterns for run_id in fnmatch.filter(frame.index, pattern)]
    matching_runs = frame[frame["name"].isin(names) | frame.index.isin(run_ids)]
    if matching_runs.empty:
        raise Error(f"no run matches {' or '.join(patterns)}")
    return matching_runs
