"""For programs that run under hpcnb: save and load state, and detect when to stop.

    state = checkpoint.load(default={"step": 0})
    while state["step"] < 1000:
        work(state)
        if checkpoint.should_stop():
            checkpoint.stop(state)

Outside hpcnb the same program keeps its checkpoints in the working directory, and never stops
early.
"""

import hashlib
import os
import signal
import sys
import threading
import time
lazy from typing import Any, NoReturn

from hpcnb.errors import Error
from hpcnb.runs import layout
from hpcnb.system import files
lazy from hpcnb.experiment.data_pickles import pickle_data
lazy from hpcnb.experiment.pickling import load_data
lazy from hpcnb.runs import generator_states

__all__ = ["load", "save", "should_stop", "stop"]

_KIND = "state"
_DIGEST_BYTES = 32
_POLL_SECONDS = 0.1

_is_stop_requested = False
_has_generator_states = False  # whether this process's are at least as new as the checkpoint's
_last_poll_time: float | None = None


def _get_run_directory() -> str:
    return os.environ.get("HPCNB_RUN_DIR", ".")


def save(state: Any) -> None:
    """Store any picklable `state`. The previous checkpoint is kept until this one is complete."""
    global _has_generator_states
    data, _has_generator_states = pickle_data(state), True
    sys.stdout.flush()  # output from before a checkpoint must not be lost with the buffer
    previous_checkpoints = layout.list_checkpoints(_get_run_directory(), _KIND)
    path = layout.get_next_checkpoint_path(_get_run_directory(), _KIND)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if generator_states.is_function_run(_get_run_directory()):
        generator_states.save_generator_states(path)
    files.write_atomically(path, hashlib.sha256(data).digest() + data)
    files.sync_directory(os.path.dirname(path))
    for _, obsolete_path in previous_checkpoints[1:]:
        files.remove_if_exists(obsolete_path)
        files.remove_if_exists(generator_states.get_states_path(obsolete_path))


def load(default: Any = None) -> Any:
    """Return the state that was last saved, or `default` if none was.

    A corrupt checkpoint falls back to the previous one. If none can be loaded, this raises instead
    of silently starting again, and hpcnb retries the segment twice. In a function run, the first
    call also restores the global random generators to their states at that `save`.
    """
    global _has_generator_states
    run_directory, corrupt_paths = _get_run_directory(), list[str]()
    try:
        for _, path in layout.list_checkpoints(run_directory, _KIND):
            with open(path, "rb") as file:
                stored_digest = file.read(_DIGEST_BYTES)
                if hashlib.file_digest(file, "sha256").digest() != stored_digest:
                    corrupt_paths.append(path)
                    continue
                file.seek(_DIGEST_BYTES)
                state = load_data(file)
            if not _has_generator_states:
                _has_generator_states = True
                generator_states.restore_generator_states(path)
            for corrupt_path in corrupt_paths:
                print(f"hpcnb: {corrupt_path} is corrupt; using the one before", file=sys.stderr)
                files.remove_if_exists(corrupt_path)
            return state
        if corrupt_paths:
            raise Error(f"every checkpoint in {os.path.dirname(corrupt_paths[0])} is corrupt")
    except Exception:
        files.write_atomically(os.path.join(run_directory, layout.RESTORE_FAILED_FILE), b"")
        raise
    return default


def should_stop() -> bool:
    """Return whether it is time to save and stop. It is cheap enough for an inner loop.

    After the first call, SIGTERM (as on preemption) makes this true instead of ending the program.
    """
    global _is_stop_requested, _last_poll_time
    now = time.monotonic()
    if _last_poll_time is None:
        _install_signal_handlers()
    is_poll_due = _last_poll_time is None or now - _last_poll_time > _POLL_SECONDS
    if is_poll_due and not _is_stop_requested:
        _last_poll_time = now
        if os.path.exists(os.environ.get("HPCNB_STOP_FILE", "")):
            _is_stop_requested = True
    return _is_stop_requested


def stop(*state: Any) -> NoReturn:
    """Save `state`, if it is passed, and exit so that the run continues in a new allocation."""
    if state:
        save(*state)
    sys.exit(layout.CONTINUE_STATUS)


def _install_signal_handlers() -> None:
    # A process pool shuts its workers down with SIGTERM, so they must keep the default action.
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    is_main_thread = threading.current_thread() is threading.main_thread()
    if "HPCNB_STOP_FILE" not in os.environ or is_worker or not is_main_thread:
        return
    owner_pid = os.getpid()

    def request_stop(signal_number: int, _frame: object) -> None:
        global _is_stop_requested
        _is_stop_requested = True
        if os.getpid() != owner_pid:  # a forked child inherited the handler
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    for name in ("SIGTERM", os.environ.get("HPCNB_SIGNAL", "SIGTERM")):
        if signal.getsignal(signal.Signals[name]) == signal.SIG_DFL:
            signal.signal(signal.Signals[name], request_stop)
