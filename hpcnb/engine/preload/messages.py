"""The messages between an engine, its templates and their workers."""

import array
import os
import socket
import struct
from collections.abc import Sequence

import msgspec

CONTROL_DESCRIPTOR = 198  # a template's end of its socket
MAX_MESSAGE_BYTES = 2**17
TIME_FORMAT = struct.Struct("d")  # of `time.monotonic()`
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(2 * array.array("i").itemsize)


_RECEIVE_FLAGS = getattr(socket, "MSG_CMSG_CLOEXEC", 0)  # only Linux has it, and uses templates


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Preload(_Message):
    """Asks a template to load all this. The reply is a `PreloadResult`."""

    function_path: str
    loads_function: bool = False
    module_names: str = ""  # separated by spaces
    shared_paths: list[str] = []


class PreloadResult(_Message):
    problem: str = ""  # why it is unsafe to fork the template, which then exits


class StartSlot(_Message):
    """Asks a template for a process that forks one worker after another. It carries a socket."""

    arguments_loader: str  # MODULE:FUNCTION, which returns further arguments for a run, or ""


class WorkerStarted(_Message):
    pid: int


class StartRuns(_Message):
    """It carries the descriptor for the output and, for a chunk, one that has its tokens."""

    pid: int  # any other worker ignores it, since the one that it was meant for has died
    run_variables: list[dict[str, str]]  # they include each run's directory and process tag
    cpu_ids: tuple[int, ...]
    is_reusable: bool
    reports_imports: bool
    separator: bytes = b""  # precedes the output of each run but the first, with a TIME_FORMAT


class ImportReport(_Message):
    module_names: str | None  # None if importing them earlier could change the function's behaviour


class RunEnded(_Message):
    """The last function has returned, left no process, and its worker waits for more runs."""


class WorkerExited(_Message):
    exit_code: int  # -N for signal N
    resource_usage: tuple[float | int, ...]


type Message = (
    Preload
    | PreloadResult
    | StartSlot
    | WorkerStarted
    | StartRuns
    | ImportReport
    | RunEnded
    | WorkerExited
)

encode_message = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(Message).decode


def create_socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send_message(channel: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    if descriptors:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        channel.sendmsg((encode_message(message),), (rights,))
    else:
        channel.send(encode_message(message))


def receive_message(channel: socket.socket) -> tuple[Message | None, Sequence[int]]:
    """Return a message, or None if the peer has exited, and its descriptors."""
    try:
        data, rights, _, _ = channel.recvmsg(MAX_MESSAGE_BYTES, _DESCRIPTOR_SPACE, _RECEIVE_FLAGS)
    except ConnectionResetError:
        return None, ()
    return _decode_message(data) if data else None, array.array("i", rights[0][2]) if rights else ()


def open_control_socket() -> socket.socket:
    os.set_inheritable(CONTROL_DESCRIPTOR, False)
    return socket.socket(fileno=CONTROL_DESCRIPTOR)
