"""The recovery and maintenance commands, which accept the flags of dist_qsub's scripts."""

import sys
from argparse import ArgumentParser, Namespace
lazy from collections.abc import Callable
lazy from pathlib import Path
lazy from typing import Any

lazy import pandas as pd

from hpcnb import api
from hpcnb.cli import output
from hpcnb.cli.arguments import (
    Handler,
    add_json_option,
    add_on_change_option,
    add_setting_options,
    add_where_arguments,
    find_default_where,
    parse_setting_options,
    resolve_dest_dir,
)
from hpcnb.errors import Error

RESUBMIT_LIST_FILE = "run_list_resubmit"
EXTINCT_LIST_FILE = "extinct"
MAX_REPLICATES = 1_000_000


def _add_dest_dir_arguments(parser: ArgumentParser) -> None:
    add_where_arguments(parser, with_filters=False)
    parser.add_argument(
        "-l", "--run_list", "--run-list", metavar="FILE", help="the experiment's run list"
    )


def _get_dest_dir(arguments: Namespace) -> str:
    if arguments.run_list and not Path(arguments.run_list).is_file():
        raise Error(f"there is no run list {arguments.run_list}")
    return resolve_dest_dir(arguments.where or arguments.run_list or find_default_where())


def define_resubmit_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb resubmit`, and return its handler."""
    parser.epilog = (
        f"It writes {RESUBMIT_LIST_FILE} and {EXTINCT_LIST_FILE} in the working directory, "
        "and submits only with --submit."
    )
    _add_dest_dir_arguments(parser)
    add_argument = parser.add_argument
    add_argument("--submit", action="store_true", help="also submit the listed runs")
    add_argument(
        "-u", "--updates", type=float, metavar="N",
        help="done at Avida's update N (default: 100000 for dist_qsub's directories)",
    )  # fmt: skip
    add_argument(
        "-g", "--generations", type=float, metavar="N", help="done at Avida's generation N"
    )
    add_argument("--expect-file", metavar="GLOB", help="done if a file of the run matches GLOB")
    add_argument("--expect-log", metavar="REGEX", help="done if the log's tail matches REGEX")
    checkpoint_group = parser.add_mutually_exclusive_group()
    checkpoint_group.add_argument(
        "-c", "--checkpoint", action="store_const", const=True, help="only runs with a checkpoint"
    )
    checkpoint_group.add_argument(
        "-n", "--nocheckpoint", dest="checkpoint", action="store_const", const=False,
        help="only runs without a checkpoint",
    )  # fmt: skip
    add_argument("--fresh", action="store_true", help="restart runs, ignoring their checkpoints")
    add_argument("-i", "--infer-missing", action="store_true", help="add seeds that never started")
    add_argument(
        "-r", "--reps", type=int, default=10, metavar="N", help="replicates, for -i (default: 10)"
    )
    add_argument(
        "-t", "--compare-to-run-list", action="store_true",
        help="add the run list's names that have no directories",
    )  # fmt: skip
    add_setting_options(parser)
    add_on_change_option(parser)
    return _resubmit_runs


def _resubmit_runs(arguments: Namespace) -> int:
    where = arguments.run_list or arguments.where or find_default_where()
    runlist = api.read_runlist(where) if Path(where).is_file() else None
    if arguments.compare_to_run_list and runlist is None:
        raise Error("-t requires a run list; specify one with -l")
    if not 0 < arguments.reps <= MAX_REPLICATES:
        raise Error(f"-r must be from 1 to {MAX_REPLICATES:,} replicates, not {arguments.reps}")
    dest_dir = _get_dest_dir(arguments)
    settings = parse_setting_options(arguments)
    candidates = api.find_resubmit_candidates(
        dest_dir,
        runlist=runlist,
        has_checkpoint=arguments.checkpoint,
        replicate_count=arguments.reps if arguments.infer_missing else None,
        include_unstarted_names=arguments.compare_to_run_list,
        **_get_test_options(arguments),
    )
    ledger_runs, foreign_runs = candidates.ledger_runs, candidates.foreign_runs
    runs = _combine_candidates(ledger_runs, foreign_runs, settings, arguments.fresh)
    is_function = runs["command"].astype(str).str.startswith(api.FUNCTION_PREFIX)
    api.write_runlist(runs[~is_function], RESUBMIT_LIST_FILE)
    Path(EXTINCT_LIST_FILE).write_text("".join(f"{run}\n" for run in candidates.extinct_runs))
    with output.redirect_messages(arguments):
        print(
            f"{len(runs):,} run(s) to resubmit are in {RESUBMIT_LIST_FILE}; "
            f"{len(candidates.extinct_runs):,} in {EXTINCT_LIST_FILE}."
        )
        if is_function.any() and not arguments.submit:
            print(f"{is_function.sum():,} of them are Python functions, which require --submit.")
        lacks_config_dir = len(foreign_runs) and foreign_runs["config_dir"].isna().any()
        if lacks_config_dir and "config_dir" not in settings:
            print("No config_dir was found: specify -l RUN_LIST, or --set config_dir=DIRECTORY.")
        if arguments.submit and len(foreign_runs):
            expectations = {
                "expect_file": arguments.expect_file,
                "expect_log": arguments.expect_log,
            }
            api.submit(runs.loc[foreign_runs.index], **(expectations | settings))
        if arguments.submit and api.has_ledger(dest_dir):
            _resubmit_ledger_runs(arguments, dest_dir, ledger_runs.index, runlist, settings)
    if arguments.json:
        output.print_json(runs.rename_axis("run"))
    return 0


def _get_test_options(arguments: Namespace) -> dict[str, Any]:
    names = "updates", "generations", "expect_file", "expect_log"
    return {name: getattr(arguments, name) for name in names}


def _combine_candidates(
    ledger_runs: pd.DataFrame, foreign_runs: pd.DataFrame, settings: dict[str, Any], fresh: bool
) -> pd.DataFrame:
    """Return the rows of the new run list, with `settings` as columns."""
    nonempty_frames = [frame for frame in (ledger_runs, foreign_runs) if len(frame)]
    runs = pd.concat(nonempty_frames or [ledger_runs])
    runs = runs.assign(**{key: value for key, value in settings.items() if key != "directives"})
    has_checkpoints = "cpr" in runs.columns and runs["cpr"].eq(True).any()
    if fresh or not has_checkpoints:
        runs = runs.drop(columns="cpr", errors="ignore")
    return runs


def _resubmit_ledger_runs(
    arguments: Namespace,
    dest_dir: str,
    run_ids: pd.Index,
    runlist: pd.DataFrame | None,
    settings: dict[str, Any],
) -> None:
    """Resubmit `run_ids`, the run list's stale runs, and held ones that `settings` may release."""
    frame = api.status(dest_dir)
    is_selected = frame.index.isin(run_ids) | (frame["state"] == api.RunStatus.HELD)
    runs = frame[is_selected]
    if runlist is not None and len(listed_runs := runlist[runlist.index.isin(frame.index)]):
        listed_runs = _keep_submitted_terms(listed_runs.assign(dest_dir=dest_dir), frame)
        is_listed = listed_runs.index.isin(runs.index)
        if arguments.checkpoint is None:
            is_listed |= api.status(listed_runs)["state"] == api.RunStatus.STALE
        unlisted_runs = runs.drop(columns=list(api.STATUS_COLUMNS))[~runs.index.isin(runlist.index)]
        runs = (
            pd.concat([listed_runs[is_listed], unlisted_runs])
            if len(unlisted_runs)
            else listed_runs[is_listed]
        )
    if len(runs):
        options = _get_test_options(arguments) | settings
        api.resubmit(runs, fresh=arguments.fresh, on_change=arguments.on_change, **options)


def _keep_submitted_terms(listed_runs: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """`submit --after` adds terms that the run list does not have, which is no change to it."""
    if "after" not in frame.columns:
        return listed_runs
    terms = frame["after"].reindex(listed_runs.index).fillna("")
    if "after" in listed_runs.columns:
        terms = (terms + " " + listed_runs["after"].fillna("")).str.split()
        terms = terms.map(lambda items: " ".join(dict.fromkeys(items)))
    return listed_runs.assign(after=terms.mask(terms == ""))


def define_cleanup_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb cleanup`, and return its handler."""
    _add_dest_dir_arguments(parser)
    return lambda arguments: _run_maintenance(arguments, api.cleanup)


def define_restore_backups_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb restore-backups`, and return its handler."""
    _add_dest_dir_arguments(parser)
    return lambda arguments: _run_maintenance(arguments, api.restore_backups)


def _run_maintenance(arguments: Namespace, operation: Callable[[str], pd.DataFrame]) -> int:
    with output.redirect_messages(arguments):
        frame = operation(_get_dest_dir(arguments))
    if arguments.json:
        output.print_json(frame)
    return 0


def define_doctor_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb doctor`, and return its handler."""
    parser.add_argument(
        "directory",
        nargs="?",
        default=".",
        help="the directory that will hold results (default: the working directory)",
    )
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS")
    add_setting_options(parser)
    add_json_option(parser)
    return _check_site


def _check_site(arguments: Namespace) -> int:
    print("Submitting one test job…", file=sys.stderr)
    settings = parse_setting_options(arguments)
    findings = api.check_site(arguments.directory, arguments.timeout, **settings)
    if arguments.json:
        output.print_json(findings)
    else:
        output.print_table(findings)
    return 1 if (findings["result"] == "FAIL").any() else 0
