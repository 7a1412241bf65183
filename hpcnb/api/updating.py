"""Making the results match a frame: `update_runs`, `force_rerun`, `remove_runs`, `rename_runs`."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from hpcnb.api import transport
from hpcnb.api.definitions import define_selection, select_rows
from hpcnb.api.reporting import locate_command_error, print_summary, print_update_plan
from hpcnb.api.selection import DestDir, Selection, Where, select_runs
from hpcnb.api.status_frame import build_empty_status, build_status_frame
from hpcnb.display.markup import format_count
from hpcnb.errors import Error
from hpcnb.experiment.frame import get_run_ids, strip_status_columns
from hpcnb.experiment.setting_parsers import parse_settings
from hpcnb.service import requests
from hpcnb.service.replies import UpdatePlan

EXTRA_ACTION = "extra"


def _send_updates(
    selections: list[Selection], overrides: dict[str, Any], force: bool, dry_run: bool
) -> list[UpdatePlan]:
    updates = [
        requests.Update(selection.dest_dir, define_selection(selection), overrides, force, dry_run)
        for selection in selections
    ]
    if len(updates) > 1 and not dry_run:  # an error in any dest_dir must submit nothing
        for request in updates:
            transport.send_request(replace(request, dry_run=True))
    return [transport.send_request(request) for request in updates]


def _build_action_table(selection: Selection, plan: UpdatePlan) -> pd.DataFrame:
    assert selection.frame is not None
    run_ids = [*get_run_ids(selection.frame), *plan.extra_runs]
    names, _, seeds = (
        zip(*(run.rpartition("_") for run in run_ids), strict=True) if run_ids else [()] * 3
    )
    extra_count = len(plan.extra_runs)
    columns = {
        "name": pd.array(names, dtype=str),
        "seed": np.array(list(map(int, seeds)), dtype=np.int64),
        "action": [*plan.actions, *[EXTRA_ACTION] * extra_count],
        "reason": [*plan.reasons, *["it is in dest_dir, but not in the frame"] * extra_count],
        "core_hours": np.array([*plan.core_hours, *[0] * extra_count], dtype=float),
    }
    return pd.DataFrame(columns, index=pd.Index(run_ids, name="run", dtype=str))


def update_runs(
    experiment: pd.DataFrame, dry_run: bool = False, *, quiet: bool = False, **settings: Any
) -> pd.DataFrame:
    """Make the results match the frame, and return its status at once.

    New rows are submitted. Rows whose sources have changed run again, and so do their descendants
    in the frame; a backup that had the same sources is restored instead. Failures with unchanged
    sources are left to `resubmit`. Runs that `dest_dir` has and the frame lacks are printed, and
    are in `.attrs["extra_runs"]`.

    With `dry_run`, nothing changes, and the result has each run's `action` (submit, rerun,
    restore, none, or extra), its `reason`, and its `core_hours` as estimated from earlier attempts.
    """
    overrides = parse_settings(settings)
    selections = select_runs(strip_status_columns(experiment), overrides.get("dest_dir"))
    with locate_command_error(experiment):
        plans = _send_updates(selections, overrides, False, dry_run)
    for plan in () if quiet else plans:
        print_update_plan(plan, dry_run)
    if dry_run:
        return pd.concat(map(_build_action_table, selections, plans, strict=True))
    status = build_status_frame(selections, [plan.summary.table for plan in plans], False)
    if extra_runs := [*plan.extra_runs for plan in plans]:
        status.attrs["extra_runs"] = tuple(extra_runs)
    return status


def force_rerun(runs: Where, *, quiet: bool = False, **settings: Any) -> pd.DataFrame:
    """Run these runs again from the start, whatever their states, and return their status.

    An active run is stopped first, and each directory becomes a backup. Finished dependents
    become `stale`.
    """
    overrides = parse_settings(settings)
    selections = select_rows(runs, overrides.get("dest_dir"))
    if selections[0].frame is not None and selections[0].frame.empty:
        return build_empty_status(
            selections if isinstance(runs, pd.DataFrame) else select_runs(runs)
        )
    plans = _send_updates(selections, overrides, True, False)
    for plan in () if quiet else plans:
        print_summary(plan.summary)
    return build_status_frame(selections, [plan.summary.table for plan in plans])


def remove_runs(runs: Where, *, quiet: bool = False, dest_dir: DestDir = None) -> pd.DataFrame:
    """Take runs out of the experiment, and return the status of those that remain.

    An active run is stopped first. Each directory becomes a backup, which `update_runs` restores
    if the row returns. Finished children become `stale`.
    """
    selections, removed_count, tables = select_runs(runs, dest_dir), 0, []
    for selection in selections:
        request = requests.Remove(selection.dest_dir, selection.find_submitted_runs())
        result = transport.send_request(request)
        removed_count += result.changed_count
        tables.append(build_status_frame([Selection(selection.dest_dir)], [result.table]))
    if not quiet:
        print(f"Removed {format_count(removed_count, 'run')}; the directories are in .backups.")
    return pd.concat(tables)


def rename_runs(
    old_runs: Where, new_runs: pd.DataFrame, *, dest_dir: DestDir = None
) -> pd.DataFrame:
    """Declare that finished runs are these new rows, in order, and return the new rows' status.

    It is for a renamed condition, or a new axis whose old value was implicit. The directories are
    renamed, and nothing is computed. Include a child in both frames to keep its result too.
    """
    old_selections = select_rows(old_runs, dest_dir)
    if len(old_selections) > 1:
        raise Error("old_runs must all be in one dest_dir")
    [(path, old_frame, _)] = old_selections
    assert old_frame is not None
    old_ids, new_selection = get_run_ids(old_frame), Selection(path, strip_status_columns(new_runs))
    if len(old_ids) != len(new_runs):
        raise Error(f"old_runs has {len(old_ids):,} row(s), but new_runs has {len(new_runs):,}")
    if repeated_ids := [run for run, count in Counter(old_ids).items() if count > 1]:
        raise Error(f"the run {repeated_ids[0]} occurs twice in old_runs")
    table = transport.send_request(requests.Rename(path, old_ids, define_selection(new_selection)))
    return build_status_frame([new_selection], [table])
