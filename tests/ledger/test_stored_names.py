"""The stored records are written as the pinned ledgers have them, whatever their classes' names.

A record may have gained fields at its end.
"""

import json
from pathlib import Path

import msgspec
import pytest

from hpcnb.ledger import journal, records
from hpcnb.ledger.state import LedgerState

LEDGERS = sorted(Path(__file__).with_name("stored").glob("*/experiment/.hpcnb"))
for_each_ledger = pytest.mark.parametrize("ledger", LEDGERS, ids=lambda path: path.parts[-3])


def drop_added_fields(fields, stored_fields):
    if isinstance(stored_fields, list) and isinstance(fields, list):
        return list(
            map(drop_added_fields, fields[: len(stored_fields)], stored_fields, strict=True)
        )
    if isinstance(stored_fields, dict) and isinstance(fields, dict):
        return {key: drop_added_fields(fields[key], stored_fields[key]) for key in stored_fields}
    return fields


def test_every_tag_is_pinned():
    tags = [record_type.__struct_config__.tag for record_type in records.Record.__subclasses__()]
    assert " ".join(sorted(tags)) == (
        "accepted after cancel compacted ended equivalent interrupted keep left limit mark "
        "misfires missing notice plan submission upgraded"
    )


@for_each_ledger
def test_stored_lines_are_encoded_again_with_the_same_fields(ledger):
    paths = [*ledger.glob("entries/*"), *ledger.glob("journals/*"), *ledger.glob("history/*")]
    lines = [*path.read_bytes().splitlines() for path in paths]
    for line in filter(None, lines):
        [record] = journal.decode_records(line + b"\n")[0]
        stored_fields, fields = json.loads(line), json.loads(journal.encode_records([record]))
        assert drop_added_fields(fields, stored_fields) == stored_fields
    assert len(lines) > 30


@for_each_ledger
def test_a_summary_is_encoded_again_with_the_same_names(ledger):
    data = next(ledger.glob("summary.*")).read_bytes()
    encoded = msgspec.msgpack.encode(msgspec.msgpack.decode(data, type=LedgerState))
    stored_fields, fields = map(msgspec.msgpack.decode, (data, encoded))
    assert list(fields)[: len(stored_fields)] == list(stored_fields)
    assert drop_added_fields(fields, stored_fields) == stored_fields
