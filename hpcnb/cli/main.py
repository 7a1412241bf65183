"""The `hpcnb` program: imports only the requested command's module, and reports errors."""

import argparse
import importlib
import os
import sys
import warnings

from hpcnb.errors import Error
lazy from hpcnb.cli.messages import reword_error

EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE

# Each command's module and summary. The module's `define_NAME_command(parser)` adds the arguments
# and returns the handler, which takes the parsed arguments and returns the exit status.
COMMANDS = {
    "submit": ("experiment", "submit a run list, skipping runs that are already submitted"),
    "debug-run": ("experiment", "execute one run in the foreground, in a temporary directory"),
    "status": ("experiment", "show the state of each run"),
    "progress": ("experiment", "count the runs of each name by state"),
    "wait": ("experiment", "block until the runs have ended"),
    "logs": ("experiment", "show the last lines of each run's log"),
    "collect": ("experiment", "join each run's table to its parameters, as CSV"),
    "cancel": ("experiment", "cancel runs and their dependents"),
    "resubmit": ("recovery", "list the unsuccessful runs, and with --submit resubmit them"),
    "update-runs": ("updating", "submit a run list's new runs, and rerun its stale ones"),
    "force-rerun": ("updating", "run the selected runs again, whatever their states"),
    "remove-runs": ("updating", "move runs to the backups, and out of the experiment"),
    "rename-runs": ("updating", "declare that finished runs are other rows of the run list"),
    "get-provenance": ("updating", "show the sources and software that each run was executed with"),
    "submit-search": ("search", "submit an Optuna search over a command's parameters"),
    "report-metric": ("search", "report an intermediate value from inside a trial"),
    "load-study": ("search", "show a search's trials, and the best one"),
    "accept": ("experiment", "mark unsuccessful runs as done"),
    "advance": ("experiment", "submit ready runs; for cron, where compute nodes cannot submit"),
    "add-dependency": ("experiment", "make a run that has not started depend on another"),
    "cleanup": ("recovery", "delete the scripts and scheduler logs of jobs that have ended"),
    "restore-backups": ("recovery", "rename backups to their original names, where unused"),
    "doctor": ("recovery", "check this site with one test job"),
    "task": ("task", "serve a task graph, or execute its tasks"),
    "telemetry": ("telemetry", "record and merge a job's resource usage on each node"),
    "simulate": ("simulate", "run the scheduler simulator on a trace"),
}


def build_parser(argv: list[str]) -> argparse.ArgumentParser:
    """Build a parser that lists all commands, with the arguments of only the one in `argv`."""
    parser = argparse.ArgumentParser(prog="hpcnb", description="Parameter sweeps on clusters.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command_parser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"hpcnb.cli.{module_name}")
            define_command = getattr(module, f"define_{name.replace('-', '_')}_command")
            handler = define_command(command_parser)
            command_parser.set_defaults(handler=handler, format_help=command_parser.format_help)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    arguments = build_parser(argv).parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"hpcnb: warning: {message}\n"
    try:
        return int(arguments.handler(arguments))
    except BrokenPipeError:
        # The reader has exited, as in `hpcnb status | head`. The final flush must not raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (Error, OSError) as error:
        print(f"hpcnb: {reword_error(str(error), arguments, COMMANDS)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
