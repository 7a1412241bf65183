"""Journals of earlier releases open whole. The directories under `stored` must never be edited.

In `stored/1`, the first server was killed in the middle of a record, and the second one stopped
normally. `status.csv` is the table that the release which wrote the journals read from them.
"""

import shutil
from pathlib import Path

import msgspec
import pytest

import hpcnb
from hpcnb.tasks.journal import EVENT_HANDLERS, JournalHeader, JournalRecord

STORED_DIRECTORY = Path(__file__).with_name("stored") / "1"


@pytest.fixture
def stored_job(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "job", tmp_path / "job")


def test_format_1_opens_whole(stored_job):
    tasks = hpcnb.tasks.status(stored_job)
    parents = [" ".join(map(str, parent_ids)) for parent_ids in tasks["parents"]]
    expected_csv = (STORED_DIRECTORY / "status.csv").read_text("utf-8")
    assert tasks.assign(parents=parents).to_csv() == expected_csv


def test_a_server_resumes_from_format_1(stored_job):
    stored_tasks = hpcnb.tasks.status(stored_job)
    with hpcnb.tasks.serve(stored_job, port=0) as server, server.client() as client:
        assert client.status().equals(stored_tasks)
        assert client.receive() == (3, "echo task 3", 2)
        client.finish(3)
        client.finish(4, attempt=1)
        assert client.receive() == (5, 'echo "naïve"', 1)
        assert client.assign() == [11]
    assert list(hpcnb.tasks.status(stored_job)["state"][2:5]) == ["finished", "finished", "running"]
    for path in (STORED_DIRECTORY / "job").iterdir():
        assert (stored_job / path.name).read_bytes() == path.read_bytes()


def test_every_event_type_is_encoded_as_in_format_1():
    event_names = set()
    for path in (STORED_DIRECTORY / "job").iterdir():
        # The last line is a truncated record or the end marker.
        header_line, *record_lines, _ = path.read_bytes().splitlines()
        assert (
            msgspec.json.encode(msgspec.json.decode(header_line, type=JournalHeader)) == header_line
        )
        for line in record_lines:
            record = msgspec.json.decode(line, type=JournalRecord)
            assert msgspec.json.encode(record) == line
            event_names.update(event[0] for event in record.events)
    assert event_names == set(EVENT_HANDLERS)
