"""Reading the tables that runs write: CSV, TSV, JSON Lines and Avida's `.dat`."""

import gzip
import io
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment import avida

# A table format is "json", "avida", or the separator of a delimited file.
_FORMATS_BY_SUFFIX = {
    ".csv": ",",
    ".tsv": "\t",
    ".tab": "\t",
    ".jsonl": "json",
    ".ndjson": "json",
    ".dat": "avida",
    ".spop": "avida",
}
_BLANK_ROW_PATTERN = re.compile(rb"^[ \t,]*\n", re.MULTILINE)
_BLANK_OR_COMMENT_LINE_PATTERN = re.compile(rb"^[ \t]*(#.*)?\n", re.MULTILINE)
_PREAMBLE_HINT = "if there are lines above the header, pass skiprows= or comment="
_MAX_BATCH_BYTES = 2**25
_MAX_AVIDA_HEADER_BYTES = 2**16


def detect_table_format(file_name: str, options: Mapping[str, Any]) -> str:
    """Return the format for `read_tables`. An unknown suffix requires a separator in `options`."""
    suffix = os.path.splitext(file_name.lower().removesuffix(".gz"))[1]
    if suffix not in _FORMATS_BY_SUFFIX and not {"sep", "delimiter"} & options.keys():
        suffixes = ", ".join(_FORMATS_BY_SUFFIX)
        raise Error(f"{file_name}: collect reads {suffixes}; for other delimited text, pass sep=")
    return _FORMATS_BY_SUFFIX.get(suffix, ",")


