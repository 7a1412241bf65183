"""`hpcnb task`: serve a task graph, run its tasks, or print its status."""

import math
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from hpcnb import tasks

type Handler = Callable[[Namespace], int]


def define_task_command(parser: ArgumentParser) -> Handler:
    """Add the actions of `hpcnb task` to `parser`, and return the command's handler."""
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(name: str, handler: Handler, summary: str) -> ArgumentParser:
        action_parser = subparsers.add_parser(name, help=summary, description=summary)
        action_parser.add_argument("directory", type=_parse_directory, help="the job's directory")
        action_parser.set_defaults(action=handler)
        return action_parser

    _add_server_options(add_action("serve", _run_server, "run the task server"))
    _add_engine_options(
        add_action("engine", _run_engine, "receive tasks and run their bundles as shell commands")
    )
    status_parser = add_action(
        "status", _print_status, "show a job's tasks, whether or not its server is running"
    )
    status_parser.add_argument(
        "--csv", action="store_true", help="print every task, not the counts"
    )
    return lambda arguments: int(arguments.action(arguments))


def _add_server_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: loopback only)"
    )
    parser.add_argument(
        "--port",
        dest="ports",
        type=_parse_ports,
        default=(),
        metavar="PORT[-LAST]",
        help="a port or a port range (default: that of the previous start, or any free port)",
    )
    parser.add_argument("--until-done", action="store_true", help="stop when every task has ended")
    parser.add_argument(
        "--idle",
        dest="idle_timeout",
        type=_parse_seconds,
        metavar="SECONDS",
        help="stop when nothing has run or changed for this long",
    )
    parser.add_argument(
        "--keep-running",
        action="store_true",
        help="do not requeue the running tasks that have no lease",
    )
    parser.add_argument(
        "--attached", action="store_true", help="stop when stdin is closed or receives input"
    )
    parser.add_argument("--verbose", action="store_true", help="write every change to server.log")


def _add_engine_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--command", help="run this with each bundle as its last argument, not the bundle itself"
    )
    parser.add_argument("--name", help="the engine's name in status (default: HOST:PID)")
    defaults = tasks.EngineOptions()
    for flag, field_name, description in (
        ("--lease", "lease_seconds", "the delay before a task is requeued if this engine dies"),
        ("--idle", "idle_timeout", "stop when no engine has run a task for this long"),
        ("--patience", "retry_timeout", "how long to retry an unreachable server"),
    ):
        parser.add_argument(
            flag,
            dest=field_name,
            type=_parse_seconds,
            default=getattr(defaults, field_name),
            metavar="SECONDS",
            help=f"{description} (default: %(default)s)",
        )


def _run_server(arguments: Namespace) -> int:
    options = _build_options(tasks.ServerOptions, arguments)
    reason = tasks.run_server(arguments.directory, options, _print_address)
    print(f"stopped: {reason}", file=sys.stderr)
    return 0


def _print_address(host: str, ports: list[int]) -> None:
    port_range = str(ports[0]) if len(ports) == 1 else f"{ports[0]}-{ports[-1]}"
    print(f"listening on {host} {port_range}", flush=True)


def _run_engine(arguments: Namespace) -> int:
    # `SystemExit` lets the engine requeue its task.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
    options = _build_options(tasks.EngineOptions, arguments)
    reason = tasks.TaskEngine(arguments.directory, options).run_tasks()
    print(f"stopped: {reason}", file=sys.stderr)
    return 0


def _print_status(arguments: Namespace) -> int:
    frame = tasks.status(arguments.directory)
    if arguments.csv:
        parents = [" ".join(map(str, parent_ids)) for parent_ids in frame["parents"]]
        frame.assign(parents=parents).to_csv(sys.stdout)
    else:
        for state in tasks.STATES:
            print(f"{state:<10}{(frame['state'] == state).sum():>9}")
    return 0


def _build_options(options_class: Any, arguments: Namespace) -> Any:
    values = {field.name: getattr(arguments, field.name) for field in fields(options_class)}
    return options_class(**values)


def _parse_directory(text: str) -> Path:
    return Path(tasks.make_absolute_path(text))


def _parse_ports(text: str) -> range:
    bounds = text.split("-", 1)
    if all(bound.isdecimal() for bound in bounds):
        first_port, last_port = int(bounds[0]), int(bounds[-1])
        if 0 < first_port <= last_port < 65536 or first_port == last_port == 0:
            return range(first_port, last_port + 1)
    raise ArgumentTypeError(f"{text!r} is not a port or a range, such as 51717-51719")


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds
