"""A real Jupyter kernel, with a record of every message that a browser would receive from it."""

import contextlib
import json
import queue
import sys
import tempfile
import time

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


class Kernel:
    def __init__(self, client):
        self.client = client
        self.messages = []

    def start_cell(self, code, cell_id=None):
        """Send an execution request without waiting, and return its id."""
        content = {"code": code, "silent": False, "allow_stdin": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(request)
        return request["msg_id"]

    def run_cell(self, code, cell_id=None):
        """Execute a cell, and return the messages that it caused."""
        first_index = len(self.messages)
        request_id = self.start_cell(code, cell_id)

        def is_reply(message):
            return message["parent_header"].get("msg_id") == request_id

        self.receive_until(
            lambda message: (
                is_reply(message) and message["content"].get("execution_state") == "idle"
            )
        )
        replies = list(filter(is_reply, self.messages[first_index:]))
        if errors := filter_messages(replies, "error"):
            raise AssertionError("\n".join(errors[0]["content"]["traceback"]))
        return replies

    def capture_output(self, code):
        """Execute a cell, and return the text that it printed."""
        streams = filter_messages(self.run_cell(code), "stream")
        return "".join(message["content"]["text"] for message in streams).strip()

    def receive_until(self, predicate, timeout_seconds=120):
        """Receive messages until one satisfies `predicate`, and return it."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            message = self.client.get_iopub_msg(timeout=max(deadline - time.monotonic(), 0))
            self.messages.append(message | {"arrival_time": time.monotonic()})
            if predicate(message):
                return message

    def receive_messages(self, duration_seconds):
        """Append to `messages` all that arrive within `duration_seconds`."""
        with contextlib.suppress(queue.Empty):
            self.receive_until(lambda _: False, duration_seconds)


def filter_messages(messages, *message_types):
    return [message for message in messages if message["msg_type"] in message_types]


def count_message_bytes(message):
    parts = [message[key] for key in ("header", "parent_header", "metadata", "content")]
    text = json.dumps(parts, default=str, ensure_ascii=False)
    return len(text.encode()) + sum(map(len, message["buffers"]))


@contextlib.contextmanager
def start_kernel(working_directory, **options):
    class CurrentPythonKernelManager(KernelManager):
        kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )

    # With TCP, another process can take a port before the kernel binds it. The socket path is
    # absolute, since the kernel's working directory may differ from this process's.
    with tempfile.TemporaryDirectory() as socket_directory:
        manager = CurrentPythonKernelManager(transport="ipc", ip=f"{socket_directory}/kernel")
        manager.start_kernel(cwd=working_directory, **options)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(120)
            yield Kernel(client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
