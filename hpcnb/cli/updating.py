"""The commands that make results match a run list, and that show what runs were executed with."""

import itertools
import os
from argparse import ArgumentParser, Namespace

lazy import pandas as pd

from hpcnb import api
from hpcnb.cli import output
from hpcnb.cli.arguments import (
    Handler,
    add_json_option,
    add_run_list_argument,
    add_setting_options,
    add_where_arguments,
    filter_by_patterns,
    find_default_where,
    parse_setting_options,
    read_run_list_argument,
    resolve_dest_dir,
    select_runs,
)
from hpcnb.cli.experiment import report_outcome
from hpcnb.errors import Error

_DIGEST_DISPLAY_LENGTH = 12


def define_update_runs_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb update-runs`, and return its handler."""
    add_run_list_argument(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="list each run's action, reason and cost, and change nothing",
    )
    parser.add_argument("--dest-dir", metavar="DIRECTORY", help="the directory for the results")
    parser.add_argument(
        "--wait", action="store_true", help="wait for the runs, with a progress bar"
    )
    add_setting_options(parser)
    add_json_option(parser)
    return _update_runs


def _update_runs(arguments: Namespace) -> int:
    settings = {"dest_dir": arguments.dest_dir} | parse_setting_options(arguments)
    with output.redirect_messages(arguments):
        frame = api.update_runs(read_run_list_argument(arguments), arguments.dry_run, **settings)
    if not arguments.dry_run:
        return _finish_submission(arguments, frame)
    if arguments.json:
        output.print_json(frame)
    elif len(listed_runs := frame[frame["reason"] != ""]):
        listed_runs = listed_runs.assign(core_hours=listed_runs["core_hours"].map(_round_hours))
        output.print_table(listed_runs, ("run", "action", "core_hours", "reason"))
    return 0


def _round_hours(hours: float) -> str:
    return "" if pd.isna(hours) else f"{hours:.3g}" if hours < 1000 else f"{hours:.0f}"


def _finish_submission(arguments: Namespace, frame: pd.DataFrame) -> int:
    if arguments.wait:
        return report_outcome(arguments, api.wait(frame, bar=True))
    output.print_status(arguments, frame)
    return 0


def _require_selection(arguments: Namespace) -> None:
    if not (arguments.where or arguments.name or arguments.state):
        raise Error("select runs with --name or --state, or give WHERE to select all of its runs")


def define_force_rerun_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb force-rerun`, and return its handler."""
    add_where_arguments(parser)
    parser.add_argument(
        "--wait", action="store_true", help="wait for the runs, with a progress bar"
    )
    add_setting_options(parser)
    return _force_rerun


def _force_rerun(arguments: Namespace) -> int:
    _require_selection(arguments)
    runs = select_runs(arguments)
    if isinstance(runs, pd.DataFrame) and os.path.isfile(
        path := arguments.where or find_default_where()
    ):
        runs = api.read_runlist(path).loc[runs.index]  # a status frame has the submitted commands
    with output.redirect_messages(arguments):
        frame = api.force_rerun(runs, **parse_setting_options(arguments))
    return _finish_submission(arguments, frame)


def define_remove_runs_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb remove-runs`, and return its handler."""
    add_where_arguments(parser)
    return _remove_runs


def _remove_runs(arguments: Namespace) -> int:
    _require_selection(arguments)
    if arguments.name and not arguments.state:  # a dropped run is no longer in the run list
        arguments.where = resolve_dest_dir(arguments.where or find_default_where())
    with output.redirect_messages(arguments):
        frame = api.remove_runs(select_runs(arguments))
    output.print_status(arguments, frame)
    return 0


