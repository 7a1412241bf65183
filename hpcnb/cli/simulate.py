"""`hpcnb simulate`, which accepts the flags of Cook's simulator."""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

lazy import pandas as pd

from hpcnb import sim
from hpcnb.errors import Error

MAX_LISTED_JOBS = 20


def define_simulate_command(parser: argparse.ArgumentParser) -> Callable[[argparse.Namespace], int]:
    """Add the command's arguments to `parser`, and return its handler."""

    def exit_with_usage(message: str) -> NoReturn:
        # Cook's exit status for a usage error is 1; argparse's is 2.
        parser.exit(1, f"{parser.format_usage()}{parser.prog}: {message}\n")

    parser.error = exit_with_usage  # type: ignore[method-assign]
    parser.add_argument(
        "--trace-file", required=True, help="the jobs: Cook's JSON, SWF, sacct output or CSV"
    )
    parser.add_argument("--host-file", required=True, help="the hosts, as Cook's JSON")
    parser.add_argument(
        "--out-trace-file", required=True, help="the output CSV file, with one row per task"
    )
    parser.add_argument("--config-file", help="the scheduler's settings, as EDN")
    parser.add_argument(
        "--cycle-step-ms",
        type=int,
        help="the interval between scheduling cycles, which overrides the config file's; "
        "if neither sets it, the policy schedules on every event",
    )
    parser.add_argument(
        "--policy", default="fairshare", choices=("fairshare", "fifo", "easy", "easy-sjbf")
    )
    parser.add_argument(
        "--no-drain",
        action="store_true",
        help="stop one cycle after the last submission, as Cook does",
    )
    parser.add_argument("--scorecard", action="store_true", help="print the score card")
    return _run_simulation


def _run_simulation(arguments: argparse.Namespace) -> int:
    output_path = Path(arguments.out_trace_file)
    if not output_path.parent.is_dir():
        raise Error(f"--out-trace-file: directory {output_path.parent} does not exist")
    input_paths = arguments.trace_file, arguments.host_file, arguments.config_file
    if output_path.resolve() in [Path(path).resolve() for path in input_paths if path]:
        raise Error(f"--out-trace-file would overwrite the input {output_path}")
    overrides = {}
    if arguments.cycle_step_ms is not None:
        overrides["cycle_step_ms"] = arguments.cycle_step_ms
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: _print_diagnostic(str(message))
        result = sim.simulate(*input_paths, arguments.policy, not arguments.no_drain, **overrides)
    result.to_csv(output_path)

    _print_diagnostic(f"wrote {len(result.tasks):,} tasks to {output_path}")
    _print_unfinished_jobs(result.unfinished)
    if arguments.scorecard:
        print(result.scorecard().to_string(float_format="{:.10g}".format))
    return 0


def _print_unfinished_jobs(unfinished: pd.DataFrame) -> None:
    for reason, jobs in unfinished.groupby("reason"):
        for has_attempts, rows in jobs.groupby(jobs["attempts"].gt(0)):
            job_ids = " ".join(map(str, rows["job_id"][:MAX_LISTED_JOBS]))
            if len(rows) > MAX_LISTED_JOBS:
                job_ids += " ..."
            state = "not finished" if has_attempts else "never ran"
            _print_diagnostic(f"{len(rows):,} {state} ({reason}): {job_ids}")


def _print_diagnostic(message: str) -> None:
    print(f"hpcnb: {message}", file=sys.stderr)
