"""Starting runs: `submit` and `resubmit`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from hpcnb.api import transport
from hpcnb.api.definitions import define_selection, select_rows
from hpcnb.api.reporting import locate_command_error, print_preview, print_summary
from hpcnb.api.selection import Where, select_runs
from hpcnb.api.status_frame import build_empty_status, build_status_frame
from hpcnb.errors import Error
from hpcnb.experiment.frame import strip_status_columns
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.runs.completion import CompletionTest
from hpcnb.service import requests
from hpcnb.service.replies import ResubmitCandidates
from hpcnb.system.files import resolve_path


def _check_on_change(on_change: str) -> None:
    if on_change not in ("refuse", "rerun", "keep"):
        raise Error(f'on_change must be "refuse", "rerun" or "keep", not {on_change!r}')


def submit(
    experiment: pd.DataFrame,
    backend: str | None = None,
    *,
    on_change: str = "refuse",
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Submit the runs that are new, and return their status at once. The notebook may then close.

    Submitting the same rows again runs nothing twice. If a run's command, parameters or source
    files have changed, this raises, unless `on_change` is "rerun" or "keep". Keywords such as
    `walltime=4` override columns, which override the site profile; with no `backend`, the
    machine's scheduler is used. `dry_run` prints the scripts and changes nothing; `quiet` prints
    no summary.
    """
    _check_on_change(on_change)
    overrides = parse_settings({"backend": backend, **settings})
    selections = select_runs(strip_status_columns(experiment), overrides.get("dest_dir"))
    submissions = [
        requests.Submit(
            selection.dest_dir,
            define_selection(selection),
            overrides,
            on_change,
            "preview" if dry_run else "submit",
        )
        for selection in selections
    ]
    if not submissions[0].batch.runs:
        return build_empty_status(selections)
    with locate_command_error(experiment):
        if len(submissions) > 1 and not dry_run:  # an error in any dest_dir must submit nothing
            for request in submissions:
                transport.send_request(replace(request, mode="validate"))
        summaries = list(map(transport.send_request, submissions))
    tables = [summary.table for summary in summaries]
    for request, summary in zip(submissions, summaries, strict=True):
        if dry_run:
            print_preview(summary)
        elif not quiet:
            print_summary(summary, len(request.batch.runs) - summary.submitted_count)
    return build_status_frame(selections, tables, check_ledger=False)


def resubmit(
    where: Where,
    *,
    updates: float | None = None,
    generations: float | None = None,
    expect_file: str | None = None,
    expect_log: str | None = None,
    complete: Callable[[Path], object] | None = None,
    fresh: bool = False,
    on_change: str = "refuse",
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Run again what failed, timed out, was lost or cancelled, or is stale. Return the status.

    A run continues from its checkpoint if it has one (unless `fresh`); otherwise it gets a new
    directory, and the old one is kept as a backup. New settings, such as `mem_request=8`, apply,
    also to held runs. Runs that are active or done are unaffected. If a run's sources have
    changed, this raises, unless `on_change` is "rerun" or "keep".

    A completion test detects a program that exited 0 too early: Avida's `updates` or
    `generations`, a glob `expect_file`, a regular expression `expect_log`, or a function
    `complete` of the run's directory. It applies to the finished runs and to the attempts that
    this starts. It also lets this work on a directory that dist_qsub made.
    """
    test = CompletionTest(updates, generations, expect_file, expect_log, complete)
    overrides = parse_settings(settings)
    _check_on_change(on_change)
    selections = select_rows(where, overrides.get("dest_dir"), discover=True)
    batches, is_frame = list(map(define_selection, selections)), isinstance(where, pd.DataFrame)
    if not batches[0].runs:
        return build_empty_status(selections)
    tables = []
    for selection, batch in zip(selections, batches, strict=True):
        request = requests.Resubmit(
            selection.dest_dir, batch, overrides, on_change, test, fresh, dry_run, is_frame
        )
        summary = transport.send_request(request)
        tables.append(summary.table)
        if dry_run:
            print_preview(summary)
        elif quiet:
            continue
        elif summary.submitted_count or summary.imported_count or summary.has_new_verdicts:
            print_summary(summary)
        else:
            print("Nothing has died, so nothing was submitted.")
    if not is_frame:
        selections = select_runs(selections[0].dest_dir)
    return build_status_frame(selections, tables, check_ledger=False)


def find_resubmit_candidates(
    dest_dir: str | os.PathLike[str],
    *,
    runlist: pd.DataFrame | None = None,
    has_checkpoint: bool | None = None,
    replicate_count: int | None = None,
    include_unstarted_names: bool = False,
    **test_options: Any,
) -> ResubmitCandidates:
    """Return the runs of `dest_dir` that need to run again, as frames for `submit`.

    `runlist` defines the runs that are not in the ledger. `has_checkpoint` selects only runs with
    a checkpoint, or only those without. `replicate_count` infers the seeds that never started, and
    `include_unstarted_names` adds the run list's names that have no directory. `test_options` are
    the completion test of `resubmit`, whose verdicts are recorded. Nothing else changes.
    """
    request = requests.FindResubmitCandidates(
        resolve_path(dest_dir),
        CompletionTest(**test_options),
        runlist,
        has_checkpoint,
        replicate_count,
        include_unstarted_names,
    )
    return transport.send_request(request)
