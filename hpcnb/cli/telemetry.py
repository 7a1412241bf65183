"""`hpcnb telemetry`: the shell functions, one node's logger, the merge and a report."""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy from hpcnb.system.units import parse_duration
lazy from hpcnb.telemetry import (
    TelemetryError,
    TelemetryWarning,
    encode_indented_json,
    load,
    parse_size,
    print_warning,
    render_shell_functions,
    run_logger,
    start_shell_recording,
    stop_shell_recording,
    write_merged_summary,
)

type Handler = Callable[[argparse.Namespace], int]
type OptionTable = dict[str, dict[str, Any]]  # the keywords of `add_argument`, by logger option


def parse_walltime(text: str) -> int:
    """Return the whole seconds in a duration such as `04:00:00` or `90`."""
    return int(parse_duration(text, bare_unit_seconds=1))


_RECORDING_OPTIONS: OptionTable = {
    "output": {"help": "a directory, or a file name with {host}, {jobid} and {user}"},
    "interval": {"type": float, "help": "seconds between samples (0.5)"},
    "gpu_interval": {"type": float, "help": "seconds between calls of nvidia-smi (5)"},
    "summary_every": {
        "type": float,
        "help": "maximum seconds between partial summaries (30); 0 disables them",
    },
    "tree_pid": {"type": int, "help": "the root of the job's process tree"},
    "mark": {"metavar": "NAME=VALUE", "help": "also count processes that have this variable"},
    "procs_from": {
        "choices": ("auto", "tree"),
        "help": "`tree` excludes the other processes of the scheduler's job",
    },
}
_LOGGER_OPTIONS: OptionTable = {
    **_RECORDING_OPTIONS,
    "hostname": {"help": "the name of this node"},
    "node_rank": {"type": int, "help": "the index of this node in the job, from 0"},
    "num_nodes": {"type": int, "help": "the number of recorded nodes"},
    "cgroup": {"help": "the directory of the job's cgroup, if it is not named for the job"},
    "exit_status_file": {"help": "stop when this file exists, and record the status in it"},
    "booked_walltime": {"type": parse_walltime, "help": "the time limit, such as 04:00:00"},
    "booked_mem": {"type": parse_size, "help": "the memory of all nodes, such as 16GB"},
    "booked_cpus": {"type": int, "help": "the number of CPUs on this node"},
    **{
        name: {"help": "overrides the scheduler's value"}
        for name in ("user_id", "job_id", "queue", "job_name", "project")
    },
}


def define_telemetry_command(parser: argparse.ArgumentParser) -> Handler:
    """Add the subcommands to `parser`, and return the function that runs the selected one."""
    subparsers = parser.add_subparsers(required=True, metavar="VERB")

    def add_subcommand(name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(subcommand_handler=handler)
        return subparser

    add_subcommand(
        "shell",
        _print_shell_functions,
        'print telemetry_start and telemetry_stop, for: eval "$(hpcnb telemetry shell)"',
    )

    subparser = add_subcommand(
        "report", _print_report, "print a job's usage and the recommended next request"
    )
    _add_job_arguments(subparser)
    subparser.add_argument("--chart", metavar="FILE", help="also save the charts as an image")

    subparser = add_subcommand(
        "merge", _merge_summaries, "merge the nodes' summaries, and print the result"
    )
    _add_job_arguments(subparser)
    subparser.add_argument("--expect-nodes", metavar="A,B", help="overrides the manifest's nodes")

    subparser = add_subcommand("log", _record_node, "record only this node, until stopped")
    _add_options(subparser, _LOGGER_OPTIONS)

    subparser = add_subcommand(
        "start", _start_loggers, "start a logger on each node (called by telemetry_start)"
    )
    _add_options(subparser, _RECORDING_OPTIONS)
    subparser.add_argument("--single-node", action="store_true", help="measure this node only")
    subparser.add_argument("--no-merge", action="store_true", help="do not merge the summaries")
    subparser.add_argument("--telemetry-bin", help="the path of the hpcnb program on every node")

    subparser = add_subcommand(
        "stop", _stop_loggers, "stop the loggers and merge (called by telemetry_stop)"
    )
    subparser.add_argument("recording", help="the output of `start`")
    subparser.add_argument("status", nargs="?", type=int, help="the job's exit status")
    return lambda arguments: int(arguments.subcommand_handler(arguments))


def _add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path)
    parser.add_argument("job_id", nargs="?", help="required if the directory has several jobs")


def _add_options(parser: argparse.ArgumentParser, options: OptionTable) -> None:
    for name, keywords in options.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **keywords)


def _get_overrides(arguments: argparse.Namespace, options: OptionTable) -> dict[str, Any]:
    return {name: value for name in options if (value := getattr(arguments, name)) is not None}


def _print_shell_functions(_: argparse.Namespace) -> int:
    print(render_shell_functions())
    return 0


def _record_node(arguments: argparse.Namespace) -> int:
    run_logger(_get_overrides(arguments, _LOGGER_OPTIONS))
    return 0


def _start_loggers(arguments: argparse.Namespace) -> int:
    encoded_state = start_shell_recording(
        _get_overrides(arguments, _RECORDING_OPTIONS),
        single_node=arguments.single_node,
        should_merge=not arguments.no_merge,
        program=arguments.telemetry_bin,
    )
    print(encoded_state)
    return 0


def _stop_loggers(arguments: argparse.Namespace) -> int:
    stop_shell_recording(arguments.recording, arguments.status)
    return 0


def _merge_summaries(arguments: argparse.Namespace) -> int:
    merged = write_merged_summary(
        arguments.directory, arguments.job_id, arguments.expect_nodes, print_warning
    )
    sys.stdout.write(encode_indented_json(merged).decode())
    return 0


def _print_report(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings(action="ignore", category=TelemetryWarning):
        job = load(arguments.directory, arguments.job_id)  # the report includes the warnings
    print(job)
    if arguments.chart:
        try:
            job.chart().savefig(arguments.chart, dpi=110, facecolor="white")
        except ValueError as error:
            raise TelemetryError(f"{arguments.chart}: {error}") from None
    return 0
