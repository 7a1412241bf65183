"""Decoding of input files: text, JSON records and delimited tables."""

import csv
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeIs

import msgspec
import pandas as pd

from hpcnb.sim.errors import SimulationError
lazy from hpcnb.system.files import PathArgument

MAX_FILE_BYTES = 2**30
GZIP_MAGIC = b"\x1f\x8b"


def is_path(value: object) -> TypeIs[PathArgument]:
    return isinstance(value, str | os.PathLike)


@contextmanager
def open_input_text(path: PathArgument) -> Iterator[str]:
    """Yield the text of a plain or gzipped file, and prefix any `SimulationError` with `path`."""
    try:
        yield _read_text(path)
    except SimulationError as error:
        raise SimulationError(f"{os.fspath(path)}: {error}") from None


def _read_text(path: PathArgument) -> str:
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
            data = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SimulationError(getattr(error, "strerror", None) or error) from None
    if len(data) > MAX_FILE_BYTES:
        raise SimulationError("larger than the limit of 1 GiB")
    if b"\0" in data:
        raise SimulationError("not UTF-8 text; save it as UTF-8")
    text = data.decode("utf-8-sig", "backslashreplace")
    if "\r" in text:
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return text


def decode_json_records[T](text: str, record_type: type[T], record_name: str) -> list[T]:
    """Decode a JSON array of `record_type`. An error names the first invalid record."""
    try:
        raw_records = msgspec.json.decode(text, type=list[msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise SimulationError(f"not a JSON array of {record_name}s: {error}") from None
    decode_record = msgspec.json.Decoder(record_type, strict=False).decode
    records: list[T] = []
    try:
        for raw_record in raw_records:
            records.append(decode_record(raw_record))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise SimulationError(f"{record_name} {len(records) + 1}: {error}") from None
    return records


def parse_table(text: str, delimiter: str, quoted: bool = True) -> pd.DataFrame:
    """Return string cells with lower-case column names, indexed by line number.

    Blank rows, unnamed columns and repeated columns are dropped.
    """
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting)
    rows = {}
    try:
        for row in reader:
            if "".join(row).strip():
                rows[reader.line_num] = row
    except csv.Error as error:
        raise SimulationError(f"line {reader.line_num}: {error}") from None
    header = [name.strip().lower() for name in rows.pop(min(rows, default=0), [])]
    for line_number, row in rows.items():
        if len(row) != len(header):
            raise SimulationError(
                f"line {line_number}: {len(row)} fields, but the header has {len(header)}"
            )
        rows[line_number] = [cell.strip() for cell in row]
    frame = pd.DataFrame(list(rows.values()), index=list(rows), columns=header, dtype=object)
    return frame.loc[:, ~frame.columns.duplicated() & (frame.columns != "")]
