"""The reply that describes a plan."""

import math
import os
import sys
from collections import Counter, defaultdict

from msgspec.structs import replace

from hpcnb.backends import load_backend
from hpcnb.control.executor import StepReport
from hpcnb.control.job_description import describe_engine_job
from hpcnb.control.pack_sizes import compute_pack_size, get_pack_key
from hpcnb.control.strategies import get_strategy
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.experiment.shell import find_variable_names
from hpcnb.ledger.records import Site
from hpcnb.ledger.store import Ledger
from hpcnb.runs.variables import RunVariables, render_exports
from hpcnb.service.planning import PlanDraft
from hpcnb.service.replies import PlanSummary, ScriptPreview
from hpcnb.service.run_table import build_run_table
from hpcnb.service.settings_resolution import ResolvedRun, build_sample_submission

_MAX_PREVIEWED_SCRIPTS = 3


def summarize_plan(
    ledger: Ledger,
    draft: PlanDraft,
    report: StepReport,
    is_preview: bool = False,
    has_new_verdicts: bool = False,
) -> PlanSummary:
    runs = draft.runs
    if draft.finished_runs:
        runs = [run for run in runs if run.definition.run not in draft.finished_runs]
    all_settings = [group.settings for group in {id(run.group): run.group for run in runs}.values()]
    return PlanSummary(
        build_run_table(ledger, report),
        submitted_count=len(runs),
        imported_count=len(draft.finished_runs),
        has_new_verdicts=has_new_verdicts,
        backends=sorted({settings.allocation.backend for settings in all_settings}),
        config_bytes=sum(run.snapshot.byte_count for run in runs if run.snapshot),
        checkpoint_modes=sorted({settings.execution.checkpoint for settings in all_settings}),
        max_node_count=max((settings.allocation.nodes for settings in all_settings), default=1),
        notices=list(filter(None, ledger.state.notices.values())),
        preview=_preview_scripts(ledger.dest_dir, runs) if is_preview else None,
    )


def _preview_scripts(dest_dir: str, runs: list[ResolvedRun]) -> ScriptPreview:
    run_counts = defaultdict[tuple[AllocationSettings, Site], Counter[AllocationSettings]](Counter)
    examples: dict[tuple[AllocationSettings, Site], ResolvedRun] = {}
    example_by_command: dict[str, ResolvedRun] = {}
    for run in runs:
        settings = run.group.settings
        allocation = get_strategy(settings.allocation.backend).get_job_allocation(settings)
        key = get_pack_key(allocation), run.group.site
        run_counts[key][allocation] += 1
        examples.setdefault(key, run)
        if not run.definition.function and len(example_by_command) < _MAX_PREVIEWED_SCRIPTS:
            example_by_command.setdefault(run.definition.command, run)
    job_scripts, omitted_array_count = [], 0
    for (allocation, site), counts_by_size in run_counts.items():
        example, run_count = examples[allocation, site], counts_by_size.total()
        uses_pool = get_strategy(allocation.backend).uses_pool(allocation)
        job_count = min(run_count, allocation.pack or 1) if uses_pool else run_count
        backend = load_backend(allocation.backend, os.environ, allocation.scheduler_bin)
        for offset in range(0, job_count, site.largest_array)[:_MAX_PREVIEWED_SCRIPTS]:
            array_size = min(site.largest_array, job_count - offset)
            submission = build_sample_submission(example.group.settings, array_size)
            submission = replace(submission, pack_size=compute_pack_size(counts_by_size))
            description = describe_engine_job(
                dest_dir,
                submission,
                example.definition.name,
                allocation,
                sys.executable,
                os.environ,
            )
            job_scripts.append(backend.script(description))
        array_count = math.ceil(job_count / site.largest_array)
        omitted_array_count += max(array_count - _MAX_PREVIEWED_SCRIPTS, 0)
    run_scripts = {
        run.definition.run: _render_script_body(run) for run in example_by_command.values()
    }
    return ScriptPreview(job_scripts, omitted_array_count, run_scripts)


def _render_script_body(run: ResolvedRun) -> str:
    """Return the script as the user wrote it. Its checks would only obscure the preview."""
    command, setup = run.definition.command, run.group.stored_settings.setup
    text = "".join(f"{part}\n" for part in (setup, command) if part)
    variables = RunVariables(run.definition, run.group, command)
    return render_exports(variables, frozenset(find_variable_names(text)), is_preview=True) + text
