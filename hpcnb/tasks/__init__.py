"""Task graphs, and a server for engines in any language."""

# The names outside `__all__` are exported for the command line, and are not a stable interface.
lazy from hpcnb.tasks.client import Client, Task, connect
lazy from hpcnb.tasks.command_syntax import COMMAND_SYNTAX as COMMAND_SYNTAX
lazy from hpcnb.tasks.engine import EngineOptions as EngineOptions
lazy from hpcnb.tasks.engine import TaskEngine as TaskEngine
lazy from hpcnb.tasks.errors import TaskError, Unreachable
lazy from hpcnb.tasks.launch import Server, serve
lazy from hpcnb.tasks.server import ServerOptions as ServerOptions
lazy from hpcnb.tasks.server import run_server as run_server
lazy from hpcnb.tasks.status_query import status
lazy from hpcnb.tasks.table import STATES as STATES
lazy from hpcnb.tasks.text_client import send_text_command as send_text_command
lazy from hpcnb.tasks.transport import make_absolute_path as make_absolute_path

__all__ = ["Client", "Server", "Task", "TaskError", "Unreachable", "connect", "serve", "status"]
