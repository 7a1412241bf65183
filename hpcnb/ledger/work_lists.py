"""The directory `ready/`, from which the pool engines of a large experiment take their runs.

Such an engine does not read the ledger, whose size would determine its memory. A list is only a
cache: claims decide which engine starts a run, and `advance` writes again what is missing.
"""

import os
import struct
lazy import array
lazy from collections.abc import Mapping

import msgspec

from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.paths import get_ledger_path
from hpcnb.ledger.state import LedgerState
from hpcnb.system import files

MAX_LIST_LENGTH = 4000
_CANCELLATIONS_FILE = ".cancelled"
_LENGTH_FORMAT = struct.Struct("<I")


class WorkListHeader(msgspec.Struct, frozen=True):
    pool_key: AllocationSettings
    turns: bytes  # each run's index, plan and turn

    def list_turns(self) -> zip[tuple[int, int, int]]:
        numbers = array.array("q", self.turns)
        return zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True)


class WorkList(msgspec.Struct, frozen=True):
    state: LedgerState  # of only these runs, with no dependencies
    parent_lists: list[tuple[tuple[str, ...], str]]  # as `describe_finished_parents` returns them
    parents_indexes: list[int]  # for each run


class WorkListDirectory:
    def __init__(self, dest_dir: str) -> None:
        self._directory = get_ledger_path(dest_dir, "ready")

    def list_names(self) -> list[str]:
        return files.list_visible_names(self._directory)

    def write_list(self, header: WorkListHeader, work_list: WorkList) -> None:
        """Names sort in the order of the runs."""
        os.makedirs(self._directory, exist_ok=True)
        header_data = msgspec.msgpack.encode(header)
        parts = (
            _LENGTH_FORMAT.pack(len(header_data)),
            header_data,
            msgspec.msgpack.encode(work_list),
        )
        name = f"{next(header.list_turns())[0]:010}.{files.generate_token()}"
        files.write_atomically(f"{self._directory}/{name}", b"".join(parts))

    def read_header(self, name: str) -> WorkListHeader | None:
        """Return None if the list has been deleted."""
        try:
            with open(f"{self._directory}/{name}", "rb") as file:
                [length] = _LENGTH_FORMAT.unpack(file.read(_LENGTH_FORMAT.size))
                return msgspec.msgpack.decode(file.read(length), type=WorkListHeader)
        except FileNotFoundError:
            return None

    def read_list(self, name: str) -> WorkList | None:
        try:
            data = memoryview(files.read_bytes(f"{self._directory}/{name}"))
        except FileNotFoundError:
            return None
        offset = _LENGTH_FORMAT.size + _LENGTH_FORMAT.unpack_from(data)[0]
        return msgspec.msgpack.decode(data[offset:], type=WorkList)

    def remove_list(self, name: str) -> None:
        files.remove_if_exists(f"{self._directory}/{name}")

    def read_cancellations(self) -> dict[str, str]:
        """Return the reason for each claim whose run is running, and is to be cancelled."""
        text = files.read_tail(f"{self._directory}/{_CANCELLATIONS_FILE}", None)
        return msgspec.json.decode(text or "{}", type=dict[str, str])

    def write_cancellations(self, reason_by_claim: Mapping[str, str]) -> None:
        if reason_by_claim != self.read_cancellations():
            os.makedirs(self._directory, exist_ok=True)
            data = msgspec.json.encode(reason_by_claim)
            files.write_atomically(f"{self._directory}/{_CANCELLATIONS_FILE}", data)
