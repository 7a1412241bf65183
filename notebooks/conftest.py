"""nbval's configuration for the tutorials. Text output is compared; HTML and images are not."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parent


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("text/html",)
        collector.get_sanitize_files = lambda: [NOTEBOOK_DIRECTORY / "sanitize.cfg"]
        collector.setup = partial(start_isolated_kernel, collector.setup, collector.config)
        collector.add_marker(pytest.mark.xdist_group(collector.path.stem))


def start_isolated_kernel(start_kernel, config):
    """Isolate the kernel from the user's own files, since cells cannot use fixtures."""
    temporary_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    config.add_cleanup(temporary_directory.cleanup)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TMPDIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "IPYTHONDIR"):
            patch.setenv(name, temporary_directory.name)
        patch.delenv("HPCNB_PROFILE", raising=False)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        try:
            start_kernel()
        except RuntimeError:  # another test can take a port before the kernel binds it
            start_kernel()
