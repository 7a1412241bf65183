"""Checks for the external components that tests depend on, and polling."""

import os
import time

lazy import pytest


def require_dependency(is_present, description):
    """Skip the test if a real component is absent. In CI, fail it instead."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")


def wait_until(condition, seconds=60, interval=0.05):
    """Poll until `condition` returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(interval)
    return value
