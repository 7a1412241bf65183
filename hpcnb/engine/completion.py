"""Calls a pickled completion test on the working directory: `completion FUNCTION_PATH`."""

import sys
from pathlib import Path

from hpcnb.engine.function_process import install_main_module, load_private_file
from hpcnb.runs.completion import INCOMPLETE_REASON

if __name__ == "__main__":
    install_main_module()
    sys.path.insert(0, str(Path.cwd()))
    try:
        is_complete = load_private_file(sys.argv[1])(Path.cwd())
    except Exception as error:
        sys.exit(f"the completion test failed: {error!r}")
    sys.exit(0 if is_complete else INCOMPLETE_REASON)