def read_tables(
    paths: Sequence[str], table_format: str, options: Mapping[str, Any]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows of all files in order, and for each row the index of its file in `paths`.

    `options` are keyword arguments for pandas' reader. An invalid file raises `Error`.
    """
    reader = _BatchReader(paths, table_format, options)
    for path_index in range(len(paths)):
        reader.add_file(path_index)
    return reader.concatenate_tables()


class _BatchReader:
    """Parses consecutive files with equal headers together: pandas' per-call overhead is large."""

    def __init__(self, paths: Sequence[str], table_format: str, options: Mapping[str, Any]) -> None:
        self._paths = paths
        self._table_format = table_format
        self._options = options
        self._tables: list[pd.DataFrame] = []
        self._path_indexes: list[np.ndarray] = [np.zeros(0, int)]
        self._batch_bodies: dict[int, bytes] = {}  # by path index
        self._batch_header = b""
        self._batch_byte_count = 0

    def add_file(self, path_index: int) -> None:
        """Add a file to the current batch or, if it cannot be batched, parse it immediately."""
        data = _read_file(self._paths[path_index])
        can_batch = not self._options and data.strip()
        sections = _split_header(data, self._table_format) if can_batch else None
        if sections is None:
            self._flush_batch()
            self._parse_file(path_index, data)
            return
        header, body = sections
        if header != self._batch_header or self._batch_byte_count > _MAX_BATCH_BYTES:
            self._flush_batch()
        self._batch_header = header
        self._batch_bodies[path_index] = body
        self._batch_byte_count += len(data)

    def concatenate_tables(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the result of `read_tables`."""
        self._flush_batch()
        tables = [table for table in self._tables if len(table)]
        if not tables:  # the first table's columns are kept
            tables = self._tables[:1] or [pd.DataFrame()]
        return pd.concat(tables, ignore_index=True), np.concatenate(self._path_indexes)

    def _parse_file(self, path_index: int, data: bytes) -> None:
        table = pd.DataFrame()
        try:
            if data.strip():
                table = _parse_table(data, self._table_format, self._options)
        except ValueError as error:
            raise Error(f"{self._paths[path_index]} can't be read: {str(error).strip()}") from None
        except TypeError as error:
            raise Error(f"invalid options for pandas' reader: {error}") from None
        if not self._options:
            table = table.dropna(how="all")
        self._tables.append(table)
        self._path_indexes.append(np.full(len(table), path_index))

    def _flush_batch(self) -> None:
        if not self._batch_bodies:
            return
        bodies, self._batch_bodies, self._batch_byte_count = self._batch_bodies, {}, 0
        row_counts = [body.count(b"\n") for body in bodies.values()]
        data = b"".join([self._batch_header, *bodies.values()])
        try:
            table = _parse_table(data, self._table_format, self._options)
        except ValueError:
            table = None
        if table is not None and len(table) == sum(row_counts):
            self._tables.append(table)
            self._path_indexes.append(np.repeat(list(bodies), row_counts))
            return
        for path_index in bodies:  # parse separately, so that an error names the invalid file
            self._parse_file(path_index, _read_file(self._paths[path_index]))


def _read_file(path: str) -> bytes:
    open_file = gzip.open if path.lower().endswith(".gz") else open
    try:
        with open_file(path, "rb") as file:
            return file.read()
    except (OSError, EOFError) as error:
        raise Error(f"{path} can't be read: {error}") from None


def _split_header(data: bytes, table_format: str) -> tuple[bytes, bytes] | None:
    """Return a file's header and non-blank rows, or None if a row might span several lines."""
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") + b"\n"
    if table_format == "json":
        return b"", _BLANK_ROW_PATTERN.sub(b"", data)
    if b'"' in data or b"\r" in data:
        return None
    if table_format == "avida":
        labels = _parse_avida_labels(data)
        label_lines = (f"# {number}: {label}\n" for number, label in enumerate(labels, 1))
        return "".join(label_lines).encode(), _BLANK_OR_COMMENT_LINE_PATTERN.sub(b"", data)
    header, _, body = _BLANK_ROW_PATTERN.sub(b"", data).partition(b"\n")
    return header + b"\n", body


def _parse_avida_labels(data: bytes) -> list[str]:
    return avida.parse_column_labels(data[:_MAX_AVIDA_HEADER_BYTES].decode("utf-8-sig", "replace"))


def _parse_table(data: bytes, table_format: str, options: Mapping[str, Any]) -> pd.DataFrame:
    if table_format == "json":
        return _parse_json_lines(data, options)
    csv_options = _build_csv_options(data, table_format, options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # issued when it drops fields
        warnings.filterwarnings("ignore", "Falling back")
        try:
            table: pd.DataFrame = pd.read_csv(io.BytesIO(data), **csv_options)
        except pd.errors.ParserWarning:
            raise ValueError(
                f"its rows have more fields than its header; {_PREAMBLE_HINT}"
            ) from None
        except pd.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise ValueError(f"{cause}; {_PREAMBLE_HINT}") from None
    if not options:
        table = _normalize_header(table)
    return table if isinstance(table.index, pd.RangeIndex) else table.reset_index()


def _build_csv_options(
    data: bytes, table_format: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the defaults for `table_format`, overridden by the user's `options`."""
    defaults: dict[str, Any] = {"index_col": False}
    if table_format == "avida":
        defaults |= {"sep": r"\s+", "comment": "#"}
        if labels := _parse_avida_labels(data):
            defaults["names"] = labels
        elif not {"sep", "names", "header"} & options.keys():
            raise ValueError("it has no `#  1: label` lines; pass names=, or header=0")
    else:
        defaults |= {"sep": table_format, "skipinitialspace": table_format == "," and not options}
    if "delimiter" in options:
        del defaults["sep"]
    separator = options.get("sep") or ","
    if options.get("engine", "c") == "c" and (len(separator) == 1 or separator == r"\s+"):
        defaults["low_memory"] = False  # infer one dtype per column; only the C engine accepts it
    return defaults | dict(options)


def _normalize_header(table: pd.DataFrame) -> pd.DataFrame:
    """Strip the column names, and raise `ValueError` if the first line is not a valid header."""
    table.columns = table.columns.str.strip()
    if len(table.columns) == 1 and (match := re.search(r"[;\t,]", table.columns[0])):
        separator = match[0]
        raise ValueError(
            f"its header is one column that contains {separator!r}; pass sep={separator!r}"
        )
    # The first column may be an index that pandas wrote without a name.
    unnamed_columns = [name for name in table.columns[1:] if name.startswith("Unnamed: ")]
    if unnamed_columns and table[unnamed_columns].notna().any(axis=None):
        raise ValueError(f"its first line does not name every column; {_PREAMBLE_HINT}")
    return table.drop(columns=unnamed_columns)  # trailing separators produce empty columns


def _parse_json_lines(data: bytes, options: Mapping[str, Any]) -> pd.DataFrame:
    stream = io.TextIOWrapper(io.BytesIO(data), options.get("encoding", "utf-8-sig"))
    if options:
        return pd.DataFrame(pd.read_json(stream, lines=True, **options))
    # Unlike pandas' reader, `json` accepts the NaN that Python writes, and infers no dates.
    rows = []
    for line_number, line in enumerate(stream, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line_number} is not JSON: {error.msg}") from None
        if type(row) is not dict:
            raise ValueError(f"line {line_number} is not a JSON object")
        rows.append(row)
    return pd.DataFrame(rows)
