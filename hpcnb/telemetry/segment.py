"""The files of one allocation, read incrementally as they change."""

import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpcnb.recorder import discovery, merging
from hpcnb.recorder.paths import get_manifest_path, get_merged_summary_path
from hpcnb.recorder.records import Manifest, NodeSummary
from hpcnb.telemetry.streams import Stream

_INACTIVITY_TIMEOUT_SECONDS = 120  # allows for a shared file system's caching and clock skew


def _is_stream_active(stream: Stream) -> bool:
    if stream.end_event:
        return False
    last_interval = stream["dt_sec"][-1:].sum()
    idle_seconds = time.time() - stream.modification_time
    return bool(idle_seconds < _INACTIVITY_TIMEOUT_SECONDS + 2 * last_interval)


class Segment:
    """The manifest, streams and node summaries of one job id."""

    def __init__(self, directory: Path, job_id: str) -> None:
        self.directory, self.job_id = directory, job_id
        self.manifest: Manifest | None = None
        self.streams: list[Stream] = []
        self.nodes: list[NodeSummary] = []
        self.warnings: list[str] = []
        self._stored_summaries: list[NodeSummary] = []
        self._is_merged = False

    def read_new_data(self) -> bool:
        """Read what was written since the previous call, and return whether anything changed."""
        directory, job_id = self.directory, self.job_id
        previous_state = (self.manifest, self._stored_summaries, self._is_merged)
        warnings: list[str] = []
        self._is_merged = get_merged_summary_path(directory, job_id).exists()
        self.manifest = self.manifest or discovery.read_manifest(directory, job_id, warnings.append)
        self._stored_summaries = discovery.read_node_summaries(
            directory, job_id, self.manifest, warnings.append
        )
        loaded_paths = {stream.path for stream in self.streams}
        new_paths = discovery.find_stream_paths(directory, job_id, self.manifest, loaded_paths)
        self.streams += map(Stream, new_paths)
        stream_changes = [stream.read_new_lines() for stream in self.streams]
        for stream in self.streams:
            if line_count := stream.corrupt_line_count:
                warnings.append(f"corrupt lines skipped in {stream.path.name}: {line_count}")
        self.warnings = warnings
        current_state = (self.manifest, self._stored_summaries, self._is_merged)
        if not any(stream_changes) and current_state == previous_state:
            return False
        self.nodes = self._select_node_summaries()
        return True

    def _select_node_summaries(self) -> list[NodeSummary]:
        """Return each node's final summary, or else its partial summary or stream, if longer."""
        summaries = {node.hostname: node for node in self._stored_summaries}
        for stream in self.streams:
            stored = summaries.get(stream.hostname)
            if (stored and not stored.partial) or not (derived := stream.build_summary()):
                continue
            if stored and stored.duration_sec > derived.duration_sec:
                continue
            if stored:  # only the stored summary includes the peaks between samples
                derived = replace(
                    derived,
                    rss_bytes_peak=max(stored.mem_peak_bytes, derived.mem_peak_bytes),
                    n_threads_peak=stored.n_threads_peak,
                )
            summaries[stream.hostname] = derived
        return list(summaries.values())

    @property
    def expected_hosts(self) -> list[str]:
        """The host names in the manifest."""
        return merging.list_expected_hosts(self.manifest)

    def merge_summaries(self) -> dict[str, Any]:
        """Return the merged record of `nodes`, which must not be empty."""
        return merging.combine_node_summaries(self.nodes, self.expected_hosts)

    @property
    def is_running(self) -> bool:
        """Whether a logger is starting, or has recently written to an unfinished stream."""
        if self._is_merged:
            return False
        if not self.streams and self.manifest:
            path = get_manifest_path(self.directory, self.job_id)
            if not path.exists():
                return False
            return time.time() - path.stat().st_mtime < _INACTIVITY_TIMEOUT_SECONDS
        return any(map(_is_stream_active, self.streams))
