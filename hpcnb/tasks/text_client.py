"""The client behind `hpcnb-task`, which sends a command as strings and does not import protobuf."""

import os

from hpcnb.tasks import transport, wire
from hpcnb.tasks.command_syntax import parse_command
from hpcnb.tasks.errors import TaskError

# Field numbers in tasks.proto.
_REQUEST_CLIENT, _REQUEST_WORDS = 2, 4
_REPLY_ERROR, _REPLY_OUTPUT = 2, 3


def send_text_command(host: str, port: str, command_line: list[str]) -> str:
    """Execute one `hpcnb-task` command on the server, and return the text to print."""
    parse_command(command_line)  # a syntax error is reported without waiting for a server
    server_transport = transport.Transport(_select_resolver(host, port))
    request = wire.encode_strings(
        (_REQUEST_CLIENT, transport.generate_client_id()),
        *((_REQUEST_WORDS, argument) for argument in command_line),
    )
    reply = wire.decode_strings(server_transport.send_request(request))
    server_transport.close_connection()
    if _REPLY_ERROR in reply:
        raise TaskError(reply[_REPLY_ERROR])
    return reply[_REPLY_OUTPUT]


def _select_resolver(host: str, port: str) -> transport.Resolver:
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise TaskError(f"PORT must be a number from 1 to 65535, not {port!r}")
    # `hpcnb task engine` exports the directory, which locates the server even after it moves.
    directory = os.environ.get("HPCNB_TASK_DIR")
    exported_address = os.environ.get("HPCNB_TASK_HOST"), os.environ.get("HPCNB_TASK_PORT")
    if directory and (host, port) == exported_address:
        return lambda: transport.resolve_directory(directory)
    return lambda: transport.resolve_address(host, int(port))
