"""Searching the small files that a run executes."""

import os
import re

from hpcnb.system import files
from hpcnb.system.log import log_os_errors

_MAX_SEARCHED_BYTES = 2**20


def has_matching_line(path: str, expression: bytes, excluded_expression: bytes = b"(?!)") -> bool:
    """Return whether a line matches the first regular expression, and not the second."""
    with log_os_errors(f"search {path}"):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SEARCHED_BYTES:
            lines = filter(re.compile(expression).search, files.read_bytes(path).splitlines())
            return any(not re.search(excluded_expression, line) for line in lines)
    return False
