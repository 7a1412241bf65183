"""The stored instructions for the engines of one array job, in `jobs/TAG/work`."""

import msgspec

from hpcnb.ledger.paths import get_manifest_path
from hpcnb.ledger.records import (
    NO_SOURCES,
    Program,
    RunRecord,
    RunSources,
    RunSpec,
    SettingsGroup,
    SettingsRecord,
    Submission,
)
from hpcnb.ledger.search_records import Search
from hpcnb.system import files


class RunAssignment(
    msgspec.Struct, frozen=True, gc=False, rename={"record": "mark", "program": "recipe"}
):
    """All that an engine needs for one turn of one run."""

    record: RunRecord
    spec: RunSpec
    program: Program
    group: SettingsGroup
    python: str
    environment: str
    sources: RunSources = NO_SOURCES
    parents_index: int = -1  # in the manifest's `parent_lists`
    search: Search | None = None  # if the run is a trial


class JobManifest(
    msgspec.Struct,
    frozen=True,
    rename={"stored_settings": "settings", "assignments": "tickets", "delay_seconds": "vigil"},
):
    submission: Submission
    stored_settings: SettingsRecord  # only the allocation's
    assignments: list[msgspec.Raw]  # one for each element, which decodes only its own
    delay_seconds: float = 0  # how long a watchdog on the submit host waits for a notification
    environment: str = ""  # the stored environment in which scheduler commands run
    parent_lists: list[msgspec.Raw] = []  # many runs share one
    is_large: bool = False  # the ledger is too large to be read in an engine's own process

    @property
    def backend_name(self) -> str:
        return self.stored_settings.backend or ""

    def decode_assignment(self, index: int) -> RunAssignment:
        return msgspec.msgpack.decode(self.assignments[index], type=RunAssignment)

    def decode_parents(self, assignment: RunAssignment) -> tuple[str, ...]:
        if (index := assignment.parents_index) < 0:
            return ()
        return msgspec.msgpack.decode(self.parent_lists[index], type=tuple[str, ...])


def encode_item(item: RunAssignment | tuple[str, ...]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(item))


def write_manifest(dest_dir: str, manifest: JobManifest) -> None:
    path = get_manifest_path(dest_dir, manifest.submission.tag)
    files.write_atomically(path, msgspec.msgpack.encode(manifest))


def read_manifest(dest_dir: str, tag: str) -> JobManifest | None:
    """Return the manifest, or None if it was removed or this host cannot access `dest_dir`."""
    try:
        data = files.read_bytes(get_manifest_path(dest_dir, tag))
    except FileNotFoundError:
        return None
    return msgspec.msgpack.decode(data, type=JobManifest)
