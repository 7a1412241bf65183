"""Finding and reading one result file in each of many runs' directories."""

import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from hpcnb.experiment.dependencies import is_glob
from hpcnb.results import tables
from hpcnb.results.return_values import read_return_values
from hpcnb.runs.layout import RESULT_FILE, find_result_path
from hpcnb.system.client_cache import refresh_parents, refresh_path


class CollectedTable(msgspec.Struct, frozen=True):
    """The indexes refer to the requested directories."""

    file_name: str
    table: pd.DataFrame
    row_owners: np.ndarray
    directories_with_file: set[int]


def _find_files(directory: str, pattern: str | None, has_wildcards: bool) -> list[str]:
    if pattern is None:
        return list(filter(None, [find_result_path(directory)]))
    names = sorted(glob.glob(pattern, root_dir=directory)) if has_wildcards else [pattern]
    return [path for name in names if os.path.isfile(path := f"{directory}/{name}")]


def collect_tables(
    run_directories: Sequence[str],
    file_pattern: str | None,
    substituted_patterns: Sequence[str] | None,
    reader_options: Mapping[str, Any],
) -> CollectedTable:
    """Read `file_pattern`, or with None the return values, from each directory.

    `substituted_patterns` has the pattern for each directory, if it contains variables.
    """
    file_name = RESULT_FILE if file_pattern is None else file_pattern
    table_format = (
        "" if file_pattern is None else tables.detect_table_format(file_name, reader_options)
    )
    patterns = substituted_patterns or [file_name] * len(run_directories)
    paths, path_owners, has_wildcards = list[str](), list[int](), bool(is_glob(file_name))
    refresh_parents(run_directories)
    for index, (directory, pattern) in enumerate(zip(run_directories, patterns, strict=True)):
        arguments = directory, None if file_pattern is None else pattern, has_wildcards
        if not (matches := _find_files(*arguments)):
            refresh_path(directory, pattern)  # this host may have cached the file's absence
            matches = _find_files(*arguments)
        paths += matches
        path_owners += [index] * len(matches)
    if file_pattern is None:
        table, origins = read_return_values(paths)
    else:
        table, origins = tables.read_tables(paths, table_format, reader_options)
    if has_wildcards and "file" not in table.columns:
        table.insert(0, "file", np.array(list(map(os.path.basename, paths)), dtype=object)[origins])
    row_owners = np.array(path_owners, dtype=int)[origins]
    return CollectedTable(file_name, table, row_owners, set(path_owners))
