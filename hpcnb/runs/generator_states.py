"""The global random generators' states, which a function run carries between its segments.

They are not in the checkpoint's own file, whose digest shows whether the run makes progress.
"""

import os
import pickle

from hpcnb.experiment.random_generators import get_generator_states, set_generator_states
from hpcnb.runs import layout
from hpcnb.system import files


def get_states_path(checkpoint_path: str) -> str:
    return f"{checkpoint_path}-random"


def save_generator_states(checkpoint_path: str) -> None:
    os.makedirs(os.path.dirname(checkpoint_path), exist_ok=True)
    files.write_atomically(get_states_path(checkpoint_path), pickle.dumps(get_generator_states()))


def restore_generator_states(checkpoint_path: str) -> None:
    """Do nothing if no states were saved with that checkpoint."""
    if os.path.exists(path := get_states_path(checkpoint_path)):
        set_generator_states(pickle.loads(files.read_bytes(path)))


def is_function_run(run_directory: str) -> bool:
    call_path = os.path.join(run_directory, layout.CALL_FILE)
    return layout.CALL_VARIABLE in os.environ or os.path.exists(call_path)
