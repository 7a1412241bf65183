"""The `hpcnb-task` program: one command to a task server, for engines in any language.

Engines call it several times for each task, so it imports as few modules as possible.
"""

import sys

from hpcnb.tasks import COMMAND_SYNTAX, TaskError, send_text_command

USAGE = "usage: hpcnb-task HOST PORT COMMAND [ARGUMENT ...]\n\ncommands:" + "".join(
    f"\n  {name} {parameters}" for name, parameters in COMMAND_SYNTAX.items()
)


def main(argv: list[str] | None = None) -> int:
    """Run `hpcnb-task` with `argv`, by default the process's, and return the exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    if arguments in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if len(arguments) < 3:
        print(USAGE, file=sys.stderr)
        return 1
    host, port, *command_line = arguments
    try:
        sys.stdout.buffer.write(send_text_command(host, port, command_line).encode())
    except TaskError as error:
        print(f"hpcnb-task: {error}", file=sys.stderr)
        return 1
    except UnicodeEncodeError as error:
        print(f"hpcnb-task: {error.object!r} is not UTF-8", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
