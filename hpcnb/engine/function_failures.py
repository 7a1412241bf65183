"""The reason of a function run that raised an exception."""

import os
import re
import traceback

from hpcnb.errors import Error
from hpcnb.runs.layout import FAILED_STEPS_FILE
from hpcnb.runs.outcome import VERBATIM_PREFIX

_MAX_MESSAGE_LENGTH = 300


def _find_project_file(error: BaseException, run_directory: str, project_directory: str) -> str:
    """Return the relative path that `error` is about, if only the project's directory has it."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, FileNotFoundError):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, FileNotFoundError) or not project_directory:
        return ""
    message = str(cause)  # NumPy, h5py and pandas may give the path only there
    words = [message.removesuffix(" not found."), *re.findall(r"[^\s'\",:]*[^\s'\",:.]", message)]
    for word in words if cause.filename is None else [os.fsdecode(cause.filename)]:
        path = word.removeprefix(f"{run_directory}/")
        if os.path.exists(os.path.join(project_directory, path)) and not os.path.exists(path):
            return path
    return ""


def format_hint(error: BaseException, run_directory: str, project_directory: str) -> str:
    """Return why a function that works in the notebook may have raised `error`, or ""."""
    if path := _find_project_file(error, run_directory, project_directory):
        return (
            f"{path} is in {project_directory}, but a run has its own working directory: "
            "put the file in config_dir, or use an absolute path"
        )
    if isinstance(error, AttributeError) and "module '__main__'" in str(error):
        return "a run has only the notebook's names that its function uses, so name it there"
    return ""


def report_failure(
    error: BaseException, run_directory: str, project_directory: str, exit_status: int = 1
) -> int:
    """Print the traceback, without hpcnb's outer frames. Record and return `exit_status`."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    traceback.print_exception(error.with_traceback(frames))
    message = str(error) if type(error) is Error else f"{type(error).__name__}: {error}"
    reason = message[:_MAX_MESSAGE_LENGTH]
    if hint := format_hint(error, run_directory, project_directory):
        reason += f"; {hint}"
    line = " ".join(reason.replace("\0", " ").split())
    with open(os.path.join(run_directory, FAILED_STEPS_FILE), "a", errors="replace") as file:
        file.write(f"{exit_status} {VERBATIM_PREFIX}{line}\0")
    return exit_status
