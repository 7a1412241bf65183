"""The errors of the task server and its clients."""

from hpcnb.errors import Error


class TaskError(Error):
    """The task server rejected a command, or cannot start or continue."""


class Unreachable(TaskError):
    """No task server responded before the timeout."""


class JobEndedError(Unreachable):
    """The task server stopped because no work remained, so clients must not wait for a restart."""