def define_rename_runs_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb rename-runs`, and return its handler."""
    add_argument = parser.add_argument
    parser.epilog = (
        "Two run lists are paired row by row. Otherwise runs are paired by their seed and by the "
        "parameters that both have. Give a child in the same call as its renamed parents."
    )
    add_argument(
        "pairs", nargs="+", metavar="OLD NEW",
        help="two run lists; or a glob of finished runs' names or ids, and one of the run list's",
    )  # fmt: skip
    add_argument(
        "-l", "--run-list", default="run_list", metavar="FILE",
        help="the current run list (default: ./run_list)",
    )  # fmt: skip
    add_argument("--dest-dir", metavar="DIRECTORY", help="the directory that holds the results")
    add_json_option(parser)
    return _rename_runs


def _rename_runs(arguments: Namespace) -> int:
    if len(arguments.pairs) % 2:
        raise Error(f"{arguments.pairs[-1]} has no NEW after it")
    if len(arguments.pairs) == 2 and all(map(os.path.isfile, arguments.pairs)):
        old_runs, new_runs = map(api.read_runlist, arguments.pairs)
        dest_dir = arguments.dest_dir or resolve_dest_dir(arguments.pairs[1])
    else:
        listed_runs = api.read_runlist(arguments.run_list)
        dest_dir = arguments.dest_dir or resolve_dest_dir(arguments.run_list)
        stored_runs = api.status(dest_dir)
        pairs = [
            _pair_runs(
                filter_by_patterns(stored_runs, [old]), filter_by_patterns(listed_runs, [new])
            )
            for old, new in itertools.batched(arguments.pairs, 2, strict=True)
        ]
        old_runs, new_runs = map(pd.concat, zip(*pairs, strict=True))
    frame = api.rename_runs(old_runs, new_runs, dest_dir=dest_dir)
    with output.redirect_messages(arguments):
        for old_id, new_id in zip(old_runs.index, frame.index, strict=True):
            print(f"{old_id} -> {new_id}")
    output.print_status(arguments, frame)
    return 0


def _pair_runs(old_runs: pd.DataFrame, new_runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Reorder `old_runs`, which are in order of submission, to match `new_runs`."""
    if len(old_runs) == len(new_runs) == 1:
        return old_runs, new_runs
    shared_columns = [
        key
        for key in old_runs.columns.intersection(new_runs.columns)
        if key not in ("name", "command", "after", "as_typed", *api.SETTING_COLUMNS)
        and old_runs[key].notna().any()
    ]
    for columns in (shared_columns, ["seed"]):
        old_keys, new_keys = (
            list(zip(*(api.get_cell_values(runs[key]) for key in columns), strict=True))
            for runs in (old_runs, new_runs)
        )
        if len(set(old_keys)) == len(old_keys) == len(new_keys) and set(old_keys) == set(new_keys):
            row_numbers = dict(zip(old_keys, range(len(old_keys)), strict=True))
            return old_runs.iloc[[row_numbers[key] for key in new_keys]], new_runs
    raise Error(
        f"{len(old_runs):,} old run(s) such as {old_runs.index[0]} cannot be paired with "
        f"{len(new_runs):,} new one(s) such as {new_runs.index[0]} by their seeds and parameters; "
        "give OLD and NEW for each name"
    )


def define_get_provenance_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb get-provenance`, and return its handler."""
    parser.epilog = "--json has full digests, and the versions of the installed packages."
    add_where_arguments(parser)
    return _print_provenance


def _print_provenance(arguments: Namespace) -> int:
    frame = api.get_provenance(select_runs(arguments))
    if arguments.json:
        output.print_json(frame)
        return 0
    commits = frame["git_commit"].str[:_DIGEST_DISPLAY_LENGTH]
    frame = frame.assign(
        git_commit=commits.mask(frame["git_dirty"].eq(True), commits + "-dirty"),
        sources=frame["sources"].map(_format_sources),
    )
    columns = "run", "state", "attempt", "host", "git_commit", "decisions", "sources"
    output.print_table(frame, columns)
    return 0


def _format_sources(versions: dict[str, str]) -> str:
    return " ".join(
        f"{path}@{version.rpartition(' ')[2][:_DIGEST_DISPLAY_LENGTH]}"
        for path, version in versions.items()
    )
