"""What `submit`, `resubmit` and `update_runs` print."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from hpcnb.display.markup import format_count
from hpcnb.errors import CommandError, RunlistError
from hpcnb.service.replies import PlanSummary, UpdatePlan
lazy from hpcnb.experiment.runlist_expansion import COMMAND_LINES_ATTRIBUTE

_MAX_LISTED_RUNS = 10
_CHECKPOINT_DESCRIPTIONS = {
    "signal": "cooperative (save, then exit 85), asked for by a signal",
    "dmtcp": "transparent, through DMTCP",
}


@contextlib.contextmanager
def locate_command_error(experiment: pd.DataFrame) -> Iterator[None]:
    """Add the run list's line to a `CommandError`."""
    try:
        yield
    except CommandError as error:
        if line_number := experiment.attrs.get(COMMAND_LINES_ATTRIBUTE, {}).get(error.command):
            raise RunlistError(str(error), line_number) from None
        raise


def _format_plan(summary: PlanSummary, verb: str) -> str:
    runs, backends = format_count(summary.submitted_count, "run"), " and ".join(summary.backends)
    nodes = (
        f", on up to {summary.max_node_count:,} nodes each" if summary.max_node_count > 1 else ""
    )
    text = f"{verb} {runs} to {backends}{nodes}."
    if byte_count := summary.config_bytes:
        exponent = min((byte_count.bit_length() - 1) // 10, 4)
        size = f"{byte_count / 1024**exponent:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[exponent]}"
        text += f" Their config files come to {size} to copy."
    if descriptions := list(
        filter(None, map(_CHECKPOINT_DESCRIPTIONS.get, summary.checkpoint_modes))
    ):
        text += f"\nCheckpoints are {'; and '.join(descriptions)}."
    return text


def print_summary(summary: PlanSummary, skipped_count: int = 0) -> None:
    """`skipped_count` is the number of requested rows that were already submitted."""
    if summary.submitted_count:
        print(_format_plan(summary, "Submitted"))
    if summary.imported_count:
        runs = format_count(summary.imported_count, "run")
        print(f"{runs} had ended before, and will not run again.")
    if skipped_count:
        runs = format_count(skipped_count, "run")
        print(f"{runs} had been submitted before, and will not be again.")
    if problem := summary.table.problem:
        print(f"The scheduler can't be reached ({problem}); `wait` or `advance` will go on.")
    for notice in summary.notices:
        print(f"Note: {notice}")


def print_preview(summary: PlanSummary) -> None:
    """Print a plan's job scripts and some run scripts, as they would be written."""
    if not (summary.submitted_count and (preview := summary.preview)):
        print("Nothing would be submitted.")
        return
    for script in preview.job_scripts:
        print(script)
    if preview.omitted_array_count:
        print(f"# … and {preview.omitted_array_count:,} more arrays like those\n")
    for run, script in preview.run_script_by_run.items():
        print(f"# {run}/command.sh ends with:\n{script}")
    print(_format_plan(summary, "Would submit"))


def _format_cost(core_hours: list[float | None]) -> str:
    parts = []
    if total := sum(filter(None, core_hours)):
        parts.append(f"about {total:{',.3g' if total < 1000 else ',.0f'}} core-hours")
    if unknown_count := core_hours.count(None):
        runs = format_count(unknown_count, "run")
        parts.append(f"{runs} with no earlier attempt to estimate from")
    return f": {', and '.join(parts)}" if parts else ""


def _format_actions(plan: UpdatePlan, dry_run: bool) -> str:
    counts = Counter(plan.actions)
    text = ", ".join(
        f"{planned_verb if dry_run else past_verb} {format_count(counts[action], noun)}"
        for action, noun, planned_verb, past_verb in (
            ("submit", "new run", "submit", "submitted"),
            ("rerun", "run", "rerun", "resubmitted"),
            ("restore", "result", "restore", "restored"),
        )
        if counts[action]
    )
    if not text:
        return f"Nothing has changed, so nothing {'would be' if dry_run else 'was'} submitted."
    if dry_run:
        return f"Would {text}{_format_cost(plan.core_hours)}."
    return f"{text[0].upper()}{text[1:]}."


def print_update_plan(plan: UpdatePlan, dry_run: bool) -> None:
    print(_format_actions(plan, dry_run))
    print_summary(replace(plan.summary, submitted_count=0, imported_count=0))
    unchanged_failure_count = sum(
        action == "none" and bool(reason)
        for action, reason in zip(plan.actions, plan.reasons, strict=True)
    )
    if unchanged_failure_count:
        runs = format_count(unchanged_failure_count, "run")
        print(f"{runs} not done and unchanged: see `status`, and `resubmit`.")
    if extra_runs := plan.extra_runs:
        names = ", ".join(extra_runs[:_MAX_LISTED_RUNS])
        if len(extra_runs) > _MAX_LISTED_RUNS:
            names += ", …"
        print(
            f"dest_dir has {format_count(len(extra_runs), 'run')} that the frame lacks: {names}. "
            "A glob such as ../NAME_* still reads them, until you call remove_runs."
        )
