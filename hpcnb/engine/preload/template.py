"""The program of a template: it loads what the engine asks for, and forks each slot."""

import gc
import importlib
import os
import signal
import socket
import sys

from hpcnb.engine import function_process
from hpcnb.engine.preload import messages
from hpcnb.engine.preload.fork_safety import load_and_check
from hpcnb.engine.preload.worker import serve_slot
from hpcnb.engine.shared_objects import preload_shared_object


def _load_objects(request: messages.Preload) -> None:
    function_process.adopt_import_path(request.function_path)
    if request.loads_function:
        function_process.load_function(request.function_path)
    for name in request.module_names.split():
        importlib.import_module(name)
    for path in request.shared_paths:
        preload_shared_object(path)


def run_template() -> int:
    """Return an exit status, in the template and in each process that it forks."""
    channel = messages.open_control_socket()
    # A scheduler signals every process of a job, and a run may need time to save its state.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    function_process.prepare_interpreter()
    messages.send_message(channel, messages.PreloadResult())
    while True:
        request, descriptors = messages.receive_message(channel)
        if isinstance(request, messages.Preload):
            problem = load_and_check(lambda: _load_objects(request))  # noqa: B023
            messages.send_message(channel, messages.PreloadResult(problem))
            if problem:
                os._exit(0)
        elif isinstance(request, messages.StartSlot):
            gc.freeze()  # a collection in a worker would otherwise copy each shared page
            if not os.fork():
                channel.close()
                return serve_slot(socket.socket(fileno=descriptors[0]), request.arguments_loader)
            os.close(descriptors[0])
            os.waitpid(-1, os.WNOHANG)
        else:
            os._exit(0)


if __name__ == "__main__":
    sys.exit(run_template())
